"""The forms that a gradient takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse_opt.core.bags import Spread
from tf_sparse_opt.core.types import Tensor


class ColumnSlices(tf.experimental.ExtensionType):
    """The gradient of some columns of a matrix: what `tf.IndexedSlices` is for rows.

    TensorFlow's gradient of `tf.gather(w, ids, axis=1)` is as large as `w`. Instead, differentiate
    with respect to the gathered columns, and give the optimizer a `ColumnSlices`. Optimizers treat
    columns as they do rows, except that they never defer the steps of idle columns. Avoid
    `RowwiseAdagrad`: its accumulators average over idle columns too, so its steps grow with the
    square root of the number of columns.

    Args:
        values: The gradient of the gathered columns, of shape `[rows, len(indices)]`.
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
    """A sparse gradient of rows (`axis` 0) or columns (1), whose duplicates are not yet summed."""

    values: Tensor
    indices: Tensor
    axis: int

    def as_rows(self) -> Tensor:
        """Returns the values with one row for each index, transposing them if they are columns."""
        return swap_axis(self.values, self.axis)


class PooledSlices(Slices):
    """The gradient of a pooled lookup: slices of rows whose `values` are computed only if read."""

    def __init__(self, spread: Spread, indices: Tensor) -> None:
        vars(self).update(spread=spread, indices=indices, axis=0)

    spread: Spread
    values = property(lambda self: self.spread.values)


#: A gradient as the engine receives it: sparse with its duplicates, or dense.
RawGradient: TypeAlias = Slices | Tensor


def swap_axis(values: Tensor, axis: int) -> Tensor:
    """Transposes the values of columns (`axis` 1) into rows or back. Axis 0 changes nothing."""
    return tf.transpose(values) if axis else values


def map_values(function: Callable[..., Tensor], gradient: Any) -> Any:
    """Applies `function` to the values of a user's gradient, keeping it sparse if it is."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    if isinstance(gradient, ColumnSlices):
        return ColumnSlices(function(gradient.values), gradient.indices)
    return None if gradient is None else function(tf.convert_to_tensor(gradient))
