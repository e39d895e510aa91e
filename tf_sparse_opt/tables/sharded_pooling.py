"""Pooling the bags of a sharded table where their rows lie, so that only partial sums travel."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.pooled_gradients import as_slices
from tf_sparse_opt.checks import after_checks, check_range
from tf_sparse_opt.cluster.routing import Entries, as_segments, from_segments
from tf_sparse_opt.cluster.workers import Parcel
from tf_sparse_opt.core.bags import Bags, Spread
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage.shards import Shard, Shards, route, rows_of_part
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tables.lookup import fused_sums


def sharded_sums(shards: Shards, bags: Bags, name: str, dtype: tf.DType) -> Tensor:
    """The weighted sum of each bag's rows. Its gradients are those of an unsharded table."""
    outer = tf.shape(bags.ids)[:-1] if bags.splits is None else tf.shape(bags.splits) - 1
    entries, count = _entries(bags), tf.reduce_prod(outer)
    fixed = entries._replace(
        weights=None if bags.weights is None else tf.stop_gradient(entries.weights)
    )
    if shards.workers.are_several:
        sums = _of_all_workers(shards, fixed, count, name, dtype)
    else:
        with after_checks(check_range(fixed.ids, name, shards.shape[0], 0)):
            checked = fixed._replace(ids=tf.identity(fixed.ids))
        sums = _of_share(shards, checked, count, name, dtype)
    shape, stored = shards.shape, shards.parts[0].dtype

    def slices_of(upstream: Tensor, ids: Tensor, picks: Tensor, *weights: Tensor) -> Any:
        scales = tf.cast(weights[0], stored) if weights else None
        return as_slices(Spread(tf.cast(upstream, stored), picks, scales), ids, shape)

    sums = shards.with_gradient(sums, slices_of, *(x for x in fixed if x is not None))
    if entries.weights is not None:
        sums += _zeros_with_gradient_of_weights(shards, entries, count, name)
    result = tf.reshape(sums, tf.concat([outer, shape[1:]], 0))
    if bags.splits is None:
        result.set_shape(bags.ids.shape[:-1].concatenate(shape[1:]))
    elif length := bags.splits.shape.num_elements():
        result.set_shape([length - 1, *shape[1:]])
    return result


def _entries(bags: Bags) -> Entries:
    """Without the masked ids, or their row would count as touched."""
    ids = tf.reshape(bags.ids, [-1])
    if bags.splits is None:
        shape = tf.shape(bags.ids)
        numbers = tf.range(tf.reduce_prod(shape[:-1]))[:, None]
        of_each = tf.reshape(tf.tile(numbers, [1, shape[-1]]), [-1])
    else:
        of_each = bags.bag_of(tf.range(tf.size(ids, tf.int64)))
    weights = None if bags.weights is None else tf.reshape(bags.weights, [-1])
    entries = Entries(ids, of_each, weights)
    if not bags.mask_zero:
        return entries
    places = tf.reshape(tf.where(tf.not_equal(ids, 0)), [-1])
    return entries.at(places, tf.gather(ids, places))


def _of_all_workers(
    shards: Shards, entries: Entries, count: Tensor, name: str, dtype: tf.DType
) -> Tensor:
    """A worker sends back a sum only for the bags of which it has a row."""
    with tf.device(HOST):
        parcels, (bags, expected) = as_segments(entries, shards.workers.count)
        received, most = shards.ask("sums", name, entries.ids, parcels, expected)
        asked, runs = from_segments(received)
        sums = _of_share(shards, asked, tf.reduce_sum(runs), name, dtype)
        partial = shards.workers.reply(Parcel(sums, runs), expected, most)
        return tf.math.unsorted_segment_sum(partial, bags, count)


def _of_share(
    shards: Shards, entries: Entries, count: Tensor, name: str, dtype: tf.DType
) -> Tensor:
    """The sums of `count` bags, which are in order, of rows of this worker's share."""
    own = [entries]
    if len(shards.parts) > 1:
        own = [entries.at(*each) for each in route(entries.ids, len(shards.parts))]
    pairs = zip(shards, own, strict=True)
    return tf.add_n([_of_part(*shard, each, count, name, dtype) for shard, each in pairs])


def _of_part(
    shard: Shard, part: tf.Variable, entries: Entries, count: Tensor, name: str, dtype: tf.DType
) -> Tensor:
    splits = tf.searchsorted(entries.bags, tf.range(count + 1), out_type=tf.int64)
    with on_device_of(part):
        bags = Bags(entries.ids, splits, entries.weights, mask_zero=False)
        if (sums := fused_sums(part, bags, name, shard)) is not None:
            return sums
        rows = tf.cast(rows_of_part(part, entries.ids), dtype)
        rows = rows if entries.weights is None else rows * entries.weights[:, None]
        return tf.math.unsorted_segment_sum(rows, entries.bags, count)


def _zeros_with_gradient_of_weights(
    shards: Shards, entries: Entries, count: Tensor, name: str
) -> Tensor:
    """An op of its own, so that the rows are fetched only if someone asks for that gradient."""
    table, width = weakref.proxy(shards), shards.shape[1]  # TensorFlow keeps the function for ever.

    @tf.custom_gradient
    def zeros(ids: Tensor, bags: Tensor, weights: Tensor) -> Any:
        def gradient(upstream: Tensor) -> Any:
            rows = tf.cast(table.fetch(ids, name), weights.dtype)
            return None, None, tf.reduce_sum(rows * tf.gather(upstream, bags), 1)

        return tf.zeros([count, width], weights.dtype), gradient

    return zeros(*entries)
