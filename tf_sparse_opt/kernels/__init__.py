"""The compiled kernels, loaded when they are first needed."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_sparse_opt.kernels import integrity
from tf_sparse_opt.tf_compat import tf_private

LIBRARY = Path(__file__).with_name("libtso_kernels.so")


@functools.cache
def _load() -> tuple[Any, str | None]:
    try:
        if damage := integrity.damage(LIBRARY):
            return None, f"{LIBRARY.name} {damage}"
        module = tf.load_op_library(str(LIBRARY))
    except FileNotFoundError:
        return None, "they were not compiled when the package was installed"
    except (tf.errors.OpError, OSError, RuntimeError) as error:
        return None, f"{LIBRARY.name} did not load ({error})"
    if not hasattr(module, "tso_apply"):
        return None, f"{LIBRARY.name} did not find the C API of TensorFlow {tf.__version__}"
    return module, None


def ops() -> Any:
    """The module that holds the ops, or None, for a caller that is about to use one."""
    tf_private.notes_of_function().add(__name__)
    return _load()[0]


def in_use() -> bool:
    """Whether the function being traced holds one of the ops, so that more are no obstacle."""
    return __name__ in tf_private.notes_of_function()


def absence() -> str | None:
    """Why the kernels cannot run, with the remedy; None if they can."""
    cause = _load()[1]
    return cause and (
        f"The fused kernels of tf_sparse_opt are missing: {cause}. To get them, install the "
        "package again on a machine with a C++17 compiler."
    )


@functools.cache
def warn_of_absence() -> None:
    """Says, once in a process, that the portable path stands in."""
    warnings.warn(f"{absence()} Using the slower portable path.", stacklevel=2)


def fused_available() -> bool:
    """Whether the compiled CPU kernels loaded. Without them, optimizers take the portable path.

    Example:

    >>> tso.fused_available() in (True, False)
    True
    """
    return _load()[0] is not None


def threads() -> int:
    """TensorFlow's limit on the threads of one op; zero for all cores."""
    configured = int(tf.config.threading.get_intra_op_parallelism_threads())
    variable = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    return max(configured, 0) or (int(variable) if variable.isdigit() else 0)
