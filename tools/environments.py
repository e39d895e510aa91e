"""Virtual environments that are made once and kept, and the interpreters to make them with."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path


class Failure(Exception):
    """A step that went wrong, with what the reader needs to know."""


def run(*command: str | Path, cwd: Path | None = None, **variables: str) -> str:
    """Runs a command that cannot see the caller's Python packages, and returns all it printed."""
    hidden = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "TF_USE_LEGACY_KERAS")
    inherited = {name: value for name, value in os.environ.items() if name not in hidden}
    result = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        words = " ".join(map(str, command))
        raise Failure(f"`{words}` ended with status {result.returncode}:\n{result.stdout}")
    return result.stdout


def find_python(version: str) -> Path:
    """An interpreter of a version such as "3.12": on PATH, or managed by pyenv or uv."""
    for candidate in _candidates(version):
        try:  # A shim of pyenv is on PATH whether or not it works.
            if run(candidate, "--version").startswith(f"Python {version}."):
                return candidate
        except (Failure, OSError):
            continue
    raise Failure(f"Found no Python {version}. Put python{version} on PATH, or use pyenv or uv.")


def _candidates(version: str) -> Iterator[Path]:
    name = f"python{version}"
    yield from (Path(folder, name) for folder in os.get_exec_path())
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    yield from sorted(pyenv.glob(f"versions/{version}.*/bin/{name}"))
    if shutil.which("uv"):
        try:
            yield Path(run("uv", "--quiet", "python", "find", "--system", version).strip())
        except Failure:
            return


def prepare(folder: Path, version: str, requirements: Sequence[str]) -> Path:
    """The interpreter of an environment with pip and these requirements, made if need be."""
    python, stamp = folder / "bin/python", folder / "requirements.txt"
    wanted = "\n".join(["pip", *requirements])
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        run(find_python(version), "-m", "venv", "--clear", folder)
        if shutil.which("uv"):
            run("uv", "pip", "install", "--python", python, *requirements, cwd=folder)
        else:
            run(python, "-m", "pip", "install", "--no-compile", *requirements, cwd=folder)
        stamp.write_text(wanted)
    return python
