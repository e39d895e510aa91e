"""Builds manylinux wheels for x86-64 and 64-bit Arm into dist/, and checks them with auditwheel.

conda-forge's GCC builds both, against glibc 2.17 and with its C++ library linked in. Clang's code
for the same kernels is a fifth to four fifths slower. Zig's Clang compiles them for macOS on Arm,
into build/. That gets no wheel, as nothing here can run it.

Usage: make wheels
"""

from __future__ import annotations

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
KERNELS = Path("tf_sparse_opt/kernels")
GLIBC = "2.17"
ZIG = [sys.executable, "-m", "ziglang", "c++"]


def run(*command: Any, **options: Any) -> None:
    subprocess.run(list(map(str, command)), check=True, **options)


def unpacked(sdist: Path, folder: Path) -> Path:
    """A fresh copy of the sources, so that no object file of another processor is reused."""
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (sources,) = folder.iterdir()
    return sources


def build_wheel(sources: Path, machine: str) -> None:
    compiler = str(Path(sys.prefix, "gcc", machine, "bin", f"{machine}-conda-linux-gnu-g++"))
    linker = f"{compiler} -shared -s -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
    variables = {
        **dict.fromkeys(("CC", "CXX"), compiler),
        **dict.fromkeys(("LDSHARED", "LDCXXSHARED"), linker),
        **dict.fromkeys(("CFLAGS", "CXXFLAGS"), "-DNDEBUG"),
        "_PYTHON_HOST_PLATFORM": f"linux-{machine}",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # For patchelf.
    }
    environment = os.environ | variables
    run(sys.executable, "-m", "build", "--wheel", sources, env=environment)
    # auditwheel refuses a wheel without a library, which setup.py makes if the compiler fails.
    (wheel,) = (sources / "dist").iterdir()
    run(sys.executable, "-m", "auditwheel", "repair", "-w", ROOT / "dist", wheel, env=environment)
    if not list((ROOT / "dist").glob(f"*manylinux_{GLIBC.replace('.', '_')}_{machine}*")):
        sys.exit(f"The wheel for {machine} needs a newer system than glibc {GLIBC}.")


def compile_for_macos(sources: Path) -> None:
    (folder := ROOT / "build" / "macos").mkdir(parents=True, exist_ok=True)
    flags = (sources / KERNELS / "compile_flags.txt").read_text().split()
    files = sorted((sources / KERNELS).glob("*/*.cc"))
    library = folder / "libtso_kernels.so"
    run(*ZIG, "-target", "aarch64-macos", *flags, f"-I{sources}", "-shared", *files, "-o", library)


def main() -> None:
    for old in (ROOT / "dist").glob("*.whl"):
        old.unlink()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
        (sdist,) = folder.iterdir()
        for machine in ("x86_64", "aarch64"):
            build_wheel(unpacked(sdist, folder / machine), machine)
        compile_for_macos(unpacked(sdist, folder / "macos"))


if __name__ == "__main__":
    main()
