"""The gradient of a pooled lookup's table, with no tensor that has a row for each id.

The gradient is an ordinary `tf.IndexedSlices`, whose values are gathered from the gradient of the
bags. `spread_of` finds the inputs of that gather, so that a back end can use them directly.
TensorFlow then prunes the gather.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_opt.core.bags import PICKED, SCALED, Spread, SpreadSlices
from tf_sparse_opt.core.slices import PooledSlices, RawGradient, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private


def dense_shape(shape: Sequence[int]) -> Tensor:
    """Returns the `dense_shape` of a table's `tf.IndexedSlices`, in the dtype that TensorFlow uses.

    With another dtype, the gradient of a `tf.cond` would find that its branches differ.
    """
    return tf.constant(shape, tf.int32 if shape[0] <= tf.int32.max else tf.int64)


def as_slices(spread: Spread, ids: Tensor, shape: Sequence[int]) -> tf.IndexedSlices:
    """Returns the gradient that has the rows of `spread` at `ids`, for a table of this shape."""
    if tf.executing_eagerly() and not tf_private.under_tape():
        return SpreadSlices(spread, ids, dense_shape(shape))
    return slices_at(spread.values, ids, shape)


def slices_at(values: Tensor, ids: Tensor, shape: Sequence[int]) -> tf.IndexedSlices:
    """Returns the gradient that has these values at `ids`, which may be of the forward pass."""
    # The backward pass may be a function of its own, which cannot return another graph's tensor.
    return tf.IndexedSlices(values, tf.identity(ids), dense_shape(shape))


def stored_values(gradient: RawGradient) -> Tensor:
    """Returns the tensor that holds a gradient's numbers. For a pooled one it has a row per bag."""
    if not isinstance(gradient, Slices):
        return gradient
    spread = spread_of(gradient)
    return gradient.values if spread is None else spread.rows


def spread_of(slices: Slices) -> Spread | None:
    """Returns the slices' values as a `Spread`; None unless some come straight from pooling."""
    if isinstance(slices, PooledSlices):
        return slices.spread
    return _recognised(slices.values) if slices.axis == 0 else None


def _recognised(values: Tensor) -> Spread | None:
    """Recovers a `Spread` from the ops that made `values`; None if pooling did not make them."""
    if not tf.is_symbolic_tensor(values):
        return None
    kind, inputs = values.op.type, values.op.inputs
    name = values.op.name.rpartition("/")[2]
    if kind == "GatherV2" and name.startswith(PICKED) and inputs[0].shape.rank == 2:
        return Spread(inputs[0], inputs[1], None)
    if kind == "Mul" and name.startswith(SCALED) and (picked := _recognised(inputs[0])):
        return Spread(picked.rows, picked.picks, inputs[1].op.inputs[0])
    if kind == "ConcatV2" and tf.get_static_value(inputs[-1]) == 0:
        # Several lookups of one table, or those of several replicas.
        parts = [_recognised(part) for part in inputs[:-1]]
        if any(parts):
            return joined(
                [p or _picking_each_row(x) for p, x in zip(parts, inputs[:-1], strict=True)]
            )
    return None


def _picking_each_row(values: Tensor) -> Spread:
    return Spread(values, tf.range(tf.shape(values)[0]), None)


def joined(parts: list[Spread]) -> Spread:
    """Returns one `Spread` whose values are those of the parts, end to end."""
    picks, offset = [], tf.zeros([], tf.int32)
    for part in parts:
        picks.append(part.picks + offset)
        offset += tf.shape(part.rows)[0]
    scales = None
    if any(part.scales is not None for part in parts):
        ones = (tf.ones_like(part.picks, part.rows.dtype) for part in parts)
        pairs = zip(parts, ones, strict=True)
        scales = tf.concat([one if p.scales is None else p.scales for p, one in pairs], 0)
    return Spread(tf.concat([part.rows for part in parts], 0), tf.concat(picks, 0), scales)
