"""Finds Python, TensorFlow and the C++ compiler, and writes the settings that Bazel needs.

Run it with the Python that has TensorFlow. Installing with pip needs neither this nor Bazel.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SETTINGS = ROOT / ".bazelrc.configured"
FLAGS = ROOT / "tf_sparse_opt/kernels/compile_flags.txt"
TEST_MODULES = ("pytest", "hypothesis", "tf_keras")


def find_headers() -> Path:
    spec = importlib.util.find_spec("tensorflow")  # Importing it would take seconds.
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no TensorFlow. Install it, or use a Python that has it.")
    headers = Path(spec.origin).parent / "include"
    if not (headers / "tensorflow/c/kernels.h").is_file():
        sys.exit(f"The headers of TensorFlow's C API are not in {headers}.")
    return headers


def find_compiler() -> str:
    """Bazel compiles and links C++ through the C driver, which CC names."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang", "cc"]
    problems = []
    for name in names:
        compiler = shutil.which(name)
        if compiler is None:
            problems.append(f"{name}: not found")
            continue
        trial = subprocess.run(
            [compiler, *FLAGS.read_text().split(), "-fsyntax-only", "-x", "c++", "-"],
            input="#include <optional>\nstd::optional<int> value;\n",
            capture_output=True,
            text=True,
        )
        if trial.returncode == 0:
            return os.path.abspath(compiler)
        problems.append(f"{name}: {trial.stderr.strip() or 'failed'}")
    sys.exit("\n  ".join(["Found no C++17 compiler. Install one, or name it in CC.", *problems]))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    found = {
        "PYTHON_BIN_PATH": sys.executable,
        "TF_HEADER_DIR": str(find_headers()),
        "CC": find_compiler(),
    }
    lines = [f"common {shlex.quote(f'--repo_env={name}={path}')}" for name, path in found.items()]
    SETTINGS.write_text("\n".join(["# Written by configure.py.", *lines, ""]))
    for name, path in found.items():
        print(f"{name:<16}{path}")
    print(f"Wrote {SETTINGS.name}. Next: bazel test //...")
    if missing := [name for name in TEST_MODULES if importlib.util.find_spec(name) is None]:
        print(f"The Python tests also need: pip install {' '.join(missing)}")


if __name__ == "__main__":
    main()
