"""Ours, Keras 3, Keras 2 and TensorFlow Addons: `apply_gradients` inside `tf.function`."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import tensorflow as tf

from contestants import RATE, Contestant, Pooled

tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))

_RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "Momentum": ("SGD", {"momentum": 0.9}),
    "Adagrad": ("Adagrad", {"initial_accumulator_value": 0.0}),
    "Row-wise Adagrad": ("RowwiseAdagrad", {"initial_accumulator_value": 0.0}),
    "RMSprop": ("RMSprop", {"centered": True, "momentum": 0.9}),
    "Adam": ("Adam", {}),
    "Ftrl": ("Ftrl", {}),
    "NovoGrad": ("NovoGrad", {}),
}


def make(name: str, rule: str, rows: int, width: int) -> Contestant:
    kind, arguments = _RULES[rule]
    table = tf.Variable(lambda: tf.ones([rows, width]))
    if name == "Addons":
        module = importlib.import_module("tensorflow_addons").optimizers
        kind = "LazyAdam" if kind == "Adam" else kind
    elif name == "Keras 2":
        module = importlib.import_module("tf_keras").optimizers.legacy
    elif name == "Keras 3":
        module = importlib.import_module("keras").optimizers
    else:
        module = importlib.import_module("tf_sparse_opt")
        arguments = {**arguments, "fused": name == "fused", "idle_rows": "skip"}
    optimizer = getattr(module, kind)(RATE, **arguments)

    def apply(ids: tf.Tensor, values: tf.Tensor) -> None:
        if name != "empty call":
            gradient = tf.IndexedSlices(values, ids, tf.constant([rows, width], tf.int64))
            optimizer.apply_gradients([(gradient, table)])

    function = tf.function(apply, jit_compile=name == "XLA")
    return Contestant(
        gradient=lambda ids, values: (tf.constant(ids), values),
        tensor=tf.constant,
        step=lambda gradient: function(*gradient),
        weights=table.numpy,
    )


def make_pooled(name: str, rule: str, sizes: list[int], width: int) -> Pooled:
    """`name` is the `idle_rows`, perhaps followed by ", decay"."""
    tso, (kind, arguments) = importlib.import_module("tf_sparse_opt"), _RULES[rule]
    mode, _, decay = name.partition(", ")
    optimizer = getattr(tso, kind)(
        RATE, idle_rows=mode, weight_decay=0.01 if decay else None, **arguments
    )
    layers = [tso.layers.EmbeddingBag(rows, width, "ones", combiner="sum") for rows in sizes]
    for layer in layers:
        layer.build()
    tables = [layer.weights[0] for layer in layers]
    optimizer.build(tables)

    @tf.function
    def step(ids: tf.Tensor, gradient: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            bags = [layer(own) for layer, own in zip(layers, tf.unstack(ids), strict=True)]
        optimizer.apply(tape.gradient(bags, tables, tf.unstack(gradient)), tables)
        return bags

    def batches(ids: np.ndarray, gradient: np.ndarray) -> list[Any]:
        shared = tf.constant(gradient)
        return [(tf.constant(batch), shared) for batch in ids]

    return Pooled(batches, lambda batch: step(*batch), lambda bags: np.concatenate(bags, 1))
