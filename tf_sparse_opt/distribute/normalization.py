"""Gives `BatchNormalization` the mean and variance of the whole batch, over all replicas.

Keras's `synchronized=True` does not serve, because it ignores the other replicas if there is a
mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.distribute.overrides import Override, overriding
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.private import MOMENTS


def overrides(model: keras.Model) -> Iterator[Override]:
    """Yields an override for the moments of each `BatchNormalization` in the model."""
    for layer in keras_private.all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            yield layer, MOMENTS, functools.partial(_moments, layer, getattr(layer, MOMENTS))


def _moments(
    layer: keras.Layer,
    of_part: Callable[..., tuple[Tensor, Tensor]],
    inputs: Tensor,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the mean and variance over all replicas. `of_part` computes them for this one.

    That costs one all-reduce, and another for the gradient.
    """
    with overriding(layer, "synchronized", False):
        moments = of_part(inputs, mask)
    count = tf.size(inputs, tf.int64) if mask is None else tf.math.count_nonzero(mask)
    # float64 keeps `square - mean**2` below accurate. An empty part has NaN moments, and adds 0.
    mean, variance = (
        tf.where(count > 0, tf.cast(each, tf.float64), tf.zeros([], tf.float64)) for each in moments
    )
    sums = tf.cast(count, tf.float64) * tf.stack([tf.ones_like(mean), mean, variance + mean**2])
    totals = tf.distribute.get_replica_context().all_reduce("SUM", sums)
    mean, square = (tf.math.divide_no_nan(totals[i], totals[0]) for i in (1, 2))
    return tf.cast(mean, inputs.dtype), tf.cast(tf.maximum(square - mean**2, 0), inputs.dtype)
