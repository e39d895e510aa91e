"""Runs the CUDA back end on a CPU: the kernels' own source, with threads.cc for a GPU.

Libraries are kept in `build/cuda`, by the hash of all that went into them.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import tensorflow as tf

from support import ROOT
from tf_sparse_opt.backends.cuda import launch, nvrtc
from tf_sparse_opt.storage import variables
from tf_sparse_opt.tf_compat.hollow_variables import _Hollow

HERE, BUILD = Path(__file__).parent, ROOT / "build" / "cuda"
TENSORFLOW = Path(tf.__file__).parent
#: `make sanitize` adds its own.
FLAGS = ["-std=c++17", "-fPIC", "-ffp-contract=off", *os.environ.get("TSO_CUDA_FLAGS", "").split()]


def _built(suffix, parts, *arguments, source=None):
    digest = hashlib.sha256(repr((FLAGS, parts, arguments, source)).encode()).hexdigest()[:24]
    file = BUILD / f"{digest}{suffix}"
    if not file.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f"{file.name}.{os.getpid()}")  # Other workers may build it too.
        command = [os.environ.get("CXX", "g++"), *FLAGS, *arguments, "-o", partial]
        clean = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run(command, input=source, text=True, check=True, env=clean, cwd=BUILD)
        partial.rename(file)
    return file


def _texts(*files):
    return [file.read_text() for file in sorted(files)]


@functools.cache
def _threads():
    """The library, once XLA knows of it; and its header, which is precompiled."""
    texts, include = _texts(*HERE.glob("threads.*")), f"-I{TENSORFLOW / 'include'}"
    file = _built(".so", texts, "-shared", "-w", include, HERE / "threads.cc")
    library = ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)
    get_api = ctypes.CDLL(str(TENSORFLOW / "libtensorflow_cc.so.2")).XLA_FFI_GetApi
    get_api.restype, library.Register.restype = ctypes.c_void_p, ctypes.c_bool
    assert library.Register(ctypes.c_void_p(get_api()), launch.TARGET.encode())
    return library, _built(".h.gch", texts, "-x", "c++-header", HERE / "threads.h").with_suffix("")


def compile_for_host(source, package=nvrtc.SOURCES.parents[1]):
    """The path of a library that runs one thread of the kernel."""
    name, folder = re.search(r"(tso_\w+)\(", source)[1], package / "tf_sparse_opt/kernels"
    source += f'extern "C" void Run(void** buffers) {{ CallWith({name}, buffers); }}'
    texts = _texts(*folder.glob("math/*.h"), *folder.glob("cuda/*.h"))
    arguments = "-shared", "-include", _threads()[1], f"-I{package}", "-x", "c++", "-"
    return str(_built(".so", texts, *arguments, source=source))


@contextlib.contextmanager
def on_host(compile_kernel=compile_for_host):
    """Within it, every variable that has memory counts as being on a GPU."""
    with (
        mock.patch.object(variables, "is_on_gpu", lambda v: not isinstance(v, _Hollow)),
        mock.patch.object(nvrtc, "compile_to_ptx", compile_kernel),
    ):
        yield


@contextlib.contextmanager
def most_blocks(count):
    _threads()[0].SetMostBlocks(count)
    try:
        yield
    finally:
        _threads()[0].SetMostBlocks(3)


def kernels_in(graph):
    """The names of the kernels that a graph, or a function that it calls, launches."""
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    modules = (node.attr["module"].s.decode() for node in nodes if node.op == "XlaCallModule")
    return {re.search(r'name = "tso_([A-Za-z]+)', module)[1] for module in modules}


@contextlib.contextmanager
def traces_of(model, method):
    """Gives a list of the graphs in which the model's method is traced."""
    graphs, step = [], getattr(model, method)

    def watched(data):
        graphs.append(tf.compat.v1.get_default_graph())
        return step(data)

    setattr(model, method, watched)
    yield graphs
    delattr(model, method)


def address_of(variable):
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    capsule = tf.experimental.dlpack.to_dlpack(variables.read(variable))
    pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[0]
