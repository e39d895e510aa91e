"""Weighing each replica's loss by its part of the batch.

Keras averages the replicas' mean losses. That is the batch's mean only if their parts are of one
size, as those of a short last batch seldom are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.storage.workers import Workers


def is_mean_step(function: Any) -> bool:
    """Whether it is Keras's own `train_step`, and takes its loss from Keras's own code."""
    model = getattr(function, "__self__", None)
    return (
        getattr(function, "__func__", None) is keras.Model.train_step
        and getattr(model.compute_loss, "__func__", None) is keras.Model.compute_loss  # type: ignore[union-attr]
    )


def weighted(strategy: tf.distribute.Strategy, model: Any, batch: Any) -> Callable[[Any], Any]:
    """The model's `train_step` for each replica's part of that batch."""
    parts, local = strategy.experimental_local_results(batch), strategy.extended.worker_devices
    here = tf.add_n(list(map(_size, parts))) * (len(local) // len(parts))
    total = Workers.of(strategy).sum("batch size", here)

    def train_step(own: Any) -> Any:
        weight = _size(own) * strategy.num_replicas_in_sync / tf.maximum(total, 1)

        def scale_loss(loss: Tensor) -> Tensor:
            if keras_private.has_summed_loss(model):
                return model.optimizer.scale_loss(loss)
            return model.optimizer.scale_loss(loss * tf.cast(weight, loss.dtype))

        optimizer = model.optimizer and _Forwarding(model.optimizer, scale_loss=scale_loss)
        return keras.Model.train_step(_Forwarding(model, optimizer=optimizer), own)

    return train_step


def _size(batch: Any) -> Tensor:
    inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
    first = next(each for each in tf.nest.flatten(inputs) if each is not None)
    return tf.cast(tf.shape(first)[0], tf.float64)


class _Forwarding:
    """Stands in for an object, which stays as it is, with some attributes of its own."""

    def __init__(self, target: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)
