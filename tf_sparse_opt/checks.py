"""Checks of ids at run time, in stock ops. Under XLA, which cannot raise, bad ids give NaN."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.tf_compat import tf_private, xla_ops

#: The id of an entry that is left out on purpose. Under XLA, shapes are static and it must stay.
MASKED = -0x7654_3210


def first_bad(ids: Tensor, size: int) -> Tensor:
    """Under XLA, returns the first int64 id that is out of range and not masked, or `MASKED`."""
    ids = tf.concat([integer([MASKED]), at_static_length(ids, MASKED)], 0)
    is_bad = ~in_range(ids, size) & tf.not_equal(ids, integer(MASKED))
    return tf.gather(ids, tf.argmax(tf.cast(is_bad, tf.int32), output_type=tf.int32))


def at_static_length(ids: Tensor, fill: int, length: Tensor | None = None) -> Tensor:
    """Under XLA, flattens the ids and pads them with `fill` to the most that there can be.

    That removes a length that depends on values. XLA's compiler for GPUs fails on some ops that
    have one, such as a gather from a single element. `length` is the number of ids to keep.
    """
    vector = ids if ids.shape.rank == 1 else tf.reshape(ids, [-1])
    if vector.shape[0] is not None:
        return vector
    length = tf.size(vector, tf.int32) if length is None else length
    full = xla_ops.at_full_length(vector)
    exists = tf.range(tf.size(full, tf.int32)) < length
    return tf.ensure_shape(tf.where(exists, full, tf.constant(fill, vector.dtype)), [None])


def without_zeros(ids: Tensor) -> Tensor:
    """Under XLA, replaces each id 0 by `MASKED`, which gives zeros and gets no gradient."""
    return tf.where(tf.equal(ids, 0), integer(MASKED), ids)


def zeros_or_nan(ids: Tensor, dtype: tf.DType) -> Tensor:
    """Under XLA, returns the value for each id out of range: zero if it is masked, else NaN."""
    if not dtype.is_floating:
        return tf.zeros_like(ids, dtype)
    return tf.where(tf.equal(ids, integer(MASKED)), *(tf.constant(x, dtype) for x in (0, np.nan)))


def in_range(ids: Tensor, size: int) -> Tensor:
    return tf.logical_and(ids >= 0, ids < size)


def check_all(valid: Tensor, ids: Tensor, subject: str, complaint: str) -> list[tf.Operation]:
    """Returns the ops that raise "<subject> <id> <complaint>" for an int64 id that is not valid.

    XLA cannot raise, and gets no op.
    """
    if tf_private.in_xla():
        return []
    culprit = tf.reduce_max(tf.where(valid, integer(tf.int64.min), ids))
    return require(tf.reduce_all(valid), [subject, culprit, complaint])


def require(condition: Tensor, message: list[Any]) -> list[tf.Operation]:
    """Returns the ops that raise with that message unless the condition holds."""
    with tf.device(HOST):  # A GPU cannot hold the strings.
        return [tf.raw_ops.Assert(condition=condition, data=message, summarize=32)]


def out_of_range(name: str, size: int, axis: int) -> str:
    """The words that follow the id in the error for an id that is out of range."""
    return f"is out of range for variable `{name}`, which has {size} {('rows', 'columns')[axis]}."


def check_range(ids: Tensor, name: str, size: int, axis: int) -> list[tf.Operation]:
    """Returns the ops that raise for an int64 id that is no index into an axis of that size."""
    limit = out_of_range(name, size, axis)
    if tf_private.in_xla() or size == 0:
        return check_all(in_range(ids, size), ids, "Index", limit)
    most = _most_unsigned(ids)
    return require(most < integer(tf.int64.min + size), ["Index", _flipped(most), limit])


def bad_id_or_zero(ids: Tensor, size: int) -> Tensor:
    """Returns the id that `check_range` would report, or 0 if there is none. It serves XLA."""
    worst = worst_id(ids)
    return tf.where(in_range(worst, size), integer(0), worst)


def check_is_zero(bad_id: Tensor, name: str, size: int) -> list[tf.Operation]:
    """Returns the traced ops that raise for a result of `bad_id_or_zero`. They run on the host."""
    with tf.device(HOST):
        (check,) = require(tf.equal(bad_id, 0), ["Index", bad_id, out_of_range(name, size, 0)])
    # Otherwise each lookup of a step would start only when the host has checked the one before.
    tf_private.run_independently(check)
    return [check]


def worst_id(ids: Tensor) -> Tensor:
    """Returns an id that is out of range if there is one, else any id, or 0 for no ids."""
    return _flipped(_most_unsigned(ids))


def _most_unsigned(ids: Tensor) -> Tensor:
    """The largest id with its sign bit flipped, so that negative ids count as the largest.

    One reduction, which is slow, then finds both kinds of bad ids.
    """
    return tf.reduce_max(_flipped(ids))


def _flipped(ids: Tensor) -> Tensor:
    return tf.bitwise.bitwise_xor(ids, integer(tf.int64.min))


def as_indices(indices: Any, name: str) -> Tensor:
    """Converts indices to int64. It refuses booleans and fractions, which TensorFlow would take."""
    problem = f"The indices into variable '{name}' must be integers. Received:"
    if not any(map(tf.is_tensor, tf.nest.flatten(indices))):
        given = np.asarray(indices)
        if given.dtype == bool or (given.dtype.kind == "f" and (given % 1).any()):
            raise TypeError(f"{problem} {given.dtype}")
    indices = tf.convert_to_tensor(indices, dtype_hint=tf.int64)
    if not indices.dtype.is_integer:
        raise TypeError(f"{problem} {indices.dtype.name}")
    return tf.cast(indices, tf.int64)


def existing_rows(ids: Any, name: str, size: int) -> Tensor:
    """Checks the ids that a user gave to a method that writes rows. Returns an int64 vector."""
    ids = tf.reshape(as_indices(ids, name), [-1])
    if not tf.executing_eagerly():
        with after_checks(check_range(ids, name, size, 0)):  # XLA writes nothing past the end.
            return tf.where(in_range(ids, size), ids, integer(size))
    if tf.size(wrong := ids[~in_range(ids, size)]):
        raise ValueError(
            f"Index {int(wrong[0])} is out of range for variable '{name}', which has {size} rows."
        )
    return ids


def check_equal(first: Tensor, second: Tensor, message: str) -> list[tf.Operation]:
    """Returns the ops that raise unless two integer tensors have the same size and elements."""
    if tf_private.in_xla():
        return []
    first, second = (tf.reshape(tf.cast(x, tf.int64), [-1]) for x in (first, second))
    same = tf.raw_ops.Equal(x=first, y=second, incompatible_shape_error=False)
    return require(tf.reduce_all(same) & tf.equal(tf.size(first), tf.size(second)), [message])


def with_shape_of(like: Tensor, values: Tensor, message: str) -> Tensor:
    """Returns `values`, after a check at run time that they have the shape of `like`.

    The caller compares the static shapes. A reshape would not do, since TensorFlow may drop it.
    """
    if values.shape.is_fully_defined() and like.shape.is_fully_defined():
        return values
    if tf_private.in_xla():  # XLA cannot raise, but refuses to stack different shapes.
        return tf.stack([values, tf.cast(like, values.dtype)])[0]
    shapes = tf.shape(values), tf.shape(like)
    with tf.device(HOST):  # Shapes lie on the host, which then need not wait for a GPU.
        checks = check_equal(*shapes, message)
    with after_checks(checks):
        return tf.ensure_shape(values, like.shape)


def after_checks(checks: list[tf.Operation]) -> contextlib.AbstractContextManager[Any]:
    """Makes the ops that are created within the block wait for all the checks."""
    traced = checks and not tf.executing_eagerly()
    return tf.control_dependencies([tf.group(checks)] if traced else [])
