"""The store for rows that are spread over several devices, and perhaps over several workers.

Bags are pooled where their rows lie, so that only partial sums travel.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.pooled_gradients import as_slices
from tf_sparse_opt.checks import after_checks, check_range, worst_id
from tf_sparse_opt.cluster.routing import Entries, as_segments, distinct_by_worker, from_segments
from tf_sparse_opt.cluster.workers import Parcel, Workers
from tf_sparse_opt.core.bags import Bags, Spread
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.regions import stored_rows
from tf_sparse_opt.storage.shards import Shards, route
from tf_sparse_opt.storage.variables import assign, on_device_of, read
from tf_sparse_opt.tables.stores.compiled import CompiledStore, may_compile
from tf_sparse_opt.tables.stores.local import LocalStore
from tf_sparse_opt.tables.stores.protocol import Preparation, Store
from tf_sparse_opt.tf_compat import tf_private, tf_views


def create(
    parts: Sequence[tf.Variable], size: int, workers: Workers, name: str, trainable: bool
) -> tf.Variable:
    """Creates a sharded variable of `size` rows, of which this worker holds the shards `parts`."""
    with tf.device(HOST):
        shape = (size, *parts[0].shape[1:])
        unsharded = tf_views.without_value(shape, parts[0].dtype, name, trainable)
    tf_views.view(unsharded, ShardedStore(unsharded, parts, workers))
    return unsharded


def read_share(variable: tf.Variable, own: Tensor) -> Tensor:
    """Reads rows by their numbers within this worker's share. No other worker takes part."""
    store = tf_views.guard_of(variable)
    return store.rows_of_share(own) if isinstance(store, ShardedStore) else rows.read(variable, own)


class ShardedStore(Shards, Store):
    """The store of a sharded variable, and its guard. All workers must take part in each read."""

    def __init__(
        self, unsharded: tf.Variable, parts: Sequence[tf.Variable], workers: Workers
    ) -> None:
        super().__init__(unsharded.shape, parts, workers)
        self._own, self._name = (
            tf_views.unguarded_alias(unsharded),
            unsharded.name.removesuffix(":0"),
        )
        self._empty()

    def read(self, ids: Tensor, name: str) -> Tensor:
        shape, flat = integer(list(self.shape)), tf.reshape(ids, [-1])
        found = self._with_gradient(
            self._fetch(flat, name), lambda values, ids: tf.IndexedSlices(values, ids, shape), flat
        )
        result = tf.reshape(found, tf.concat([tf.shape(ids, tf.int64), shape[1:]], 0))
        result.set_shape(ids.shape.concatenate(self.shape[1:]))
        return result

    def sums(self, bags: Bags, name: str) -> Tensor:
        outer = tf.shape(bags.ids)[:-1] if bags.splits is None else tf.shape(bags.splits) - 1
        entries, count = _entries(bags), tf.reduce_prod(outer)
        fixed = entries._replace(
            weights=None if bags.weights is None else tf.stop_gradient(entries.weights)
        )
        if self.workers.are_several:
            sums = self._pool_on_all_workers(fixed, count, name)
        else:
            with after_checks(check_range(fixed.ids, name, self.shape[0], 0)):
                checked = fixed._replace(ids=tf.identity(fixed.ids))
            sums = self._pool_share(checked, count, name)
        shape, stored = self.shape, self._own.dtype

        def slices_of(upstream: Tensor, ids: Tensor, picks: Tensor, *weights: Tensor) -> Any:
            scales = tf.cast(weights[0], stored) if weights else None
            return as_slices(Spread(tf.cast(upstream, stored), picks, scales), ids, shape)

        sums = self._with_gradient(sums, slices_of, *(x for x in fixed if x is not None))
        if entries.weights is not None:
            sums += self._zeros_with_gradient_of_weights(entries, count, name)
        result = tf.reshape(sums, tf.concat([outer, shape[1:]], 0))
        if bags.splits is None:
            result.set_shape(bags.ids.shape[:-1].concatenate(shape[1:]))
        elif length := bags.splits.shape.num_elements():
            result.set_shape([length - 1, *shape[1:]])
        return result

    def compiled(self, preparation: Preparation) -> Store | None:
        if self.workers.are_several or not may_compile(self.parts):
            return None
        return CompiledStore(self._stores(), self.shape, preparation, self, self._with_gradient)

    # Getting rows and sums from the workers and shards that have them.

    def _stores(self) -> list[LocalStore]:
        """Returns the store of each of this worker's shards."""
        return [_store_of(part).as_shard(shard) for shard, part in self]

    def _compiled_share(self) -> CompiledStore | None:
        """Returns a store that reads this worker's share in compiled calls, if there can be one.

        Its ids are numbers of rows within the share. They must be a vector of varying length, since
        its plain store would take them for ids of the whole table.
        """
        if not may_compile(self.parts):
            return None
        shape = (sum(part.shape[0] for part in self.parts), *self.shape[1:])
        return CompiledStore(self._stores(), shape, Preparation(ids_are_valid=True), self, None)

    def _fetch(self, ids: Tensor, name: str) -> Tensor:
        """Returns the rows at a vector of ids. A worker is asked for each distinct id once."""
        if not self.workers.are_several:
            with after_checks(check_range(ids, name, self.shape[0], 0)):
                return self.rows_of_share(tf.identity(ids))
        with tf.device(HOST):
            distinct, places, asked = distinct_by_worker(ids, self.workers.count)
            (wanted,), most = self._ask("rows", name, distinct, [asked], asked.counts)
            own, share = tf.ensure_shape(wanted.values, [None]), self._compiled_share()
            values = self.rows_of_share(own) if share is None else share.read(own, name)
            found = wanted._replace(values=values)
            answer = self.workers.reply(found, asked.counts, most)
            return tf.gather(answer, places)

    def _pool_on_all_workers(self, entries: Entries, count: Tensor, name: str) -> Tensor:
        """Returns the sums of `count` bags. Each worker sends back one sum for each segment."""
        with tf.device(HOST):
            parcels, (bags, expected) = as_segments(entries, self.workers.count)
            received, most = self._ask("sums", name, entries.ids, parcels, expected)
            asked, segments = from_segments(received)
            if (share := self._compiled_share()) is None:
                sums = self._pool_share(asked, tf.reduce_sum(segments), name)
            else:
                sums = share.sums(_as_bags(asked, tf.reduce_sum(segments)), name)
            partial = self.workers.reply(Parcel(sums, segments), expected, most)
            return tf.math.unsorted_segment_sum(partial, bags, count)

    def _ask(
        self, what: str, name: str, ids: Tensor, parcels: Sequence[Parcel], replies: Tensor
    ) -> tuple[list[Parcel], Tensor]:
        """Sends the parcels for these ids. If any worker has a bad id, all workers raise.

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
        """Reads rows by their numbers within this worker's share."""
        if len(self.parts) == 1:
            return _rows_of_shard(self.parts[0], own)
        routes = route(own, len(self.parts))
        found = [_rows_of_shard(p, ids) for p, (_, ids) in zip(self.parts, routes, strict=True)]
        return tf.dynamic_stitch([tf.cast(places, tf.int32) for places, _ in routes], found)

    def _pool_share(self, entries: Entries, count: Tensor, name: str) -> Tensor:
        """Returns the sums of `count` bags. The entries lie in this share, sorted by bag."""
        by_shard = [entries]
        if len(self.parts) > 1:
            by_shard = [entries.at(*each) for each in route(entries.ids, len(self.parts))]
        pairs = zip(self._stores(), by_shard, strict=True)
        return tf.add_n([_pool_shard(store, own, count, name) for store, own in pairs])

    # Gradients.

    def _with_gradient(
        self, values: Tensor, slices_of: Callable[..., tf.IndexedSlices], *inputs: Tensor
    ) -> Tensor:
        """Returns the values, with a gradient for the unsharded variable.

        `slices_of` computes that from the gradient of the values, and from `inputs`. Only a scalar
        ties the values to the variable, because they must not visit the host, where it lies.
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

    def _zeros_with_gradient_of_weights(self, entries: Entries, count: Tensor, name: str) -> Tensor:
        """Returns zeros to add to the sums, which carry the gradient of the ids' weights.

        As an op of its own, it fetches the rows only if someone asks for that gradient.
        """
        store, width = weakref.proxy(self), self.shape[1]  # TensorFlow keeps the function for ever.

        @tf.custom_gradient
        def zeros(ids: Tensor, bags: Tensor, weights: Tensor) -> Any:
            def gradient(upstream: Tensor) -> Any:
                rows = tf.cast(store._fetch(ids, name), weights.dtype)
                return None, None, tf.reduce_sum(rows * tf.gather(upstream, bags), 1)

            return tf.zeros([count, width], weights.dtype), gradient

        return zeros(*entries)

    # The methods of `tf_views.Guard`. All workers are given the same writes, and each keeps the
    # rows that belong to its shards.

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        if tf_private.in_saved_model():
            return stored(ids)
        return self.read(tf.cast(ids, tf.int64), self._name)

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        return stored() if tf_private.in_saved_model() else self._joined()

    def _joined(self) -> Tensor:
        """Returns all rows. An eager call reads chunks, so that no device copies its shard."""
        with tf.device(HOST):
            if not (tf.executing_eagerly() and rows.is_large(self.shape)):
                return self.read(tf.range(self.shape[0], dtype=tf.int64), self._name)
            return tf.concat(
                [self.read(ids, self._name) for _, ids in rows.in_chunks(self.shape)], 0
            )

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        for shard, part in self:
            ((places, own),) = route(ids, shard.of, shard.number)
            rows.write(part, own, tf.gather(values, places))

    def before_write(self) -> None:
        """Puts the whole value into the variable, for `after_write` to spread over the shards."""
        if not tf_private.in_saved_model():
            assign(self._own, self._joined())

    def after_write(self) -> None:
        if not tf_private.in_saved_model():
            with tf.device(HOST):
                value = read(self._own)
                if tf.executing_eagerly() and rows.is_large(value.shape):
                    for guard in filter(None, map(tf_views.guard_of, self.parts)):
                        guard.before_write()
                    for chunk, ids in rows.in_chunks(value.shape):
                        self.write_rows(ids, value[chunk])
                else:
                    for shard, variable in self:
                        variable.assign(value[shard.number :: shard.of])
            self._empty()

    def _empty(self) -> None:
        assign(self._own, tf.zeros([0, *self.shape[1:]], self._own.dtype))


def _entries(bags: Bags) -> Entries:
    """Flattens the bags. Masked ids are left out, since their row would count as touched."""
    ids = tf.reshape(bags.ids, [-1])
    if bags.splits is None:
        shape = tf.shape(bags.ids)
        numbers = tf.range(tf.reduce_prod(shape[:-1]))[:, None]
        of_each = tf.reshape(tf.tile(numbers, [1, shape[-1]]), [-1])
    else:
        of_each = bags.bag_of_each()
    weights = None if bags.weights is None else tf.reshape(bags.weights, [-1])
    entries = Entries(ids, of_each, weights)
    if not bags.mask_zero:
        return entries
    places = tf.reshape(tf.where(tf.not_equal(ids, 0)), [-1])
    return entries.at(places, tf.gather(ids, places))


def _store_of(part: tf.Variable) -> LocalStore:
    guard = tf_views.guard_of(part)
    return guard if isinstance(guard, LocalStore) else LocalStore(part, fused=False)


def _as_bags(entries: Entries, count: Tensor) -> Bags:
    """Returns `count` ragged bags. The entries must be sorted by bag."""
    splits = tf.searchsorted(entries.bags, tf.range(count + 1), out_type=tf.int64)
    return Bags(entries.ids, splits, entries.weights, mask_zero=False, numbers=entries.bags)


def _pool_shard(store: LocalStore, entries: Entries, count: Tensor, name: str) -> Tensor:
    bags = _as_bags(entries, count)
    with on_device_of(store.variable):
        return store.sums(bags, name)


def _rows_of_shard(part: tf.Variable, ids: Tensor) -> Tensor:
    """Reads a shard by its handle, which keeps an export from saving it as a further variable."""
    stored = functools.partial(stored_rows, part)
    with on_device_of(part):
        guard = tf_views.guard_of(part)
        found = stored(ids) if guard is None else guard.rows(stored, ids)
    found.set_shape([None, *part.shape[1:]])
    return found
