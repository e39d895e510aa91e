"""Reads and writes of some rows of any variable, at the cost of just those rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import copies, on_device_of
from tf_sparse_opt.tf_compat import tf_private, tf_views

#: The elements in one part of a pass over a table, which bounds its temporaries.
PART = 1 << 20


def parts(shape: Sequence[int]) -> Iterator[slice]:
    """All rows of that shape, a few at a time."""
    size = 1 + PART // max(math.prod(shape[1:]), 1)
    return (slice(first, min(first + size, shape[0])) for first in range(0, shape[0], size))


def in_parts(shape: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Eagerly gives each of `parts`, and its ids on the current device.

    The ids are checked, since a pass with wrong ones would miss rows and give no sign of it.
    """
    for part in parts(shape):
        ids = tf.range(part.start, part.stop, dtype=tf.int64)
        if not np.array_equal(ids, np.arange(part.start, part.stop)):
            raise RuntimeError(
                f"Rows {part.start} to {part.stop - 1} were asked for, and device '{ids.device}' "
                f"gave the ids {np.array2string(ids.numpy(), threshold=6)}. The pass over the "
                "variable was stopped."
            )
        yield part, ids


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


def to_host(values: Tensor) -> Tensor:
    with tf.device(HOST):
        return tf.identity(values)


def write(variable: tf.Variable, ids: Tensor, values: Tensor) -> None:
    """`ids` is an int64 vector of distinct rows that exist."""
    values = tf.cast(values, variable.dtype)
    for copy in copies(variable):
        with on_device_of(copy):
            if (guard := tf_views.guard_of(copy)) is not None:
                guard.write_rows(ids, values)
            else:
                Region(0, ids).write(copy, values)


def copy_common(source: tf.Variable, target: tf.Variable, kept: Tensor | None = None) -> None:
    """Copies the rows that both variables have; or the `kept` ones, to the target's first."""
    shape = min(tuple(source.shape), tuple(target.shape))
    for part, ids in in_parts(shape if kept is None else (len(kept), *shape[1:])):
        write(target, ids, read(source, ids if kept is None else kept[part]))
