"""How a checkpoint gets and sets the value of a variable. It rests on private TensorFlow names."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import tensor_callable

from tf_sparse_opt.core.types import Tensor

_KEY = "VARIABLE_VALUE"


def redirect(
    variable: tf.Variable,
    read: Callable[[tf.Variable], Tensor],
    write: Callable[[tf.Variable, Tensor], Any],
) -> None:
    """Makes checkpoints call `read` and `write` for the variable, which may be mirrored."""
    found: Any = weakref.ref(variable)  # A cycle would keep the variable's memory for longer.

    def serialize() -> dict[str, Any]:
        own = found()
        return {_KEY: tensor_callable.Callable(lambda: read(own), own.dtype, own.device)}

    def restore(tensors: dict[str, Tensor]) -> Any:
        own, value = found(), tensors[_KEY]
        if not own.shape.is_compatible_with(value.shape):
            raise ValueError(
                f"Variable '{own.name}' has shape {own.shape}, and {value.shape} in the checkpoint."
            )
        return write(own, value)

    variable._serialize_to_tensors, variable._restore_from_tensors = serialize, restore
