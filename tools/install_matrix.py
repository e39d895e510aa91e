"""Builds the package, installs it in each way, and trains with it on each supported version.

It works on a temporary copy of the working tree, and keeps its environments for the next run.
"""

from __future__ import annotations

import argparse
import email
import os
import shutil
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from environments import Failure, prepare, run

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "tf_sparse_opt"
LIBRARY = f"{PACKAGE}/kernels/libtso_kernels.so"
WARNING = "The fused kernels of tf_sparse_opt are missing"


@dataclass(frozen=True)
class Versions:
    python: str
    tensorflow: str
    keras: str
    tf_keras: str | None = None

    def __str__(self) -> str:
        return f"Python {self.python}, TensorFlow {self.tensorflow}, Keras {self.keras}"

    @property
    def pins(self) -> list[str]:
        pins = [f"tensorflow=={self.tensorflow}", f"keras=={self.keras}"]
        return pins + [f"tf-keras=={self.tf_keras}"] * bool(self.tf_keras)


#: Oldest first. Keras 3 before 3.10 gives wrong metrics on replicas, and its loss scaler cannot be
#: detected.
MATRIX = [
    Versions("3.10", "2.15.0", "2.15.0"),
    Versions("3.11", "2.16.1", "3.10.0", "2.16.0"),
    Versions("3.12", "2.19.1", "3.13.0", "2.19.0"),
    Versions("3.13", "2.22.0", "3.16.0", "2.22.0"),
]


def copy_working_tree(copy: Path) -> None:
    """Makes `copy` a git repository of the files that git does not ignore."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *settings, "commit", "--no-gpg-sign", "--no-verify", "-m", "Copy", cwd=copy)


def check_contents(source: Path, sdist: Path, wheel: Path) -> None:
    with tarfile.open(sdist) as tar, zipfile.ZipFile(wheel) as archive:
        in_sdist = {name.partition("/")[2] for name in tar.getnames()}
        in_wheel = set(archive.namelist())
    if LIBRARY not in in_wheel:
        raise Failure(f"The kernels did not compile. `pip wheel -v {ROOT}` shows why.")
    files = set(run("git", "ls-files", PACKAGE, cwd=source).splitlines())
    installed = {name for name in files if name.endswith(".py")}
    installed |= {f"{PACKAGE}/py.typed"}
    for path, missing in ((sdist, files - in_sdist), (wheel, installed - in_wheel)):
        if missing:
            raise Failure(f"{path.name} lacks {sorted(missing)}.")


def check_ranges(wheel: Path) -> None:
    """The wheel must admit the versions from the first row to the last, and no others."""
    with zipfile.ZipFile(wheel) as archive:
        (path,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        metadata = email.message_from_bytes(archive.read(path))
    requirements = [f"python{metadata['Requires-Python']}", *metadata.get_all("Requires-Dist", [])]
    for name in ("python", "tensorflow", "keras"):
        first, second, *_, last = (getattr(row, name).split(".") for row in MATRIX)
        tested = {f">={first[0]}.{first[1]}", f"<{last[0]}.{int(last[1]) + 1}"}
        if first[0] != second[0]:
            tested |= {f"!={second[0]}.{minor}.*" for minor in range(int(second[1]))}
        needed = (line for line in requirements if "extra ==" not in line)
        (declared,) = (line.removeprefix(name) for line in needed if line.startswith(name))
        if set(declared.split(",")) != tested:
            raise Failure(f"pyproject.toml declares {name}{declared}. Tested: {sorted(tested)}")


def install_and_train(
    row: Versions,
    what: str | Path,
    *tests: str,
    source: Path,
    cache: Path,
    compiler: bool = True,
) -> None:
    python = prepare(cache / f"python{row.python}", row.python, row.pins)
    pip, outside = partial(run, python, "-m", "pip", cwd=source.parent), source.parent
    pip("uninstall", "--yes", PACKAGE)
    # pip must compile anew, and not take a wheel that it made from the same source before.
    install = partial(pip, "install", "--no-cache-dir", "--no-compile", str(what), *row.pins)
    if compiler:
        install()
    else:
        install(CC=str(outside / "absent-cc"), CXX=str(outside / "absent-c++"))
    path, smoke = "fused" if compiler else "portable", source / "tests/install/smoke.py"
    output = run(python, "-I", smoke, path, *tests, cwd=outside, KERAS_BACKEND="tensorflow")
    count, expected = output.count(WARNING), 0 if compiler else 1
    if count != expected:
        raise Failure(f"Expected {expected} warnings of missing kernels, got {count}:\n{output}")


def run_canaries(row: Versions, source: Path, cache: Path) -> None:
    """Tests the undocumented behaviours of TensorFlow and Keras on which the package relies."""
    python = prepare(cache / f"python{row.python}", row.python, row.pins)
    discover = ["-m", "unittest", "discover", "--start-directory", source / "tests/install"]
    run(python, "-I", *discover, cwd=source.parent, KERAS_BACKEND="tensorflow")


def attempt(title: str, step: Callable[[], object]) -> bool:
    print(f"{title:.<72}", end=" ", flush=True)
    start = time.monotonic()
    try:
        step()
    except Failure as failure:
        print(f"FAILED\n{failure}", flush=True)
        return False
    print(f"ok ({time.monotonic() - start:.0f} s)", flush=True)
    return True


def run_matrix(rows: list[Versions], cache: Path, work: Path) -> bool:
    source, dist = work / "source", work / "dist"

    def build() -> None:
        copy_working_tree(source)
        python = prepare(cache / "build", rows[0].python, ["build"])
        run(python, "-m", "build", "--outdir", dist, source, cwd=work)  # The wheel from the sdist.

    if not attempt("Build the sdist and one wheel", build):
        return False
    (sdist,), (wheel,) = dist.glob("*.tar.gz"), dist.glob("*.whl")
    train = partial(install_and_train, source=source, cache=cache)
    few = ["-k", "test_eager_step", "-k", "test_resuming"]
    steps = {
        "Contents of the sdist and the wheel": partial(check_contents, source, sdist, wheel),
        "Declared ranges": partial(check_ranges, wheel),
        **{f"Canaries: {row}": partial(run_canaries, row, source, cache) for row in rows},
        **{f"Wheel: {row}": partial(train, row, wheel) for row in rows},
        f"No compiler: {rows[-1]}": partial(train, rows[-1], sdist, *few, compiler=False),
        f"Sdist: {rows[0]}": partial(train, rows[0], sdist, *few),
        f"Git URL: {rows[-1]}": partial(train, rows[-1], f"git+{source.as_uri()}", *few),
    }
    failed = [title for title, step in steps.items() if not attempt(title, step)]
    print(f"Failed: {'; '.join(failed)}" if failed else "All passed.")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        nargs="+",
        choices=[row.python for row in MATRIX],
        help="run only the rows of these Python versions",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path(tempfile.gettempdir(), f"{PACKAGE}-matrix-{os.getuid()}"),
        help="where the environments are kept (default: %(default)s)",
    )
    arguments = parser.parse_args()
    cache = arguments.cache.resolve()
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    if cache.stat().st_uid != os.getuid():
        parser.error(f"{cache} belongs to another user. Choose a folder with --cache.")
    rows = [row for row in MATRIX if not arguments.python or row.python in arguments.python]
    with tempfile.TemporaryDirectory() as work:
        sys.exit(not run_matrix(rows, cache, Path(work)))


if __name__ == "__main__":
    main()
