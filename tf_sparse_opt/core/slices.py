"""The forms that a gradient takes, and the checks that need no values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse_opt.core.bags import Spread, SpreadSlices
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.types import Tensor


class ColumnSlices(tf.experimental.ExtensionType):
    """The gradient of some columns of a matrix: what `tf.IndexedSlices` is for rows.

    Args:
        values: Of shape `[rows, len(indices)]`.
        indices: The columns, as an int32 or int64 vector. Repeated columns are summed.

    Example:

    >>> w, ids = tf.Variable(tf.ones([2, 3])), tf.constant([2, 2])
    >>> columns = tso.gather(w, ids, axis=1)
    >>> with tf.GradientTape() as tape:
    ...     tape.watch(columns)
    ...     loss = tf.reduce_sum(columns)
    >>> tso.SGD(0.25).apply([tso.ColumnSlices(tape.gradient(loss, columns), ids)], [w])
    >>> print(w.numpy())
    [[1.  1.  0.5]
     [1.  1.  0.5]]
    """

    __name__ = "tf_sparse_opt.ColumnSlices"

    values: tf.Tensor
    indices: tf.Tensor

    def __init__(self, values: Any, indices: Any) -> None:
        if values is None:
            raise ValueError(
                "`values` is None. To get the gradient of gathered columns, call "
                "`tape.watch(columns)` before you use them."
            )
        self.values, self.indices = values, indices


@dataclass(frozen=True, eq=False)
class Slices:
    """A sparse gradient along either axis, with duplicates not yet summed."""

    values: Tensor
    indices: Tensor
    axis: int

    def as_rows(self) -> Tensor:
        """The values with the sparse axis first."""
        return swap_axis(self.values, self.axis)


class PooledSlices(Slices):
    """Slices of rows whose values need never be formed."""

    def __init__(self, spread: Spread, indices: Tensor) -> None:
        vars(self).update(spread=spread, indices=indices, axis=0)

    spread: Spread
    values = property(lambda self: self.spread.values)


RawGradient: TypeAlias = Slices | Tensor


def swap_axis(values: Tensor, axis: int) -> Tensor:
    """Exchanges the sparse axis and the first."""
    return tf.transpose(values) if axis else values


def map_values(function: Any, gradient: Any) -> Any:
    """Applies `function` to the values of a user's gradient, keeping it sparse if it is."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    if isinstance(gradient, ColumnSlices):
        return ColumnSlices(function(gradient.values), gradient.indices)
    return None if gradient is None else function(tf.convert_to_tensor(gradient))


def standardise(gradient: Any, parameter: Parameter) -> RawGradient:
    """A user's gradient in the engine's form. Raises if it cannot fit the variable."""
    subject = f"The gradient of variable '{parameter.name}' of shape {list(parameter.shape)}"
    if isinstance(gradient, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(
            f"{subject} must be a tensor, IndexedSlices or ColumnSlices. "
            f"Received: {type(gradient).__name__}"
        )
    if not isinstance(gradient, tf.IndexedSlices | ColumnSlices):
        values = _floats(gradient, parameter)
        if not values.shape.is_compatible_with(parameter.shape):
            raise ValueError(f"{subject} must have that shape. Received: {values.shape}")
        return values

    axis = int(isinstance(gradient, ColumnSlices))
    if not (len(parameter.shape) == 2 if axis else parameter.shape):
        needed = "a matrix" if axis else "a variable with at least one axis"
        raise ValueError(f"{subject} is {type(gradient).__name__}, which needs {needed}.")
    dense_shape = getattr(gradient, "dense_shape", None)
    claimed = tf.get_static_value(dense_shape) if tf.is_tensor(dense_shape) else dense_shape
    if claimed is not None and tuple(claimed) != parameter.shape:
        raise ValueError(f"{subject} has dense_shape={[int(size) for size in claimed]}.")

    if isinstance(gradient, SpreadSlices) and gradient.dtype == parameter.dtype:
        return PooledSlices(gradient.spread, gradient.indices)
    values = _floats(gradient.values, parameter)
    indices = tf.convert_to_tensor(gradient.indices)
    if indices.shape.num_elements() == 0:
        indices = tf.cast(indices, tf.int64)  # An empty list converts to floats.
    if indices.dtype not in (tf.int32, tf.int64):
        raise TypeError(f"{subject} needs int32 or int64 indices. Received: {indices.dtype.name}")
    if indices.shape.rank not in (None, 1):
        raise ValueError(f"{subject} needs a vector of indices. Received shape {indices.shape}")
    expected: list[int | None] = list(parameter.shape)
    expected[axis] = indices.shape.num_elements()
    if not values.shape.is_compatible_with(expected):
        raise ValueError(f"{subject} needs values of shape {expected}. Received: {values.shape}")
    return Slices(values, indices, axis)


def _floats(values: Any, parameter: Parameter) -> Tensor:
    values = tf.convert_to_tensor(values, dtype_hint=parameter.compute_dtype)
    return values if values.dtype == parameter.dtype else tf.cast(values, parameter.compute_dtype)
