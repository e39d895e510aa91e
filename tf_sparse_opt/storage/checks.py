"""Stock ops that raise at run time on ids or shapes that do not fit a variable."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.slices import Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import tf_private

#: Under XLA, where shapes are static: the index of an entry that is left out on purpose.
MASKED = -0x7654_3210


def is_usable(ids: Tensor, size: int) -> Tensor:
    return in_range(ids, size) | tf.equal(ids, integer(MASKED))


def zeros_or_nan(ids: Tensor, dtype: tf.DType) -> Tensor:
    """Under XLA, which cannot raise: the value for ids that are no rows. NaN unless masked."""
    if not dtype.is_floating:
        return tf.zeros_like(ids, dtype)
    return tf.where(tf.equal(ids, integer(MASKED)), *(tf.constant(x, dtype) for x in (0, np.nan)))


def in_range(ids: Tensor, size: int) -> Tensor:
    return tf.logical_and(ids >= 0, ids < size)


def check_all(valid: Tensor, ids: Tensor, subject: str, complaint: str) -> list[Any]:
    """The op that raises, naming an int64 id that is not valid. XLA cannot, and gets none."""
    if tf_private.in_xla():
        return []
    culprit = tf.reduce_max(tf.where(valid, integer(tf.int64.min), ids))
    return _require(tf.reduce_all(valid), [subject, culprit, complaint])


def _require(condition: Tensor, message: list[Any]) -> list[Any]:
    with tf.device("CPU:0"):  # A GPU cannot hold the strings.
        return [tf.raw_ops.Assert(condition=condition, data=message, summarize=32)]


def check_range(ids: Tensor, name: str, size: int, axis: int) -> list[Any]:
    limit = f"is out of range for variable `{name}`, which has {size} {('rows', 'columns')[axis]}."
    if tf_private.in_xla() or size == 0:
        return check_all(in_range(ids, size), ids, "Index", limit)
    # With the sign bit flipped, negative ids are the largest. So one slow reduction is enough.
    sign = integer(tf.int64.min)
    most = tf.reduce_max(tf.bitwise.bitwise_xor(ids, sign))
    culprit = tf.bitwise.bitwise_xor(most, sign)
    return _require(most < integer(tf.int64.min + size), ["Index", culprit, limit])


def as_indices(indices: Any, name: str) -> Tensor:
    """As int64. TensorFlow would take a NumPy mask or fraction for an index, without a word."""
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
    """A user's ids as an int64 vector, for a call that changes those rows."""
    ids = tf.reshape(as_indices(ids, name), [-1])
    if not tf.executing_eagerly():
        with after(check_range(ids, name, size, 0)):  # XLA writes nothing past the end.
            return tf.where(in_range(ids, size), ids, integer(size))
    if tf.size(wrong := ids[~in_range(ids, size)]):
        raise ValueError(
            f"Index {int(wrong[0])} is out of range for variable '{name}', which has {size} rows."
        )
    return ids


def check_equal(first: Tensor, second: Tensor, message: str) -> list[Any]:
    """The op that raises unless two integer tensors have the same size and elements."""
    if tf_private.in_xla():
        return []
    first, second = (tf.reshape(tf.cast(x, tf.int64), [-1]) for x in (first, second))
    same = tf.raw_ops.Equal(x=first, y=second, incompatible_shape_error=False)
    return _require(tf.reduce_all(same) & tf.equal(tf.size(first), tf.size(second)), [message])


def check_shape(values: Tensor, parameter: Parameter, slices: Slices | None = None) -> list[Any]:
    """The op that raises on values of the wrong shape, if that was not known at trace time."""
    known = values.shape.is_fully_defined() and (
        slices is None or slices.indices.shape.is_fully_defined()
    )
    if known or tf_private.in_xla():
        return []
    sizes: list[Any] = list(parameter.shape)
    if slices is not None:
        sizes[slices.axis] = tf.size(slices.indices)
    expected, received = tf.stack(sizes) if sizes else tf.zeros([0], tf.int32), tf.shape(values)
    # Padded with -1, so that shapes of different ranks compare as unequal.
    padded = tf.concat([received, [-1] * (len(sizes) + 1)], 0)[: len(sizes) + 1]
    fits = tf.reduce_all(tf.equal(padded, tf.concat([expected, [-1]], 0)))
    subject = f"The gradient of variable `{parameter.name}` must have values of shape"
    return _require(fits, [subject, expected, "Received:", received])


def after(checks: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """Makes the ops that are created within wait for all the checks."""
    traced = checks and not tf.executing_eagerly()
    return tf.control_dependencies([tf.group(checks)] if traced else [])
