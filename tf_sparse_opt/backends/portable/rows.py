"""A lookup of rows in stock ops: the check of the ids, the read, and the pending steps."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.portable.idle import caught_up
from tf_sparse_opt.checks import MASKED, at_static_length, check_range, in_range, zeros_or_nan
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import stored_rows
from tf_sparse_opt.tf_compat import ordering, tf_private, tf_views, xla_ops

#: The name scope of the ops that apply pending steps to a read. `audit` looks for it.
CORRECTION = "tso_correction"


def lookup(table: Parameter, ids: Tensor, pending: Pending | None) -> Tensor:
    """Carries out `Backend.lookup`."""

    def of_shard(ids: Tensor) -> Tensor:
        return with_pending_steps(pending, ids, stored_rows(table.variable, ids))

    def current(ids: Tensor) -> Tensor:
        return with_pending_steps(pending, ids, tf_views.unguarded_sparse_read(table.variable, ids))

    shape = table.variable.shape
    # The sharded store checks the ids, and supplies the gradient. Under XLA, it masks some ids.
    if table.shard:
        return checked(of_shard, ids, table.name, shape) if tf_private.in_xla() else of_shard(ids)
    return checked(lambda ids: read_rows(table.variable, ids, current), ids, table.name, shape)


def read_rows(
    variable: tf.Variable, ids: Tensor, sparse_read: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Reads rows with `sparse_read`, by default the variable's own, if TensorFlow allows that."""
    # A sparse read has no forward-mode derivative; a tangent has the size of the table anyway.
    # And an older `tf.vectorized_map` would make it a loop, whose gradient is dense.
    becomes_loop = not tf_private.vectorizes_sparse_reads() and tf_private.in_vectorized_map()
    if tf_private.has_tangent(variable) or becomes_loop:
        return tf.gather(variable.read_value(), ids)
    rows = (sparse_read or variable.sparse_read)(ids)
    is_served = tf_private.in_saved_model() and not tf_private.under_tape()
    return rows if is_served else ordering.finish_read(variable, rows)


def with_pending_steps(pending: Pending | None, ids: Tensor | None, stored: Tensor) -> Tensor:
    """Applies the pending steps to the `stored` rows at `ids`. None stands for all ids."""
    if pending is None:
        return stored
    with tf.name_scope(CORRECTION):
        ids = tf.range(stored.shape[0], dtype=tf.int64) if ids is None else ids
        return caught_up(pending.snapshot(), ids, stored)


def checked(
    values_at: Callable[[Tensor], Tensor],
    ids: Tensor,
    name: str,
    shape: tf.TensorShape,
    axis: int = 0,
) -> Tensor:
    """Calls `values_at` with indices into that axis, and raises first if one is out of range.

    XLA cannot raise, and would give the nearest row. There such an index gives NaN.
    """
    if not tf_private.in_xla():
        with tf.control_dependencies(check_range(ids, name, shape[axis], min(axis, 1))):
            ids = tf.identity(ids)
        return values_at(ids)

    def values_or_nan(ids: Tensor) -> Tensor:
        values, across = values_at(ids), (..., *[None] * (shape.rank - axis - 1))
        others = zeros_or_nan(ids, values.dtype)
        return tf.where(in_range(ids, shape[axis])[across], values, others[across])

    return values_or_nan(ids) if axis else with_padded_ids(values_or_nan, ids, shape)


def with_padded_ids(
    rows_at: Callable[[Tensor], Tensor], ids: Tensor, shape: tf.TensorShape
) -> Tensor:
    """Calls `rows_at` under XLA, with ids that are padded if their number depends on values."""
    if ids.shape.is_fully_defined() or not xla_ops.can_pad():
        return rows_at(ids)
    rows = rows_at(at_static_length(ids, MASKED))[: tf.size(ids, tf.int32)]
    if ids.shape.rank != 1:
        sizes = tf.concat([tf.shape(ids, tf.int32), tf.shape(rows, tf.int32)[1:]], 0)
        rows = tf.reshape(rows, sizes)
    rows.set_shape(ids.shape.concatenate(shape[1:]))
    return rows
