"""A variable whose rows lie on several devices: of n shards, row i is row i // n of shard i % n.

It stores nothing itself. To files, exports and gradient tapes it is one ordinary variable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import HOST, assign, beside, read
from tf_sparse_opt.tf_compat import tf_private, tf_views


class Shard(NamedTuple):
    """One shard's place in the unsharded variable."""

    number: int
    of: int
    #: The shape of the unsharded variable, and a number that tells it from other variables.
    shape: tuple[int, ...]
    owner: int

    def unsharded_ids(self, own: Tensor) -> Tensor:
        return own * integer(self.of) + integer(self.number)


def route(ids: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """For each shard: which entries of an int64 vector of ids lie in it, and in which rows."""
    own = ids // integer(count)  # The slowest op here, so there is only one.
    owners = ids - own * integer(count)
    places = [tf.reshape(tf.where(tf.equal(owners, integer(i))), [-1]) for i in range(count)]
    return [(among, tf.gather(own, among)) for among in places]


def create(parts: Sequence[tf.Variable], name: str, trainable: bool) -> tf.Variable:
    """The variable that consists of these shards."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    with tf.device(HOST):
        unsharded = tf_views.without_value(shape, parts[0].dtype, name, trainable)
    tf_views.view(unsharded, Shards(unsharded, parts))
    return unsharded


def shards_of(variable: Any) -> Shards | None:
    """None unless the variable is sharded, as none is within a SavedModel."""
    guard = None if tf_private.in_saved_model() else tf_views.guard_of(variable)
    return guard if isinstance(guard, Shards) else None


def parts_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    """The variables that store its rows."""
    guard = tf_views.guard_of(variable)
    return guard.parts if isinstance(guard, Shards) else [variable]


class Shards:
    """The guard of a sharded variable."""

    def __init__(self, unsharded: tf.Variable, parts: Sequence[tf.Variable]) -> None:
        self.parts, self._own = tuple(parts), tf_views.bare(unsharded)
        self._empty()

    def __iter__(self) -> Iterator[tuple[Shard, tf.Variable]]:
        for number, part in enumerate(self.parts):
            yield Shard(number, len(self.parts), tuple(self._own.shape), id(self)), part

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        if tf_private.in_saved_model():
            return stored(ids)
        ids = tf.cast(ids, tf.int64)
        flat, row_shape = tf.reshape(ids, [-1]), self._own.shape[1:]
        places, found = [], []
        for part, (among, own) in zip(self.parts, route(flat, len(self.parts)), strict=True):
            places.append(tf.cast(among, tf.int32))
            with beside(part):
                found.append(_rows_of(part, own))
        joined = self._with_gradient(tf.dynamic_stitch(places, found), flat)
        result = tf.reshape(
            joined, tf.concat([tf.shape(ids), integer(list(row_shape), tf.int32)], 0)
        )
        result.set_shape(ids.shape.concatenate(row_shape))
        return result

    def _with_gradient(self, values: Tensor, ids: Tensor) -> Tensor:
        """Ties the values to the unsharded variable by a scalar: they must not visit the host."""
        shape, graph = integer(list(self._own.shape)), next(tf_private.traced_graphs(), None)

        @tf.custom_gradient
        def token(handle: Tensor) -> Any:
            return tf.zeros([], values.dtype), lambda slices: slices

        @tf.custom_gradient
        def depending(values: Tensor, ids: Tensor, _: Tensor) -> Any:
            def gradient(upstream: Any) -> Any:
                if (
                    graph
                    and graph.is_control_flow_graph
                    and graph not in tf_private.traced_graphs()
                ):
                    raise ValueError(
                        "A sharded table that is looked up in a branch or a loop has no gradient. "
                        "Look the rows up before the `tf.cond` or the loop, and use them inside it."
                    )
                return None, None, tf.IndexedSlices(tf.convert_to_tensor(upstream), ids, shape)

            return tf.identity(values), gradient

        if not values.dtype.is_floating:
            return values
        with tf.device(HOST):
            scalar = token(self._own.handle)
        return depending(values, ids, scalar)

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        return stored() if tf_private.in_saved_model() else self._joined()

    def _joined(self) -> Tensor:
        """Eagerly it goes in parts, so that no device makes a copy of its shard."""
        with tf.device(HOST):
            if not (tf.executing_eagerly() and rows.is_large(self._own.shape)):
                return self.rows(tf.identity, tf.range(self._own.shape[0], dtype=tf.int64))
            parts = rows.in_parts(self._own.shape)
            return tf.concat([self.rows(tf.identity, ids) for _, ids in parts], 0)

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        for part, (places, own) in zip(self.parts, route(ids, len(self.parts)), strict=True):
            rows.write(part, own, tf.gather(values, places))

    def before_write(self) -> None:
        """Any other kind of write works on the unsharded value, which is partitioned again."""
        if not tf_private.in_saved_model():
            assign(self._own, self._joined())

    def after_write(self) -> None:
        if not tf_private.in_saved_model():
            with tf.device(HOST):
                value = read(self._own)
                if tf.executing_eagerly() and rows.is_large(value.shape):
                    for guard in filter(None, map(tf_views.guard_of, self.parts)):
                        guard.before_write()
                    for part, ids in rows.in_parts(value.shape):
                        self.write_rows(ids, value[part])
                else:
                    for shard, variable in self:
                        variable.assign(value[shard.number :: shard.of])
            self._empty()

    def _empty(self) -> None:
        assign(self._own, tf.zeros([0, *self._own.shape[1:]], self._own.dtype))


def _rows_of(part: tf.Variable, ids: Tensor) -> Tensor:
    """Reads a shard by its handle, or an export would hold it beside the unsharded variable."""

    def stored(ids: Tensor) -> Tensor:
        return Region(0, ids).read(part)

    guard = tf_views.guard_of(part)
    return stored(ids) if guard is None else guard.rows(stored, ids)
