"""Compiling the source in kernels/cuda/ to PTX, with the NVRTC of `tensorflow[and-cuda]`."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from pathlib import Path

from tf_sparse_opt import kernels

SOURCES = Path(kernels.__file__).parent
_LIBRARY = "libnvrtc.so.12"
#: The driver compiles PTX of this architecture for any GPU from Volta on. Without fused
#: multiply-adds, each operation rounds as it does on a CPU.
_OPTIONS = ("-std=c++17", "-default-device", "-arch=compute_70", "--fmad=false")
_STANDARD_HEADERS = ("algorithm", "cmath", "cstdint", "cstring", "type_traits")


@functools.cache
def library() -> ctypes.CDLL | None:
    """Loads NVRTC from NVIDIA's wheel, or else from the system. Returns None if that fails."""
    in_wheels = (Path(folder, "nvidia/cuda_nvrtc/lib", _LIBRARY) for folder in sys.path)
    try:
        return ctypes.CDLL(str(next(filter(Path.exists, in_wheels), _LIBRARY)))
    except OSError:
        return None


@functools.cache
def compile_to_ptx(source: str) -> str:
    """Compiles CUDA source, which may include the package's headers. Raises if it has errors."""
    nvrtc, program, headers = library(), ctypes.c_void_p(), _headers()
    assert nvrtc is not None

    def output(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value.decode()

    contents, names = _strings(*headers.values()), _strings(*headers)
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), contents, names
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _strings(*_OPTIONS)):
            raise RuntimeError(f"NVRTC could not compile a kernel: {output('ProgramLog')}")
        # A driver refuses PTX whose version is newer than its own. CUDA 12.0 accepts version 8.0.
        return re.sub(r"^\.version \S+", ".version 8.0", output("PTX"), count=1, flags=re.M)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _headers() -> dict[str, str]:
    """Returns each header's text by its include path, with stand-ins for the standard headers."""
    files = [*SOURCES.glob("math/*.h"), *SOURCES.glob("cuda/*.h")]
    own = {file.relative_to(SOURCES.parents[1]).as_posix(): file.read_text() for file in files}
    stand_in = '#include "tf_sparse_opt/kernels/cuda/nvrtc_std.h"'
    return own | dict.fromkeys(_STANDARD_HEADERS, stand_in)


def _strings(*texts: str) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
