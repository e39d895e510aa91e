"""Runs Keras's steps on several replicas, with the results that one device has for the batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.checks import after_checks
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.distribute import batches, logs, losses, normalization
from tf_sparse_opt.distribute.overrides import overriding
from tf_sparse_opt.distribute.parts import Batch, has_rows
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.tf_compat import methods

_DIFFERENT_BATCHES = (
    "The workers got different batches. Give `train_on_batch`, `test_on_batch` and "
    "`predict_on_batch` the same whole batch on every worker, and each takes its part. If each "
    "worker has its own data, give `fit` a `tf.data.Dataset` whose `auto_shard_policy` is `OFF`."
)


def model_of(function: Any) -> keras.Model | None:
    """Returns the model whose `train_step` or `test_step` the function is, or None."""
    model = methods.unwrapped(function)[0]
    is_step = isinstance(model, keras.Model) and function in (model.train_step, model.test_step)
    return model if is_step else None


def run_on_replicas(
    strategy: tf.distribute.Strategy, run_replicas: Callable[..., Any], function: Any, data: Any
) -> Any:
    """Calls `function(data)` on each replica through `run_replicas`, TensorFlow's `Strategy.run`.

    If the function is one of Keras's steps, a whole batch is first split among the replicas. In
    `train_step` and `test_step`, the losses, batch statistics and logs are those of the whole
    batch.
    """
    if keras_private.is_predict_step(function):
        return run_replicas(function, (_split_if_whole(strategy, data),))
    if (model := model_of(function)) is None:
        return run_replicas(function, (data,))
    method, data = methods.unwrapped(function)[1], _split_if_whole(strategy, data)
    batch = Batch(strategy, data)
    keras_private.keep_losses_apart(model)
    overrides = [*losses.overrides(model, batch), *normalization.overrides(model)]
    with contextlib.ExitStack() as stack:
        for target, name, replacement in overrides:
            chosen = batch.where_replicas_meet(replacement, getattr(target, name))
            stack.enter_context(overriding(target, name, chosen))
        metrics = stack.enter_context(logs.noting_results(model))
        results = run_replicas(
            lambda part: method(tf.nest.map_structure(_with_unknown_size, part)), (data,)
        )
    return logs.of_whole_batch(strategy, results, list(metrics.values()))


def _split_if_whole(strategy: tf.distribute.Strategy, data: Any) -> Any:
    """Splits a whole batch, as `train_on_batch` and its like pass, into a part for each replica.

    Data that is split already, or that has no batch axis, comes back unchanged.
    """
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    is_split = any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in leaves)
    if is_split or not leaves or not all(map(has_rows, leaves)):
        return data
    with tf.device(HOST):
        data = tf.nest.map_structure(
            lambda leaf: leaf if leaf is None or tf.is_tensor(leaf) else tf.constant(leaf), data
        )
        checks = []
        if (workers := Workers.of(strategy)).are_several:
            checks = batches.check_same(workers, batches.checksum(data), _DIFFERENT_BATCHES)
        with after_checks(checks):
            parts = batches.own_parts(strategy, data)
    return batches.per_replica(strategy, parts)


def _with_unknown_size(tensor: Any) -> Any:
    """Hides a static batch size of 0, for which Keras would give a loss of NaN."""
    if not isinstance(tensor, tf.Tensor | tf.RaggedTensor) or tensor.shape[:1].num_elements() != 0:
        return tensor
    return tf.nest.map_structure(
        lambda x: tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]]),
        tensor,
        expand_composites=True,
    )
