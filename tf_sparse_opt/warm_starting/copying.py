"""Writing a variable a few rows at a time, so that there is never a second copy of it."""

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
    """Which rows of the source become the first rows of a table of another size."""

    count: int
    #: Their ids in the source, in rising order. None if they are the source's first rows.
    kept: Array | None = None

    def find(self, ids: Array) -> tuple[Array, Array]:
        """For an array of the source's ids: whether each is taken, and the new ids of those."""
        if self.kept is None:
            return ids < self.count, ids[ids < self.count]
        new = np.minimum(np.searchsorted(self.kept, ids), self.count - 1)
        is_taken = self.kept[new] == ids
        return is_taken, new[is_taken]


def with_rows_of(own: Entry, saved: Entry) -> Entry:
    """The saved variable as it would be after a resize."""
    return saved._replace(shape=(*own.shape[:1], *saved.shape[1:])) if saved.shape else saved


def copy(
    source: Source,
    saved: Entry,
    target: tf.Variable,
    row_map: RowMap | None = None,
    rest: float | tf.Variable | None = None,
) -> None:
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
    """Gives the rows from `first` on one number, or the rows of another variable of that shape."""
    is_number = isinstance(value, int | float)
    if not target.shape.rank:
        number = tf.constant(value, target.dtype) if is_number else tf.convert_to_tensor(value)
        target.assign(tf.cast(number, target.dtype))
        return
    with tf.device(HOST):
        for chunk in rows.parts((target.shape[0] - first, *target.shape[1:])):
            ids = tf.constant(np.arange(first + chunk.start, first + chunk.stop), tf.int64)
            if is_number:
                values = tf.fill([len(ids), *target.shape[1:]], tf.constant(value, target.dtype))
            else:
                values = rows.to_host(read_common(value, ids))
            rows.write(target, ids, values)
