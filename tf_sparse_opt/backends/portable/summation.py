"""Summing the duplicates of a sparse gradient, in stock ops."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.checks import check_range, check_shape, in_range
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.regions import Region
from tf_sparse_opt.core.slices import Slices, swap_axis
from tf_sparse_opt.core.types import Tensor


def needs_static_shapes(parameter: Parameter) -> bool:
    """XLA is faster with them, and a GPU would have to tell the host how many ids are distinct."""
    return tf_private.in_xla() or "GPU" in parameter.variable.device


def sum_duplicates(
    slices: Slices, parameter: Parameter, static: bool
) -> tuple[Region, Tensor, list[Any]]:
    """The region, its summed values in the dtype of the arithmetic, and the checks."""
    axis, size = slices.axis, parameter.shape[slices.axis]
    checks = check_shape(slices.values, parameter, slices)
    with tf.control_dependencies(checks):
        ids = tf.reshape(tf.cast(slices.indices, tf.int64), [-1])
        values = tf.identity(slices.values) if checks else slices.values
    checks = checks + check_range(ids, parameter.name, size, axis)
    values = tf.cast(values, parameter.compute_dtype)
    values.set_shape([None if i == axis else n for i, n in enumerate(parameter.shape)])
    values = swap_axis(values, axis)

    if static and slices.indices.shape.num_elements() != 0:
        ids, counted, sums = _sum_by_sorting(ids, values, size)
    else:
        ids, group = tf.unique(ids) if not static else (ids, ids)
        counted, sums = None, tf.math.unsorted_segment_sum(values, group, tf.size(ids))
    return Region(axis, ids, counted), swap_axis(sums, axis), checks


def _sum_by_sorting(ids: Tensor, values: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Keeps one entry for each index, and gives every duplicate the sum."""
    count = tf.size(ids)
    ids, order = tf.math.top_k(tf.where(in_range(ids, size), ids, size), count)
    previous = tf.concat([tf.constant([-1], tf.int64), ids], 0)[:-1]
    first = tf.not_equal(ids, previous)
    group = tf.cumsum(tf.cast(first, tf.int64)) - 1
    sums = tf.math.unsorted_segment_sum(tf.gather(values, order), group, count)
    return ids, tf.logical_and(first, ids < size), tf.gather(sums, group)
