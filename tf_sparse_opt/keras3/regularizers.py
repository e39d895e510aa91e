"""Tests of a table's regularizer, and a wrapper that confines one to the rows of a batch."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras.regularizers import L1, L1L2, L2

from tf_sparse_opt.checks import MASKED, in_range
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables.lookup import lookup
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.replicas import ReplicaList


def acts_on_rows(regularizer: keras.Regularizer | None) -> bool:
    """Whether a regularizer is known to give a table the sum of the penalties of its rows."""
    return type(regularizer) in (L1, L2, L1L2)


def is_zero(regularizer: keras.Regularizer | None) -> bool:
    """Whether there is no regularizer, or a stock L1 or L2 one whose factors are zero."""
    if not acts_on_rows(regularizer):
        return regularizer is None
    return not (vars(regularizer).get("l1") or vars(regularizer).get("l2"))


def reads_whole_table(regularizer: keras.Regularizer | None) -> bool:
    """Whether a regularizer makes each step read every row of its table."""
    return not (is_zero(regularizer) or isinstance(regularizer, RowPenalty))


class RowPenalty(keras.regularizers.Regularizer):
    """A regularizer for just the rows that were looked up since the model was last called.

    Each row counts once, however often and on however many replicas it was looked up. The ids of a
    lookup within a branch, a loop or an inner function cannot be reached. After such a lookup, or
    none at all, every row of the table counts.
    """

    def __init__(self, regularizer: keras.Regularizer) -> None:
        self.regularizer = regularizer
        #: An int64 vector for each lookup since the model was last called.
        self.ids = ReplicaList()

    def __call__(self, table: Any) -> Tensor:
        inner = keras_private.tf_variable(table)  # In a stateless call, it is a tensor.
        graphs = list(tf_private.traced_graphs())
        if not self.ids or any(
            tf.is_symbolic_tensor(x) and x.graph not in graphs for x in self.ids
        ):
            return self.regularizer(table)
        ids = tf.concat([integer([MASKED]), *self.ids], 0)
        context = tf.distribute.get_replica_context()
        if context is not None and context.num_replicas_in_sync > 1:
            # Keras takes the mean of the replicas' losses, so each needs all ids. They travel as
            # floats, because the gather pads them, which a GPU cannot do with int64.
            ids = tf.cast(context.all_gather(tf.cast(ids, tf.float64), axis=0), tf.int64)
        size = inner.shape[0]
        ids = rows.distinct(ids, size)
        kept = in_range(ids, size)
        ids = tf.where(kept, ids, integer(MASKED)) if tf_private.in_xla() else ids[kept]
        return self.regularizer(lookup(inner, ids, 0, getattr(table, "path", "table")))

    def __reduce__(self) -> tuple[type, tuple[keras.Regularizer]]:
        return RowPenalty, (self.regularizer,)


def note_rows(table: keras.Variable, ids: Any, mask_zero: bool = False) -> None:
    """Tells the table's `RowPenalty`, if it has one, that a layer is looking up these ids.

    With `mask_zero`, id 0 does not count as looked up.
    """
    if isinstance(penalty := getattr(table, "regularizer", None), RowPenalty):
        while isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            ids = ids.values
        ids = tf.reshape(tf.cast(ids, tf.int64), [-1])
        penalty.ids.append(tf.where(ids > 0, ids, integer(MASKED)) if mask_zero else ids)


def penalize_rows(table: keras.Variable, confined: bool) -> None:
    """Makes a table's regularizer cover the rows of the batch if `confined`, and else all rows."""
    regularizer = getattr(table.regularizer, "regularizer", table.regularizer)
    table.regularizer = RowPenalty(regularizer) if confined else regularizer
