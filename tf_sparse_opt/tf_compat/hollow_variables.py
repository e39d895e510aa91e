"""Variables that have a shape and a dtype, and take no memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

from tf_sparse_opt.core.types import Tensor

#: Creators with a higher priority are asked first. `tf.variable_creator_scope` gives 100.
_BEFORE_ALL_OTHERS = 1000


class _Hollow(resource_variable_ops.UninitializedVariable):
    """A variable without memory, which reads as zeros."""

    def _read_variable_op(self, no_copy: bool = False) -> Tensor:
        """Gives zeros. A layer such as `Normalization` reads its weights while it is built."""
        return tf.zeros(self.shape, self.dtype)


def hollow(shape: Sequence[int], dtype: Any, name: str | None = None) -> tf.Variable:
    with tf.init_scope():
        return _Hollow(shape=tf.TensorShape(shape), dtype=tf.as_dtype(dtype), name=name)


def creating() -> contextlib.AbstractContextManager[Any]:
    """Within the block, this thread's new variables are hollow if they have an initializer.

    Scalars stay ordinary variables.
    """

    def creator(create: Callable[..., Any], **arguments: Any) -> Any:
        if callable(initializer := arguments["initial_value"]):
            with tf.__internal__.FuncGraph("initial_value").as_default():  # This graph never runs.
                value = tf.convert_to_tensor(initializer())
            if value.shape.rank:
                return hollow(value.shape, arguments["dtype"] or value.dtype, arguments["name"])
        return create(**arguments)

    return tf.compat.v1.get_default_graph()._variable_creator_scope(creator, _BEFORE_ALL_OTHERS)
