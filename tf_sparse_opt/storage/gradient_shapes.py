"""The run-time check that a gradient has the shape of its variable."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.checks import check_equal, require
from tf_sparse_opt.core.slices import Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import tf_private


def check_shape(values: Tensor, parameter: Parameter, slices: Slices | None = None) -> list[Any]:
    """Returns the ops that raise if a gradient's shape, unknown at trace time, is wrong."""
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
    return require(fits, [subject, expected, "Received:", received])


def check_picks(ids: Tensor, picks: Tensor, parameter: Parameter) -> list[Any]:
    """Returns the ops that raise unless a pooled gradient has as many ids as it picks rows."""
    misfit = f"The gradient of variable `{parameter.name}` must have an index for each row."
    return check_equal(tf.size(ids), tf.size(picks), misfit)
