"""Keras's steps on a batch that the replicas share unevenly, as they mostly do a short last one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.storage.workers import Workers


def adapted(strategy: tf.distribute.Strategy, step: Any, batch: Any) -> Callable[[Any], Any]:
    """What each replica is to run in the place of a model's `train_step` or `test_step`."""
    model = step.__self__
    # Of any other code there is no telling whether its loss is a mean.
    own = step.__func__, getattr(model.compute_loss, "__func__", None)
    if own == (keras.Model.train_step, keras.Model.compute_loss):
        step = _weighted(strategy, model, batch)
    return lambda part: step(tf.nest.map_structure(_with_open_size, part))


def _with_open_size(tensor: Any) -> Any:
    """Keras gives a loss of NaN for a part that it can see to be empty."""
    if not isinstance(tensor, tf.Tensor | tf.RaggedTensor) or tensor.shape[:1].num_elements() != 0:
        return tensor
    return tf.nest.map_structure(
        lambda x: tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]]),
        tensor,
        expand_composites=True,
    )


def _weighted(strategy: tf.distribute.Strategy, model: Any, batch: Any) -> Callable[[Any], Any]:
    """Keras averages the replicas' mean losses. Here each counts by its number of examples."""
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
