"""Reading some rows or columns of a TensorFlow variable without reading the rest."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.core import tf_private, tf_views
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.checks import as_indices, check_range, in_range
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tables.table import Table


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
    if not tf_private.in_xla():
        with tf.control_dependencies(check_range(indices, name, size, min(axis, 1))):
            indices = tf.identity(indices)
        return _read(variable, indices, axis, name)
    if rank == 2 and axis == 0:  # Bags of one id need no further pass for pending steps.
        rows = fused_sums(variable, Bags(tf.expand_dims(indices, -1), None, None, False), name)
        if rows is not None:
            return tf.cast(rows, tf_private.local_copy(variable).dtype)
    # XLA cannot raise, and would give the nearest row. Give zeros instead.
    values = _read(variable, indices, axis, name)
    valid = in_range(indices, size)
    return tf.where(valid[(..., *[None] * (rank - axis - 1))], values, tf.zeros([], values.dtype))


def fused_sums(variable: Any, bags: Bags, name: str) -> Tensor | None:
    """The weighted sum of each bag's rows, if a back end has a kernel for that."""
    if not isinstance(variable, tf.Variable) or not variable.dtype.is_floating:
        return None
    table, local = Table.of(variable), tf_private.local_copy(variable)
    if tf_views.guard_of(local) is not None and table.ledger is None:
        return None  # Its rows lie elsewhere, as those of a sharded table or a slot do.
    backend = choose(local, name, fused=table.fused_reads())
    if not backend.can_pool(local, bags):
        return None
    table.note_lookup()
    with table.reading():
        owed = table.ledger.owed_to(local) if table.ledger else None
        return backend.pool(Parameter(name, local), bags, owed)


def missed_kernels(table: Parameter) -> bool:
    """Whether it has been looked up, and only `fused=True` gives its lookups kernels."""
    if not Table.of(table.variable).sparse_access:
        return False
    insisted, default = (choose(table.variable, table.name, fused=f) for f in (True, None))
    return insisted.rank > default.rank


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
