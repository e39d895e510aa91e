"""Loads the library of compiled CPU kernels when it is first needed."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_sparse_opt.tf_compat import tf_private

LIBRARY = Path(__file__).with_name("libtso_kernels.so")


@functools.cache
def _load() -> tuple[Any, str | None]:
    """Returns the module of ops and None, or else None and the reason why it did not load."""
    if not LIBRARY.exists():
        return None, "they were not compiled when the package was installed"
    try:
        module = tf.load_op_library(str(LIBRARY))
    except (tf.errors.OpError, OSError, RuntimeError) as error:
        return None, f"{LIBRARY.name} did not load ({error})"
    if not hasattr(module, "tso_apply"):
        return None, f"{LIBRARY.name} did not find the C API of TensorFlow {tf.__version__}"
    return module, None


def ops() -> Any:
    """Returns the module of the kernels' ops, or None if the library did not load.

    Call it only when about to use an op: it makes `in_use` true in the function being traced.
    """
    tf_private.notes_of_function().add(__name__)
    return _load()[0]


def in_use() -> bool:
    """Whether the function being traced already contains one of the kernels' ops.

    Such a function depends on the library in any case, so further ops cost it no portability.
    """
    return __name__ in tf_private.notes_of_function()


def absence() -> str | None:
    """Returns a message with the reason why the kernels did not load and the remedy, or None."""
    cause = _load()[1]
    return cause and (
        f"The fused kernels of tf_sparse_opt are missing: {cause}. To get them, install the "
        "package again on a machine with a C++17 compiler."
    )


@functools.cache
def warn_of_absence() -> None:
    """Warns, once in a process, that the kernels are missing and the portable path is used."""
    warnings.warn(f"{absence()} Using the slower portable path.", stacklevel=2)


def fused_available() -> bool:
    """Whether the compiled CPU kernels loaded. Without them, optimizers take the portable path.

    Example:

    >>> tso.fused_available()  # If a C++17 compiler was at hand when the package was installed.
    True
    """
    return _load()[0] is not None


def threads() -> int:
    """Returns TensorFlow's limit on the threads of one op. Zero means that all cores are used."""
    configured = int(tf.config.threading.get_intra_op_parallelism_threads())
    variable = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    return max(configured, 0) or (int(variable) if variable.isdigit() else 0)
