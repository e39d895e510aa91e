"""Summing the duplicates of a sparse gradient, in stock ops."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.checks import check_range, in_range
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.slices import Slices, swap_axis
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import variables
from tf_sparse_opt.storage.gradient_shapes import check_shape
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tf_compat import tf_private

#: On a GPU, a sum is first formed in pieces of at most this many entries.
_STRETCH = 256
#: In a compiled call, a pass of a sum adds up this many entries.
_FAN = 8


def needs_static_shapes(parameter: Parameter) -> bool:
    """Whether the shapes of a step must not depend on how many ids are distinct.

    XLA is faster with static shapes, and a GPU would have to report that number to the host.
    """
    return tf_private.in_xla() or variables.is_on_gpu(parameter.variable)


def sum_duplicates(
    slices: Slices, parameter: Parameter, static: bool
) -> tuple[Region, Tensor, list[Any]]:
    """Sums the entries of a sparse gradient that have the same index.

    Returns the touched region, its sums in the compute dtype, and the ops that check the gradient.
    With `static`, the region keeps as many entries as the slices have, and some are spare.
    """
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
        add_up = _sum_compactly if tf_private.in_xla() else _sum_for_each
        add_up = _sum_in_fixed_order if parameter.in_compiled_call else add_up
        ids, counted, sums = add_up(*_sorted(ids, size), values, size)
    else:
        ids, groups = tf.unique(ids) if not static else (ids, ids)
        counted, sums = None, sum_groups(values, groups, tf.size(ids), parameter)
    return Region(axis, ids, counted), swap_axis(sums, axis), checks


def sum_groups(values: Tensor, groups: Tensor, count: Tensor, parameter: Parameter) -> Tensor:
    """`unsorted_segment_sum`, but in a fixed order also on a GPU, so that workers agree."""
    if tf_private.in_xla() or not variables.is_on_gpu(parameter.variable):
        return tf.math.unsorted_segment_sum(values, groups, count)
    groups, order = _sorted(tf.cast(groups, tf.int64), tf.int32.max)
    return _sum_sorted_groups(values, order, groups, count)[:-1]


def _sum_sorted_groups(values: Tensor, order: Tensor, groups: Tensor, count: Tensor) -> Tensor:
    """Sums `values[order]` by the sorted `groups`, in a way that needs no atomics on a GPU.

    The result has `count + 1` rows. The last is zeros, and exists because TensorFlow's GPU kernel
    refuses an empty input. That kernel adds a group's entries one after another, so a long group is
    first summed in pieces.
    """
    zeros = tf.zeros(tf.concat([[1], tf.shape(values)[1:]], 0), values.dtype)
    values = tf.concat([values, zeros], 0)
    order = tf.concat([tf.cast(order, tf.int64), [tf.size(order, tf.int64)]], 0)
    groups = tf.concat([groups, [tf.cast(count, tf.int64)]], 0)
    # A piece is a group's entries within one stretch of `_STRETCH` entries. Its number is that of
    # the group plus that of the stretch.
    pieces = groups + tf.range(tf.size(groups, tf.int64)) // _STRETCH
    firsts = pieces[_STRETCH::_STRETCH]
    total = count + 1 + tf.size(firsts)
    sums = tf.sparse.segment_sum(values, order, pieces, num_segments=total)
    numbers = tf.range(tf.cast(total, tf.int64))
    group_of_piece = numbers - tf.searchsorted(firsts, numbers, side="right", out_type=tf.int64)
    return tf.sparse.segment_sum(sums, numbers, group_of_piece, num_segments=count + 1)


def _sorted(ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns the sorted ids, with `size` for those out of range, and the old position of each."""
    end, narrowest = integer(size), tf.uint32 if size <= tf.uint32.max else tf.int64
    keys = tf.cast(tf.where(in_range(ids, size), end - ids, integer(0)), narrowest)
    keys, order = tf.math.top_k(keys, tf.size(ids))
    return end - tf.cast(keys, tf.int64), order


def _sum_compactly(
    ids: Tensor, order: Tensor, values: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums the duplicates of sorted ids under XLA. Returns ids, a mask of the real ones, and sums.

    The distinct ids come first. The spare entries get the id `size`, and so touch no row.
    """
    count = tf.size(ids)
    previous = tf.concat([ids[:1], ids[:-1]], 0)
    groups = tf.cumsum(tf.cast(tf.not_equal(ids, previous), tf.int32))
    distinct = tf.tensor_scatter_nd_update(tf.fill([count], integer(size)), groups[:, None], ids)
    sums = tf.math.unsorted_segment_sum(tf.gather(values, order), groups, count)
    return distinct, distinct < integer(size), sums


def _sum_in_fixed_order(
    ids: Tensor, order: Tensor, values: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `_sum_compactly`, but without the atomics in which XLA's sum ends on a GPU.

    Each pass multiplies by `_FAN` the number of its id's later entries that an entry includes. So
    the first entry of an id ends up with the whole sum, and all others become spare.
    """
    count = tf.size(ids, tf.int64)
    across = (..., *[None] * (values.shape.rank - 1))

    def widen(stride: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        places = tf.range(count)[:, None] + stride * integer(list(range(_FAN)))
        is_same = (places < count) & tf.equal(tf.gather(ids, places), ids[:, None])
        terms = tf.where(is_same[across], tf.gather(sums, places), tf.zeros([], sums.dtype))
        return stride * _FAN, tf.ensure_shape(tf.reduce_sum(terms, 1), sums.shape)

    start = integer(1), tf.gather(values, order)
    _, sums = tf.while_loop(lambda stride, _: stride < count, widen, start)
    is_first = tf.not_equal(ids, tf.concat([integer([-1]), ids], 0)[:-1]) & (ids < integer(size))
    return tf.where(is_first, ids, integer(size)), is_first, sums


def _sum_for_each(
    ids: Tensor, order: Tensor, values: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums the duplicates of sorted ids on a GPU. Returns ids, a mask of each id's first, and sums.

    Duplicates stay, and each gets the whole sum, so that their writes agree.
    """
    firsts = tf.searchsorted(ids, ids, out_type=tf.int64)
    sums = _sum_sorted_groups(values, order, firsts, tf.size(ids))
    is_first = tf.equal(firsts, tf.range(tf.size(ids, tf.int64)))
    return ids, is_first & (ids < integer(size)), tf.gather(sums, firsts)
