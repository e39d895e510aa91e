"""Reads and writes of some rows of any variable, at the cost of just those rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import beside, copies
from tf_sparse_opt.tf_compat import tf_private, tf_views

#: The elements in one part of a pass over a table, which bounds its temporaries.
PART = 1 << 20


def parts(shape: Sequence[int]) -> Iterator[slice]:
    """All rows of that shape, a few at a time."""
    size = 1 + PART // max(math.prod(shape[1:]), 1)
    return (slice(first, min(first + size, shape[0])) for first in range(0, shape[0], size))


def in_parts(shape: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Each of `parts`, and its ids."""
    return ((part, tf.range(part.start, part.stop, dtype=tf.int64)) for part in parts(shape))


def is_large(shape: Sequence[int]) -> bool:
    return math.prod(shape) > PART


def distinct(ids: Tensor, size: int) -> Tensor:
    """Each id once. Under XLA the repeats become `size`, at which nothing is written."""
    if not tf_private.in_xla():
        return tf.unique(ids).y
    ids = tf.sort(ids)
    is_repeat = tf.equal(ids, tf.concat([integer([-1]), ids], 0)[:-1])
    return tf.where(is_repeat, integer(size), ids)


def replaced(values: Tensor, places: Tensor, new: Tensor) -> Tensor:
    """`values` with new rows at some places. If there are none, it copies nothing."""
    return tf.cond(
        tf.size(places) > 0,
        lambda: tf.tensor_scatter_nd_update(values, tf.reshape(places, [-1, 1]), new),
        lambda: values,
    )


def read(variable: tf.Variable, ids: Tensor) -> Tensor:
    with tf_private.unrecorded():
        return copies(variable)[0].sparse_read(ids)


def write(variable: tf.Variable, ids: Tensor, values: Tensor) -> None:
    """`ids` is an int64 vector of distinct rows that exist."""
    values = tf.cast(values, variable.dtype)
    for copy in copies(variable):
        with beside(copy):
            if (guard := tf_views.guard_of(copy)) is not None:
                guard.write_rows(ids, values)
            else:
                Region(0, ids).write(copy, values)


def copy_common(source: tf.Variable, target: tf.Variable, kept: Tensor | None = None) -> None:
    """Copies the rows that both variables have; or the `kept` ones, to the target's first."""
    shape = min(tuple(source.shape), tuple(target.shape))
    for part, ids in in_parts(shape if kept is None else (len(kept), *shape[1:])):
        write(target, ids, read(source, ids if kept is None else kept[part]))
