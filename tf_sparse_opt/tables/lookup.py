"""Lookups of rows or columns, for ids of any form and for anything that may stand for a table."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.portable.rows import checked
from tf_sparse_opt.checks import as_indices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tables.stores.computed import ComputedStore
from tf_sparse_opt.tables.stores.protocol import UNPREPARED, Preparation
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private


def source_of(variable: Any) -> Table | ComputedStore:
    """Returns what reads the rows of a variable, of a partitioned variable or of a tensor.

    A tensor stands in for a variable in a stateless call of Keras.
    """
    if isinstance(variable, tf.Tensor):
        return ComputedStore(functools.partial(tf.gather, variable), variable.shape)
    if not tf_private.is_sharded(variable):
        return Table.of(variable)
    for shard in variable.variables:
        Table.of(shard).note_lookup()
    return ComputedStore(functools.partial(tf.nn.embedding_lookup, variable), variable.shape)


def to_dense(sparse: tf.SparseTensor) -> Tensor:
    """Returns sparse ids as a dense tensor of the same static shape. As in Keras, a gap is 0."""
    dense = tf.sparse.to_dense(sparse, validate_indices=False)
    dense.set_shape(sparse.shape)
    return dense


def lookup(
    variable: Any, indices: Any, axis: int, name: str, preparation: Preparation = UNPREPARED
) -> Any:
    """Carries out `tso.gather` on anything that `source_of` takes. Errors call that `name`.

    The preparation counts only for the rows of one variable.
    """
    if isinstance(indices, tf.RaggedTensor):
        if axis != 0:
            raise ValueError(f"Ragged indices need axis=0. Received: axis={axis}")
        rows = lookup(variable, indices.flat_values, axis, name, preparation)
        return indices.with_flat_values(rows)
    if isinstance(indices, tf.SparseTensor):
        indices = to_dense(indices)
    rank = variable.shape.rank
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise ValueError(
            f"`axis` must be an axis of variable '{name}' of shape {variable.shape}. "
            f"Received: axis={axis!r}"
        )
    axis %= rank
    indices = as_indices(indices, name)
    if isinstance(variable, tf.Variable):
        table = Table.of(variable)
        if axis == 0:
            return table.read(indices, name, preparation, variable)
        return table.read_columns(indices, name, axis, variable)
    if axis == 0:
        return source_of(variable).read(indices, name)
    if tf_private.is_sharded(variable):
        raise ValueError(f"A partitioned variable needs axis=0. Received: axis={axis}")
    columns_at = functools.partial(tf.gather, variable, axis=axis)
    return checked(columns_at, indices, name, variable.shape, axis)
