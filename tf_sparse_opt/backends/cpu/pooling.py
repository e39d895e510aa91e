"""A pooled lookup in the C++ ops, and its gradient, with no tensor that has a row for each id."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.cpu import attributes
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.pooled_gradients import as_slices
from tf_sparse_opt.core.bags import Bags, Spread
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.rules.idle import MOVING_ROLES
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import tf_private


def pool(table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
    """Returns the weighted sum of each bag's caught-up rows. See `Backend.pool`."""
    table.note_access()
    sums = kernels.ops().tso_pool(
        attributes.table_handles(table, pending, MOVING_ROLES),
        bags.ids,
        _listed(bags.splits),
        _listed(bags.weights),
        T=table.compute_dtype,
        stored_as=table.dtype,
        mask_zero=bags.mask_zero,
        **attributes.of_one(table),
    )
    if bags.splits is not None:
        count = bags.splits.shape.num_elements()
        sums.set_shape([count and count - 1, table.shape[1]])
    else:
        sums.set_shape(bags.ids.shape[:-1].concatenate(table.shape[1:]))
    return sums


def _listed(tensor: Tensor | None) -> list[Tensor]:
    return [] if tensor is None else [tensor]


@tf.RegisterGradient("TsoPool")
def _gradient(op: tf.Operation, gradient: Tensor) -> list[Any]:
    # A tape would put these ops on its own device, even though the table and the kernels are on the
    # host.
    device = op.outputs[0].device or gradient.device
    with tf.device(HOST if "GPU" in device else device):
        return _input_gradients(op, gradient)


def _input_gradients(op: tf.Operation, gradient: Tensor) -> list[Any]:
    """Returns a gradient for each input of `TsoPool`. Only the table and the weights get one."""
    inputs, lists = iter(op.inputs), ("Tsplits", "Tweights")
    handles, ids = [next(inputs) for _ in range(op.get_attr("N"))], next(inputs)
    splits, weights = ([next(inputs) for _ in op.get_attr(name)] for name in lists)
    gradient, mask_zero = tf.convert_to_tensor(gradient), op.get_attr("mask_zero")
    shape, dtype = op.get_attr("variable_shape"), op.get_attr("stored_as")

    kept, bags, places = _entries(ids, splits, mask_zero, with_places=bool(weights))
    if tf.is_symbolic_tensor(gradient) and gradient.op.type == "Cast":
        # A 16-bit layer's gradient need not be cast to float32 and back.
        narrow = gradient.op.inputs[0]
        gradient = narrow if narrow.dtype == dtype and not weights else gradient
    rows, scales = gradient, None
    if gradient.shape.rank != 2:
        rows = tf.reshape(gradient, [tf.reduce_prod(tf.shape(gradient)[:-1]), shape[1]])
    if weights:
        scales = tf.cast(tf.reshape(weights[0], [-1]), dtype)
        scales = tf.gather(scales, places) if mask_zero else scales

    results: list[Any] = [None] * len(op.inputs)
    results[len(handles) - 1] = as_slices(Spread(tf.cast(rows, dtype), bags, scales), kept, shape)
    place = len(handles) + 1 + len(splits)
    if weights and tf_private.is_gradient_wanted(op, place):
        names = ("stored_as", "mask_zero", "variable_name", "variable_shape", "threads")
        about = {name: op.get_attr(name) for name in names}
        results[place] = kernels.ops().tso_pool_dots(
            handles, ids, splits, weights, op.outputs[0], gradient, **about
        )
        results[place].set_shape(weights[0].shape)
    return results


def _entries(
    ids: Tensor, splits: list[Tensor], mask_zero: bool, with_places: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the ids that are not masked, the bag of each, and their positions among all ids.

    The positions are meaningful only with both `mask_zero` and `with_places`.
    """
    count = ids.shape.num_elements()
    if count and not (mask_zero or splits or tf.executing_eagerly()):  # The bags are a constant.
        key = __name__, count, ids.shape[-1]
        bags = tf_private.once_per_graph(key, lambda: tf.range(count) // ids.shape[-1])
        return tf.reshape(ids, [-1]), bags, None
    entries = kernels.ops().tso_entries(ids, splits, mask_zero=mask_zero, with_places=with_places)
    for vector in entries:
        vector.set_shape([None])
    return entries.kept if mask_zero else tf.reshape(ids, [-1]), entries.bags, entries.places
