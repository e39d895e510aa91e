"""Writing a variable in chunks, so that a whole table is never held in memory twice."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Array
from tf_sparse_opt.state.description import Entry
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.shards import read_common
from tf_sparse_opt.tables.changes import is_tracked
from tf_sparse_opt.warm_starting.source import Source


@dataclass(frozen=True, eq=False)
class RowMap:
    """Says which rows of the source become the first rows of a table of another size."""

    #: How many rows are taken.
    count: int
    #: The source's ids of those rows, in rising order. None if they are the source's first rows.
    kept: Array | None = None

    def find(self, ids: Array) -> tuple[Array, Array]:
        """Returns a mask of which of the source's `ids` are taken, and the new ids of those."""
        if self.kept is None:
            return ids < self.count, ids[ids < self.count]
        new = np.minimum(np.searchsorted(self.kept, ids), self.count - 1)
        is_taken = self.kept[new] == ids
        return is_taken, new[is_taken]


def with_rows_of(own: Entry, saved: Entry) -> Entry:
    """Returns the entry `saved` with the number of rows that `own` has. A scalar is unchanged."""
    return saved._replace(shape=(*own.shape[:1], *saved.shape[1:])) if saved.shape else saved


def copy(
    source: Source,
    saved: Entry,
    target: tf.Variable,
    row_map: RowMap | None = None,
    rest: float | tf.Variable | None = None,
) -> None:
    """Copies the source's variable `saved` into `target`.

    With a `row_map`, only the rows that it names are copied. The target's remaining rows are then
    filled from `rest`, as by `fill`, or are left as they are if `rest` is None.
    """
    if row_map is None and not is_tracked(target):
        target.assign(source.read(saved))
        return
    with tf.device(HOST):
        for ids, values in source.rows(saved):
            if row_map is not None:
                is_taken, ids = row_map.find(ids)
                values = values if is_taken.all() else tf.gather(values, np.flatnonzero(is_taken))
            if len(ids):
                rows.write(target, tf.constant(ids, tf.int64), values)
    if row_map is not None and rest is not None:
        fill(target, rest, row_map.count)


def fill(target: tf.Variable, value: float | tf.Variable, first: int = 0) -> None:
    """Sets the rows from `first` on to a number, or to the same rows of another variable."""
    is_number = isinstance(value, int | float)
    if not target.shape.rank:
        number = tf.constant(value, target.dtype) if is_number else tf.convert_to_tensor(value)
        target.assign(tf.cast(number, target.dtype))
        return
    with tf.device(HOST):
        for chunk in rows.chunks((target.shape[0] - first, *target.shape[1:])):
            ids = tf.constant(np.arange(first + chunk.start, first + chunk.stop), tf.int64)
            if is_number:
                values = tf.fill([len(ids), *target.shape[1:]], tf.constant(value, target.dtype))
            else:
                values = rows.to_host(read_common(value, ids))
            rows.write(target, ids, values)
