"""A lookup of rows in one C++ op, and its gradient."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.cpu import attributes
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.pooled_gradients import dense_shape
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.idle import MOVING_ROLES
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import tf_private


def gather(table: Parameter, ids: Tensor, pending: Pending | None) -> Tensor:
    tf_private.note_access(table.variable)
    handles = attributes.table_handles(table, pending, MOVING_ROLES)
    rows = kernels.ops().tso_gather(handles, ids, T=table.dtype, **attributes.of_one(table))
    rows.set_shape(ids.shape.concatenate(table.shape[1:]))
    return rows


@tf.RegisterGradient("TsoGather")
def _gradient(op: Any, gradient: Tensor) -> list[Any]:
    shape, ids = op.get_attr("variable_shape"), op.inputs[-1]
    values = tf.reshape(gradient, [-1, *shape[1:]])
    slices = tf.IndexedSlices(values, tf.reshape(ids, [-1]), dense_shape(shape))
    return [*[None] * (len(op.inputs) - 2), slices, None]
