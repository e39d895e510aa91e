"""Reads and writes of some rows of any variable, at a cost that follows their number."""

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

#: The elements in one chunk of a pass over a table, which bounds its temporaries.
CHUNK_ELEMENTS = 1 << 20
#: An id past the end of any keyed table. Under XLA, a write to it is dropped.
NO_ROW = 2**31 - 1


def chunks(shape: Sequence[int]) -> Iterator[slice]:
    """Cuts the rows of a table of that shape into chunks, and yields the slice of each."""
    size = 1 + CHUNK_ELEMENTS // max(math.prod(shape[1:]), 1)
    return (slice(first, min(first + size, shape[0])) for first in range(0, shape[0], size))


def in_chunks(shape: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Eagerly yields the slice of each chunk, with its ids on the current device.

    The ids are checked, since a pass with wrong ones would miss rows and give no sign of it.
    """
    for chunk in chunks(shape):
        ids = tf.range(chunk.start, chunk.stop, dtype=tf.int64)
        if not np.array_equal(ids, np.arange(chunk.start, chunk.stop)):
            raise RuntimeError(
                f"Rows {chunk.start} to {chunk.stop - 1} were asked for, and device '{ids.device}' "
                f"gave the ids {np.array2string(ids.numpy(), threshold=6)}. The pass over the "
                "variable was stopped."
            )
        yield chunk, ids


def is_large(shape: Sequence[int]) -> bool:
    """Whether a table of that shape has more than one chunk's worth of elements."""
    return math.prod(shape) > CHUNK_ELEMENTS


def distinct(ids: Tensor, size: int) -> Tensor:
    """Returns each id once. Under XLA repeats become `size`, at which nothing is written."""
    if not tf_private.in_xla():
        return tf.unique(ids).y
    ids = tf.sort(ids)
    is_repeat = tf.equal(ids, tf.concat([integer([-1]), ids], 0)[:-1])
    return tf.where(is_repeat, integer(size), ids)


def replaced(values: Tensor, places: Tensor, new: Tensor) -> Tensor:
    """Returns `values` with the `new` rows at some places. With no places, it copies nothing."""
    return tf.cond(
        tf.size(places) > 0,
        lambda: tf.tensor_scatter_nd_update(values, tf.reshape(places, [-1, 1]), new),
        lambda: values,
    )


def read(variable: tf.Variable, ids: Tensor) -> Tensor:
    """Reads rows of the first copy, with pending steps applied, hidden from gradient tapes."""
    with tf_private.unrecorded():
        return copies(variable)[0].sparse_read(ids)


def to_host(values: Tensor) -> Tensor:
    with tf.device(HOST):
        return tf.identity(values)


def write(variable: tf.Variable, ids: Tensor, values: Tensor) -> None:
    """Writes rows of every copy. `ids` is an int64 vector of distinct ids that are in range."""
    values = tf.cast(values, variable.dtype)
    for copy in copies(variable):
        with on_device_of(copy):
            if (guard := tf_views.guard_of(copy)) is not None:
                guard.write_rows(ids, values)
            else:
                Region(0, ids).write(copy, values)


def copy_common(source: tf.Variable, target: tf.Variable, kept: Tensor | None = None) -> None:
    """Copies the rows that both variables have. With `kept`, copies those to the first rows."""
    shape = min(tuple(source.shape), tuple(target.shape))
    for chunk, ids in in_chunks(shape if kept is None else (len(kept), *shape[1:])):
        write(target, ids, read(source, ids if kept is None else kept[chunk]))
