"""The combiners: what the weighted sum of each bag's rows is divided by."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import xla_ops


def combined(sums_of: Callable[[Bags], Tensor], bags: Bags) -> Tensor:
    """Returns a row for each bag. `sums_of` gives the weighted sums, as `Backend.pool` does."""
    bags = without_masked_weights(bags)
    sums = sums_of(bags)
    return sums if bags.combiner == "sum" else _divide_no_nan(sums, divisors(bags, sums.dtype))


def without_masked_weights(bags: Bags) -> Bags:
    """Returns the bags with a weight of zero for each masked id, whatever it was given."""
    if bags.weights is None or not bags.mask_zero:
        return bags
    zero = tf.zeros([], bags.weights.dtype)
    return replace(bags, weights=tf.where(tf.not_equal(bags.ids, 0), bags.weights, zero))


def divisors(bags: Bags, dtype: tf.DType) -> Tensor:
    """Returns the divisor of each bag, or one scalar for all. The combiner must not be "sum"."""
    total = _total_weight(bags, dtype)
    if bags.combiner != "sqrtn":
        return total
    is_zero = tf.cast(tf.equal(total, 0), dtype)  # The root has no derivative at zero.
    return tf.sqrt(total + is_zero) - is_zero


def _total_weight(bags: Bags, dtype: tf.DType) -> Tensor:
    """For each bag, the sum of its weights. For `"sqrtn"`, the sum of their squares."""
    if bags.weights is not None:
        each = tf.square(bags.weights) if bags.combiner == "sqrtn" else bags.weights
    elif bags.mask_zero:
        each = tf.cast(tf.not_equal(bags.ids, 0), dtype)
    elif bags.splits is not None:
        return tf.cast(bags.splits[1:] - bags.splits[:-1], dtype)
    else:
        return tf.cast(bags.ids.shape[-1] or tf.shape(bags.ids)[-1], dtype)
    if bags.splits is None:
        return tf.reduce_sum(each, -1)
    return tf.math.unsorted_segment_sum(each, bags.bag_of_each(), tf.size(bags.splits) - 1)


def _divide_no_nan(sums: Tensor, total: Tensor) -> Tensor:
    """Divides each bag's sum by its total, and gives zeros where that is 0.

    XLA cannot compile the division for a GPU if the number of bags depends on values, so it is
    padded.
    """
    sizes = total.shape if total.shape.rank and xla_ops.can_pad() else ()
    axes = [axis for axis, size in enumerate(sizes) if size is None]
    full_sums, full_total = (
        functools.reduce(xla_ops.at_full_length, axes, x) for x in (sums, total)
    )
    quotient = tf.math.divide_no_nan(full_sums, tf.expand_dims(full_total, -1))
    return functools.reduce(lambda x, axis: xla_ops.at_length_of(sums, x, axis), axes, quotient)
