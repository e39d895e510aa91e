"""Reading some rows or columns of a TensorFlow variable without reading the rest."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.checks import (
    MASKED,
    as_indices,
    at_static_length,
    check_range,
    in_range,
    out_of_range,
    without_zeros,
    zeros_or_nan,
)
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.shards import Shard, Shards, shards_of
from tf_sparse_opt.storage.variables import copies
from tf_sparse_opt.tables import bad_ids
from tf_sparse_opt.tables.deferred.pending_steps import TableGuard
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private, tf_views, xla_ops


def lookup(variable: Any, indices: Any, axis: int, name: str) -> Any:
    if isinstance(indices, tf.RaggedTensor):
        if axis != 0:
            raise ValueError(f"Ragged indices need axis=0. Received: axis={axis}")
        return indices.with_flat_values(lookup(variable, indices.flat_values, axis, name))
    if isinstance(indices, tf.SparseTensor):  # As in Keras, an absent id is 0.
        shape, indices = indices.shape, tf.sparse.to_dense(indices, validate_indices=False)
        indices.set_shape(shape)
    rank = variable.shape.rank
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise ValueError(
            f"`axis` must be an axis of variable '{name}' of shape {variable.shape}. "
            f"Received: axis={axis!r}"
        )
    axis %= rank
    indices, size = as_indices(indices, name), variable.shape[axis]
    if axis == 0 and (shards := shards_to_read(variable)) is not None:
        return shards.look_up(indices, name)
    if not tf_private.in_xla():
        if axis == 0 and (rows := _fused_rows(variable, indices, name)) is not None:
            return rows
        with tf.control_dependencies(check_range(indices, name, size, min(axis, 1))):
            indices = tf.identity(indices)
        return _read(variable, indices, axis, name)
    if indices.shape.is_fully_defined() or axis != 0 or not xla_ops.can_pad():
        return _under_xla(variable, indices, axis, name)
    rows = _under_xla(variable, at_static_length(indices, MASKED), axis, name)
    rows = rows[: tf.size(indices, tf.int32)]
    if indices.shape.rank != 1:
        shape = tf.concat([tf.shape(indices, tf.int32), tf.shape(rows, tf.int32)[1:]], 0)
        rows = tf.reshape(rows, shape)
    rows.set_shape(indices.shape.concatenate(variable.shape[1:]))
    return rows


def _under_xla(variable: Any, indices: Tensor, axis: int, name: str) -> Tensor:
    rank, size = variable.shape.rank, variable.shape[axis]
    if rank == 2 and axis == 0:  # Bags of one id need no further pass for pending steps.
        rows = fused_sums(variable, Bags(tf.expand_dims(indices, -1), None, None, False), name)
        if rows is not None:
            return tf.cast(rows, tf_private.local_copy(variable).dtype)
    # XLA cannot raise, and would give the nearest row.
    bad_ids.note_lookup(variable, indices, size, out_of_range(name, size, min(axis, 1)))
    values, across = _read(variable, indices, axis, name), (..., *[None] * (rank - axis - 1))
    return tf.where(
        in_range(indices, size)[across], values, zeros_or_nan(indices, values.dtype)[across]
    )


def shards_to_read(variable: Any) -> Shards | None:
    """The shards of a table that is about to be looked up, if it has any."""
    if (shards := shards_of(variable)) is not None:
        Table.of(variable).note_lookup()
        tf_private.note_access(variable)
    return shards


def fused_sums(variable: Any, bags: Bags, name: str, shard: Shard | None = None) -> Tensor | None:
    """The weighted sum of each bag's rows, if a back end has a kernel for that."""
    if not isinstance(variable, tf.Variable) or not variable.dtype.is_floating:
        return None
    table, local = Table.of(variable), tf_private.local_copy(variable)
    guard = tf_views.guard_of(local)
    if not isinstance(guard, TableGuard | None):
        return None  # Its rows lie elsewhere, as those of a slot do.
    backend = choose(local, name, fused=table.state.fused)
    if not backend.can_pool(local, bags):
        return None
    table.note_lookup()
    if tf_private.in_xla():  # The gradient has the same ids, so XLA searches them only once.
        ids, size = tf.reshape(bags.ids, [-1]), local.shape[0]
        ids = without_zeros(ids) if bags.mask_zero else ids
        bad_ids.note_lookup(variable, ids, size, out_of_range(name, size, 0))
    with table.reading():
        pending = guard.for_reading() if guard else None
        return backend.pool(Parameter(name, local, shard=shard), bags, pending)


def _fused_rows(variable: Any, ids: Tensor, name: str) -> Tensor | None:
    """The rows of a table that may have pending steps, if a back end has a kernel for that."""
    local = tf_private.local_copy(variable) if isinstance(variable, tf.Variable) else None
    if not isinstance(guard := tf_views.guard_of(local), TableGuard):
        return None
    table = Table.of(variable)
    backend = choose(local, name, fused=table.state.fused)
    if not backend.can_gather(local):
        return None
    table.note_lookup()
    with table.reading():
        return backend.gather(Parameter(name, local), ids, guard.for_reading())


def is_traced_otherwise(parameter: Parameter, fused: bool | None) -> bool:
    """Whether the function being traced has looked it up otherwise than `fused` asks."""
    table, variable = Table.of(parameter.variable), parameter.variable
    if not (table.state.by_rows and any(map(tf_private.is_captured, copies(variable)))):
        return False
    before, after = (choose(variable, parameter.name, fused=f) for f in (table.state.fused, fused))
    return before is not after


def _read(variable: Any, indices: Tensor, axis: int, name: str) -> Tensor:
    if isinstance(variable, tf.Tensor):  # What stands in for a variable in a stateless call.
        return tf.gather(variable, indices, axis=axis)
    if tf_private.is_sharded(variable):
        if axis != 0:
            raise ValueError(f"A partitioned variable needs axis=0. Received: axis={axis}")
        for shard in variable.variables:
            Table.of(shard).note_lookup()
        return tf.nn.embedding_lookup(variable, indices)
    Table.of(variable).note_lookup()
    local = tf_private.local_copy(variable)
    with Table.of(local).reading():
        return choose(local, name).lookup(local, indices, axis)
