"""The part of a variable that a step touches, and how to read and write just that part."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.storage.variables import read
from tf_sparse_opt.tf_compat import ordering, tf_private
from tf_sparse_opt.tf_compat.host_variables import scatter_all, stays_in_place


def both_gates(first: Gate, second: Gate) -> Gate:
    """The gate that is open if both of these are."""
    if first is None or second is None:
        return second if first is None else first
    return tf.logical_and(first, second)


def gated(gate: Gate, new: Tensor, old: Tensor) -> Tensor:
    """Returns `new` if the gate is open, and otherwise `old`."""
    return new if gate is None else tf.where(gate, new, old)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Reshapes a vector to broadcast along `axis` of a tensor of that rank."""
    return tf.reshape(vector, [-1 if i == axis else 1 for i in range(rank)])


@dataclass(frozen=True, eq=False)
class Region:
    """Some rows (axis 0), some columns (axis 1), or the whole variable (axis None).

    Where shapes must be static, `ids` has spare entries, for which `counted` is false. Under XLA a
    spare entry lies beyond the end, where XLA drops what is written. Elsewhere it repeats another
    id, and gets the same values as that.
    """

    axis: int | None = None
    ids: Tensor | None = None
    counted: Tensor | None = None

    def read(self, variable: tf.Variable) -> Tensor:
        """Reads the region as it is stored, past any guard of the variable."""
        if self.axis is None:
            return read(variable)
        with ordering.unclustered():
            return ordering.finish_read(variable, self._gather(variable, self.axis))

    def _gather(self, variable: tf.Variable, axis: int) -> Tensor:
        handle, dtype = variable.handle, variable.dtype
        if variable.shape[axis] == 0 and tf_private.in_xla():  # XLA refuses an empty axis.
            shape = [tf.size(self.ids) if i == axis else n for i, n in enumerate(variable.shape)]
            return tf.zeros(shape, dtype)
        if axis == 0:
            return tf.raw_ops.ResourceGather(resource=handle, indices=self.ids, dtype=dtype)
        if tf_private.in_xla():  # XLA has no ResourceGatherNd, and its reads copy nothing.
            return tf.gather(read(variable), self.ids, axis=1)
        cells = _cells(variable.shape[0], self.ids)
        return tf.raw_ops.ResourceGatherNd(resource=handle, indices=cells, dtype=dtype)

    def write(self, variable: tf.Variable, values: Tensor) -> None:
        """Writes the region past any guard of the variable."""
        handle = variable.handle
        if self.axis is None and stays_in_place(variable):
            scatter_all(variable, values)
            return
        if self.axis is None:
            tf.raw_ops.AssignVariableOp(resource=handle, value=values)
            return
        if variable.shape[self.axis] == 0:
            return  # There are only spare entries, and XLA refuses an empty axis.
        ids = ordering.after_reads([variable], self.ids)
        with ordering.unclustered():
            if self.axis == 0:
                tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=ids, updates=values)
            else:
                cells = _cells(variable.shape[0], ids)
                tf.raw_ops.ResourceScatterNdUpdate(ref=handle, indices=cells, updates=values)

    def of_axis(self, axis: int) -> Region:
        """The region of a vector that has an entry for each row (axis 0) or column (axis 1)."""
        return Region(0, self.ids, self.counted) if self.axis == axis else WHOLE

    def once(self, values: Tensor) -> Tensor:
        """Zeroes the values of spare entries, so that a sum counts each element once."""
        if self.counted is None or self.axis is None:
            return values
        return tf.where(along(self.counted, self.axis, values.shape.rank), values, 0)

    def is_nonempty(self) -> Gate:
        if self.ids is None:
            return None
        return tf.size(self.ids) > 0 if self.counted is None else tf.reduce_any(self.counted)

    def offsets(self, shape: tuple[int, ...]) -> Tensor:
        """Where each element lies in the flattened variable, as int64."""
        offsets = tf.zeros([], tf.int64)
        for axis, size in enumerate(shape):
            ids = self.ids if axis == self.axis else tf.range(size, dtype=tf.int64)
            offsets = offsets * size + along(ids, axis, len(shape))
        return offsets


def _cells(rows: int, columns: Tensor) -> Tensor:
    grid = tf.meshgrid(tf.range(rows, dtype=tf.int64), columns, indexing="ij")
    return tf.stack(grid, axis=-1)


WHOLE = Region()


def stored_rows(variable: tf.Variable, ids: Tensor) -> Tensor:
    """Reads rows by the variable's handle: past any guard, and unseen by tapes and exports."""
    return Region(0, ids).read(variable)


class Write(NamedTuple):
    """Values for a region of a variable, which are computed but not yet stored."""

    region: Region
    variable: tf.Variable
    values: Tensor


def store(writes: Iterable[Write]) -> None:
    for region, variable, values in writes:
        region.write(variable, values)
