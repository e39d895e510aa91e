"""A pooled lookup in stock ops: it reads a row for each id, and then adds up those of each bag."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_sparse_opt.checks import without_zeros
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import compute_dtype_of
from tf_sparse_opt.tf_compat import converters, tf_private


def pool(bags: Bags, rows_at: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns the weighted sum of each bag's rows. `rows_at` checks ids and returns their rows."""
    if bags.mask_zero and not tf_private.in_xla():
        return _pool_unmasked(bags, rows_at)
    ids = without_zeros(bags.ids) if bags.mask_zero else bags.ids
    rows = _weighted(rows_at(ids), bags.weights)
    if bags.splits is None:
        return tf.reduce_sum(rows, -2)
    return tf.math.unsorted_segment_sum(rows, bags.bag_of_each(), tf.size(bags.splits) - 1)


def _pool_unmasked(bags: Bags, rows_at: Callable[[Tensor], Tensor]) -> Tensor:
    """Leaves the masked ids out of the lookup, since their row would count as touched."""
    ids, shape = tf.reshape(bags.ids, [-1]), tf.shape(bags.ids, tf.int64)
    count = tf.reduce_prod(shape[:-1])
    # A matrix gives each id's bag without a division of int64, which TFLite lacks.
    kept = tf.where(tf.not_equal(tf.reshape(ids, [count, shape[-1]]), 0))
    places = kept[:, 0] * shape[-1] + kept[:, 1]
    weights = None if bags.weights is None else tf.gather(tf.reshape(bags.weights, [-1]), places)
    rows = _weighted(rows_at(tf.gather(ids, places)), weights)
    if bags.splits is not None:
        return tf.math.unsorted_segment_sum(rows, bags.bag_of(places), tf.size(bags.splits) - 1)
    sums = _sums_by_bag(rows, kept[:, 0], count)
    result = tf.reshape(sums, tf.concat([shape[:-1], tf.shape(rows, tf.int64)[1:]], 0))
    result.set_shape(bags.ids.shape[:-1].concatenate(rows.shape[1:]))
    return result


def _weighted(rows: Tensor, weights: Tensor | None) -> Tensor:
    rows = tf.cast(rows, compute_dtype_of(rows.dtype) if weights is None else weights.dtype)
    return rows if weights is None else rows * tf.expand_dims(weights, -1)


def _sums_by_bag(rows: Tensor, bag_of: Tensor, count: Tensor) -> Tensor:
    # In ONNX this sum fails if there are no rows, so then the first bag gets one row of zeros.
    if converters.may_be_converted():
        extra = [0, tf.cast(tf.equal(tf.size(bag_of), 0) & (count > 0), tf.int32)]
        shape = None, rows.shape[1]
        # Padding by nothing makes no copy.
        rows, bag_of = tf.pad(rows, [extra, [0, 0]]), tf.pad(bag_of, [extra])
        rows.set_shape(shape)
    return tf.math.unsorted_segment_sum(rows, bag_of, count)
