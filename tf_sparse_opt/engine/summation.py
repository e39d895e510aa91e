"""Checking a sparse gradient and summing its duplicates, in stock ops."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.engine import tf_private
from tf_sparse_opt.engine.parameter import Parameter
from tf_sparse_opt.engine.regions import Region
from tf_sparse_opt.engine.slices import Slices, swap_axis
from tf_sparse_opt.rules.base import Tensor


def in_range(ids: Tensor, size: int) -> Tensor:
    return tf.logical_and(ids >= 0, ids < size)


def check_all(valid: Tensor, ids: Tensor, subject: str, complaint: str) -> list[Any]:
    """The op that raises, naming an int64 id that is not valid. XLA cannot, and gets none."""
    if tf_private.in_xla():
        return []
    culprit = tf.reduce_max(tf.where(valid, tf.constant(tf.int64.min, tf.int64), ids))
    return _require(tf.reduce_all(valid), [subject, culprit, complaint])


def _require(condition: Tensor, message: list[Any]) -> list[Any]:
    with tf.device("CPU:0"):  # A GPU cannot hold the strings.
        return [tf.raw_ops.Assert(condition=condition, data=message, summarize=32)]


def check_range(ids: Tensor, name: str, size: int, axis: int) -> list[Any]:
    limit = f"is out of range for variable `{name}`, which has {size} {('rows', 'columns')[axis]}."
    return check_all(in_range(ids, size), ids, "Index", limit)


def check_shape(values: Tensor, parameter: Parameter, slices: Slices | None = None) -> list[Any]:
    """The op that raises on values of the wrong shape, if that was not known at trace time."""
    known = values.shape.is_fully_defined() and (
        slices is None or slices.indices.shape.is_fully_defined()
    )
    if known or tf_private.in_xla():
        return []
    sizes: list[Any] = list(parameter.shape)
    if slices is not None:
        sizes[slices.axis] = tf.size(slices.indices)
    expected, received = tf.stack(sizes) if sizes else tf.zeros([0], tf.int32), tf.shape(values)
    # Padded with -1, so that shapes of different ranks compare as unequal.
    padded = tf.concat([received, [-1] * (len(sizes) + 1)], 0)[: len(sizes) + 1]
    fits = tf.reduce_all(tf.equal(padded, tf.concat([expected, [-1]], 0)))
    subject = f"The gradient of variable `{parameter.name}` must have values of shape"
    return _require(fits, [subject, expected, "Received:", received])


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
