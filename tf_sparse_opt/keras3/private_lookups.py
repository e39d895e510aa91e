"""The private Keras 3 names that lookups rely on."""

from __future__ import annotations

import contextlib
from typing import Any

import keras
from keras.src.backend.common import AutocastScope, symbolic_scope

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.tf_compat import tf_private


def note_shape_inference() -> None:
    """Declares a dry run, if Keras is tracing a layer only to learn its shapes or to build it.

    Keras does that within a `SymbolicScope`, in a graph of which it makes no function. A
    `tf.function` that the layer calls keeps its trace, and so is no dry run.
    """
    if symbolic_scope.in_symbolic_scope() and tf_private.in_bare_graph():
        tf_private.declare_dry_run()


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return AutocastScope(None)


def comes_from_input(tensor: Any) -> bool:
    """Whether a symbolic tensor comes from a `keras.Input` without a change of dtype."""
    waiting, seen = [tensor], set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and each.dtype == tensor.dtype and hasattr(each, "_keras_history"):
            seen.add(id(each))
            operation, inputs, _ = keras_private.call_behind(each)
            if isinstance(operation, keras.layers.InputLayer):
                return True
            waiting += inputs
    return False
