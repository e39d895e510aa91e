"""Removing from a gradient the rows of zeros that control flow has added, so that they stay idle.

When a table is looked up inside a `tf.cond` or a loop, TensorFlow pads the gradient with zeros for
every row of the table. Left in, that padding would make every row count as touched.
"""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.checks import MASKED
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.engine import idle_rows
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import origin, tf_private
from tf_sparse_opt.tf_compat.origin import Origin

_REMEDY = "Fix: look the rows up before the `tf.cond` or the loop, and use them inside it."
_COST_WARNING = (
    "is looked up in a branch or a loop, for which TensorFlow makes a gradient of the whole "
    f"table. So the cost of a step follows the size of the table. {_REMEDY}"
)
_DENSE_WARNING = (
    "is looked up in a branch or a loop, and has a dense gradient that was computed outside the "
    f"optimizer's `tf.function`. So every row is updated, seen or not. {_REMEDY} Or take the "
    "gradient and apply it in one `tf.function`, which keeps unseen rows idle."
)


def remove(
    parameter: Parameter, gradient: RawGradient | None, context: Context | None = None
) -> RawGradient | None:
    """Returns the gradient without the rows of zeros that a branch or a loop has padded it with.

    The gradient is returned unchanged if the step would visit every row anyway. Padding costs as
    much as the whole table, so this warns of it, once for each table. `context` is None when an
    external optimizer, such as a stock one, will apply the gradient.
    """
    if gradient is None or parameter.overwrite or not all(parameter.shape or [0]):
        return gradient
    is_lazy = context is None or context.options.idle_rows == "skip"
    if context and not is_lazy and not _would_be_flat(parameter, context):
        return gradient
    table = Table.of(parameter.variable)
    table.note_enclosing_step()
    if tf.executing_eagerly() and not table.state.control_flow:
        return gradient
    may_be_padded = bool(table.state.control_flow)
    if not isinstance(gradient, Slices):
        return _from_dense(parameter, gradient, is_lazy and may_be_padded)
    return _from_slices(parameter, gradient, may_be_padded) if gradient.axis == 0 else gradient


def _would_be_flat(parameter: Parameter, context: Context) -> bool:
    """Whether the step of a large table would be flat if its gradient had no padding.

    For an optimizer that does not skip idle rows, removing the padding changes only the cost.
    """
    if idle_rows.is_small(parameter.shape):
        return False
    mode = idle_rows.choose(parameter.shards()[0], context.rule, context.options, 0).mode
    return mode not in ("update", "fade")


def _from_dense(parameter: Parameter, gradient: Tensor, may_be_padded: bool) -> RawGradient:
    """Returns a dense gradient as slices of its non-zero rows, if the graph shows it is padded.

    With `may_be_padded`, a gradient that the graph does not explain brings a warning.
    """
    found = origin.of_dense(gradient, parameter.shape)
    if found is Origin.PADDED:
        _warn(parameter, _COST_WARNING)
        values = tf.ensure_shape(gradient, parameter.shape)
        everything = Slices(values, tf.range(parameter.rows, dtype=tf.int64), 0)
        return _drop_padding(everything, _is_zero(values, parameter))
    # A gradient from outside the graph may be truly dense, as with tied weights, so it is kept.
    if found is Origin.HIDDEN and may_be_padded and _needs_warning(gradient, parameter):
        _warn(parameter, _DENSE_WARNING)
    return gradient


def _needs_warning(gradient: Tensor, parameter: Parameter) -> bool:
    """Whether the gradient may have a row of zeros, and the user has not been warned yet."""
    if Table.of(parameter.variable).has_warned(__name__):
        return False
    return not tf.executing_eagerly() or bool(tf.reduce_any(_is_zero(gradient, parameter)))


def _from_slices(parameter: Parameter, slices: Slices, may_be_padded: bool) -> Slices:
    """Returns slices of rows without their padding.

    `may_be_padded` says that the table was looked up inside control flow. Then slices that were
    computed outside the graph are searched for padding too.
    """
    found = origin.of_indices(slices.indices, parameter.shape)
    length = slices.indices.shape.num_elements()
    too_few = length is not None and length < parameter.rows
    if found is Origin.PLAIN or too_few or (found is Origin.HIDDEN and not may_be_padded):
        return slices
    ids, zero = tf.cast(slices.indices, tf.int64), _is_zero(slices.values, parameter)
    if found is Origin.PADDED:
        padding = _in_full_range(ids, parameter.rows) & zero
        _warn(parameter, _COST_WARNING)
    else:  # The origin is unknown, so only a whole table of zeros is sure to be padding.
        padding = _in_full_range(tf.where(zero, ids, -tf.ones_like(ids)), parameter.rows)
        if tf.executing_eagerly() and tf.reduce_any(padding):
            _warn(parameter, _COST_WARNING)
    return _drop_padding(Slices(slices.values, ids, 0), padding)


def _is_zero(values: Tensor, parameter: Parameter) -> Tensor:
    zero = tf.equal(values, tf.zeros([], values.dtype))
    return tf.reduce_all(zero, list(range(1, len(parameter.shape))))


def _in_full_range(ids: Tensor, rows: int) -> Tensor:
    """Returns a mask of the entries that lie in a sequence 0, 1, ..., `rows - 1` within `ids`."""
    places = tf.cumsum(tf.ones_like(ids), exclusive=True)
    starts, last = places - ids, tf.size(ids, tf.int64) - 1
    # Within such a sequence `starts` is constant: it is the position of the sequence's first entry.
    previous = tf.gather(starts, tf.maximum(places - 1, 0))
    changes = tf.cumsum(tf.cast(tf.not_equal(starts, previous), tf.int64))
    inside = (ids >= 0) & (ids < rows) & (starts >= 0) & (starts + (rows - 1) <= last)
    first, final = (tf.where(inside, end, places) for end in (starts, starts + (rows - 1)))
    return inside & tf.equal(tf.gather(changes, first), tf.gather(changes, final))


def _drop_padding(slices: Slices, padding: Tensor) -> Slices:
    """Removes the entries for which `padding` is true or, under XLA, masks their ids."""
    if tf_private.in_xla():  # Shapes must be static.
        ids = tf.where(padding, tf.constant(MASKED, tf.int64), slices.indices)
        return Slices(slices.values, ids, 0)
    kept = tf.reshape(tf.where(~padding), [-1])
    return Slices(tf.gather(slices.values, kept), tf.gather(slices.indices, kept), 0)


def _warn(parameter: Parameter, message: str) -> None:
    Table.of(parameter.variable).warn_once(__name__, f"Variable '{parameter.name}' {message}")
