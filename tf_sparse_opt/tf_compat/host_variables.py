"""Variables in the host's memory that writes never move. It rests on private TensorFlow names.

Once a variable has been read by rows, TensorFlow gives it new memory on each assignment. On a
machine with a GPU that is pinned memory, which TensorFlow caps at 128 GB. So these variables are
written by a scatter of all rows instead.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private


def stays_in_place(variable: tf.Variable) -> bool:
    """Whether whole writes of the variable must be scatters. In a SavedModel they need not."""
    return getattr(variable, "stays_in_place", False) and not tf_private.in_saved_model()


def scatter_all(variable: tf.Variable, value: Tensor, op: str = "ResourceScatterUpdate") -> Any:
    with tf.device(variable.device):
        ids = tf.range(tf.shape(value, tf.int64)[0])
        return getattr(tf.raw_ops, op)(resource=variable.handle, indices=ids, updates=value)


def _by_scatter(method: str, op: str) -> Any:
    """Returns a version of a variable's writing method that scatters all rows with that op.

    A guard may call it with another variable as `self`.
    """

    def write(
        self: Any, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        with tf.device(self.device):
            value = tf.convert_to_tensor(value, self.dtype)
        if not (stays_in_place(self) and self.shape.is_compatible_with(value.shape)):
            return getattr(BaseResourceVariable, method)(self, value, use_locking, name, read_value)
        done = scatter_all(self, tf.ensure_shape(value, self.shape), op)
        return self if read_value else done

    return write


class InPlace(BaseResourceVariable):
    """A variable whose whole writes are scatters into the memory that it already has."""

    stays_in_place = True
    assign = _by_scatter("assign", "ResourceScatterUpdate")
    assign_add = _by_scatter("assign_add", "ResourceScatterAdd")
    assign_sub = _by_scatter("assign_sub", "ResourceScatterSub")

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> Any:
        (value,) = restored_tensors.values()
        return InPlace.assign(self, value, read_value=False)


class HostVariable(InPlace, ResourceVariable):
    """An `InPlace` variable with rows, created on the current device whatever the strategy."""
