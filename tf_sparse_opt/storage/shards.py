"""A variable whose rows lie on several devices: of n shards, row i is row i // n of shard i % n.

Of w workers, worker k has the shards k, k + w and so on, which make up its share (see routing.py).
The variable stores nothing itself. To files, exports and gradient tapes it is an ordinary one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.checks import after_checks, check_range, worst_id
from tf_sparse_opt.cluster.routing import distinct_by_worker
from tf_sparse_opt.cluster.workers import Parcel, Workers
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import assign, copies, on_device_of, read
from tf_sparse_opt.tf_compat import tf_private, tf_views


class Shard(NamedTuple):
    """One shard's place in the unsharded variable."""

    number: int
    of: int
    #: The shape of the unsharded variable, and a number that tells it from other variables.
    shape: tuple[int, ...]
    owner: int
    workers: Workers

    @property
    def place(self) -> int:
        """Its place among the shards of this worker."""
        return self.number // self.workers.count

    @property
    def is_last_here(self) -> bool:
        return self.number + self.workers.count >= self.of

    def unsharded_ids(self, own: Tensor) -> Tensor:
        return own * integer(self.of) + integer(self.number)


def route(ids: Tensor, count: int, only: int | None = None) -> list[tuple[Tensor, Tensor]]:
    """For each shard, or `only` one: which entries of an int64 vector lie in it, in which rows."""
    own = ids // integer(count)  # The slowest op here, so there is only one.
    owners = ids - own * integer(count)
    numbers = range(count) if only is None else [only]
    places = [tf.reshape(tf.where(tf.equal(owners, integer(i))), [-1]) for i in numbers]
    return [(among, tf.gather(own, among)) for among in places]


def create(
    parts: Sequence[tf.Variable], size: int, workers: Workers, name: str, trainable: bool
) -> tf.Variable:
    """The variable of so many rows, of which this worker has these shards."""
    with tf.device(HOST):
        shape = (size, *parts[0].shape[1:])
        unsharded = tf_views.without_value(shape, parts[0].dtype, name, trainable)
    tf_views.view(unsharded, Shards(unsharded, parts, workers))
    return unsharded


def shards_of(variable: Any) -> Shards | None:
    """None unless the variable is sharded, as none is within a SavedModel."""
    guard = None if tf_private.in_saved_model() else tf_views.guard_of(variable)
    return guard if isinstance(guard, Shards) else None


def parts_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    """The variables that store this worker's rows."""
    guard = tf_views.guard_of(variable)
    return guard.parts if isinstance(guard, Shards) else [variable]


def workers_of(variable: tf.Variable) -> Workers:
    """Those that share out its rows."""
    guard = tf_views.guard_of(variable)
    return guard.workers if isinstance(guard, Shards) else Workers()


def spans_workers(variable: tf.Variable) -> bool:
    return workers_of(variable).are_several


def share_shape(variable: tf.Variable) -> tuple[int, ...]:
    """The shape of this worker's share. Unless the variable spans workers, that is all of it."""
    if not (workers := workers_of(variable)).are_several:
        return tuple(variable.shape)
    return (len(range(workers.index, variable.shape[0], workers.count)), *variable.shape[1:])


def read_share(variable: tf.Variable, own: Tensor) -> Tensor:
    """`rows.read` of rows of this worker's share, for which no other worker is needed."""
    shards = shards_of(variable)
    return rows.read(variable, own) if shards is None else shards.rows_of_share(own)


def read_common(variable: tf.Variable, ids: Tensor) -> Tensor:
    """`rows.read` of ids that every worker asks for. If there are none, nothing is sent."""
    if not spans_workers(variable):
        with on_device_of(copies(variable)[0]):
            return rows.read(variable, ids)
    none = tf.zeros([0, *variable.shape[1:]], variable.dtype)
    return tf.cond(tf.size(ids) > 0, lambda: rows.read(variable, ids), lambda: none)


class Shards:
    """The guard of a sharded variable. On several workers, all of them take part in each read."""

    def __init__(
        self, unsharded: tf.Variable, parts: Sequence[tf.Variable], workers: Workers
    ) -> None:
        self.parts, self.workers, self._own = (
            tuple(parts),
            workers,
            tf_views.unguarded_alias(unsharded),
        )
        self.shape, self._name = tuple(unsharded.shape), unsharded.name.removesuffix(":0")
        self._empty()

    def __iter__(self) -> Iterator[tuple[Shard, tf.Variable]]:
        workers = self.workers
        for place, part in enumerate(self.parts):
            number, count = workers.index + workers.count * place, workers.count * len(self.parts)
            yield Shard(number, count, self.shape, id(self), workers), part

    # Reads.

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        return stored(ids) if tf_private.in_saved_model() else self.look_up(ids, self._name)

    def look_up(self, ids: Any, name: str) -> Tensor:
        """The rows, with their gradient. A bad id raises on every worker."""
        ids, shape = tf.cast(ids, tf.int64), integer(list(self.shape))
        flat = tf.reshape(ids, [-1])
        found = self.with_gradient(
            self.fetch(flat, name), lambda values, ids: tf.IndexedSlices(values, ids, shape), flat
        )
        result = tf.reshape(found, tf.concat([tf.shape(ids, tf.int64), shape[1:]], 0))
        result.set_shape(ids.shape.concatenate(self.shape[1:]))
        return result

    def fetch(self, ids: Tensor, name: str) -> Tensor:
        """The rows at a vector of ids. Each distinct one is asked of its worker once."""
        if not self.workers.are_several:
            with after_checks(check_range(ids, name, self.shape[0], 0)):
                return self.rows_of_share(tf.identity(ids))
        with tf.device(HOST):
            distinct, places, asked = distinct_by_worker(ids, self.workers.count)
            (wanted,), most = self.ask("rows", name, distinct, [asked], asked.counts)
            found = wanted._replace(values=self.rows_of_share(wanted.values))
            answer = self.workers.reply(found, asked.counts, most)
            return tf.gather(answer, places)

    def ask(
        self, what: str, name: str, ids: Tensor, parcels: Sequence[Parcel], replies: Tensor
    ) -> tuple[list[Parcel], Tensor]:
        """Sends the parcels for these ids, unless some worker has a bad one.

        `replies` counts the rows that each worker is to send back. Returns the parcels that have
        come in, and the most rows that any worker is to send to another.
        """
        received, (_, most) = self.workers.send(
            f"{what} of {self.shape}",
            parcels,
            [worst_id(ids), tf.reduce_max(replies)],
            lambda notes: check_range(notes[0], name, self.shape[0], 0),
        )
        return received, tf.reduce_max(most)

    def rows_of_share(self, own: Tensor) -> Tensor:
        """Rows of this worker's share, for which no other worker is needed."""
        if len(self.parts) == 1:
            return rows_of_part(self.parts[0], own)
        routes = route(own, len(self.parts))
        found = [rows_of_part(p, ids) for p, (_, ids) in zip(self.parts, routes, strict=True)]
        return tf.dynamic_stitch([tf.cast(places, tf.int32) for places, _ in routes], found)

    def with_gradient(
        self, values: Tensor, slices_of: Callable[..., tf.IndexedSlices], *inputs: Tensor
    ) -> Tensor:
        """Ties the values to the unsharded variable by a scalar: they must not visit the host.

        `slices_of` takes the gradient of the values, and the inputs.
        """
        graph, dtype = next(tf_private.traced_graphs(), None), self._own.dtype

        @tf.custom_gradient
        def token(handle: Tensor) -> Any:
            return tf.zeros([], dtype), lambda slices: slices

        @tf.custom_gradient
        def depending(_: Tensor, values: Tensor, *inputs: Tensor) -> Any:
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
                slices = slices_of(tf.convert_to_tensor(upstream), *inputs)
                return slices, None, *[None] * len(inputs)

            return tf.identity(values), gradient

        if not dtype.is_floating:
            return values
        with tf.device(HOST):
            scalar = token(self._own.handle)
        return depending(scalar, values, *inputs)

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        return stored() if tf_private.in_saved_model() else self._joined()

    def _joined(self) -> Tensor:
        """Eagerly it goes in parts, so that no device makes a copy of its shard."""
        with tf.device(HOST):
            if not (tf.executing_eagerly() and rows.is_large(self.shape)):
                return self.look_up(tf.range(self.shape[0], dtype=tf.int64), self._name)
            parts = rows.in_parts(self.shape)
            return tf.concat([self.look_up(ids, self._name) for _, ids in parts], 0)

    # Writes. Every worker is given the same, and keeps what belongs to its shards.

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        for shard, part in self:
            ((places, own),) = route(ids, shard.of, shard.number)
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
        assign(self._own, tf.zeros([0, *self.shape[1:]], self._own.dtype))


def rows_of_part(part: tf.Variable, ids: Tensor) -> Tensor:
    """Reads a shard by its handle, or an export would hold it beside the unsharded variable."""

    def stored(ids: Tensor) -> Tensor:
        return Region(0, ids).read(part)

    with on_device_of(part):
        guard = tf_views.guard_of(part)
        found = stored(ids) if guard is None else guard.rows(stored, ids)
    found.set_shape([None, *part.shape[1:]])
    return found
