"""Ours, Keras 3, Keras 2 and TensorFlow Addons: `apply_gradients` inside `tf.function`."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from contestants import HIDDEN, RATE, Contestant, Keyed, Pooled
from measuring import Timer

tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))

_RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "Momentum": ("SGD", {"momentum": 0.9}),
    "Adagrad": ("Adagrad", {"initial_accumulator_value": 0.0}),
    "Row-wise Adagrad": ("RowwiseAdagrad", {}),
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
    """`name` is the `idle_rows`, perhaps followed by ", decay" or ", bfloat16"."""
    tso, (kind, arguments) = importlib.import_module("tf_sparse_opt"), _RULES[rule]
    mode, *extras = name.split(", ")
    optimizer = getattr(tso, kind)(
        RATE, idle_rows=mode, weight_decay=0.01 if "decay" in extras else None, **arguments
    )
    dtype = "bfloat16" if "bfloat16" in extras else "float32"
    layers = [tso.layers.EmbeddingBag(n, width, "ones", combiner="sum", dtype=dtype) for n in sizes]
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
        shared = tf.cast(gradient, dtype)
        return [(tf.constant(batch), shared) for batch in ids]

    def stored() -> Iterator[np.ndarray]:
        for table in tables:
            pending = tso.tables.table.Table.of(table.value).pending
            for variable in (table.value, *pending.private_variables()):
                yield tso.storage.variables.read(variable).numpy()

    return Pooled(batches, lambda batch: step(*batch), lambda bags: np.concatenate(bags, 1), stored)


def make_keyed(name: str, capacity: int, width: int) -> Keyed:
    import tf_sparse_opt as tso

    is_plain = name == "Plain ids"
    kind = tso.layers.EmbeddingBag if is_plain else tso.layers.KeyedEmbeddingBag
    layer, optimizer = (
        kind(capacity, width, combiner="sum"),
        tso.Adagrad(RATE, fused="portable" not in name),
    )
    layer.build()
    optimizer.build(layer.trainable_weights)

    @tf.function
    def step(keys: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            bags = layer(keys, training=True)
        optimizer.apply(tape.gradient(bags, layer.trainable_weights, gradient))
        return bags

    return Keyed(tf.constant, step, lambda: 0 if is_plain else layer.stats()["admitted"])


def make_dlrm(sizes: list[int], width: int, ids: np.ndarray) -> Timer:
    """Steps of `fit`. `ids` has the shape [batches, tables, bags, length]."""
    import keras

    import tf_sparse_opt as tso
    from fit_steps import INITIAL, fit_timer

    inputs = keras.Input((len(sizes), ids.shape[-1]), dtype="int64")
    pairs = zip(sizes, keras.ops.unstack(inputs, axis=1), strict=True)
    bags = [tso.layers.EmbeddingBag(n, width, INITIAL, combiner="sum")(own) for n, own in pairs]
    vectors = keras.ops.stack(bags, axis=1)
    x = keras.layers.Flatten()(keras.layers.Dot(axes=2)([vectors, vectors]))
    for units in HIDDEN:
        x = keras.layers.Dense(units, "relu")(x)
    model = keras.Model(inputs, keras.layers.Dense(1)(x))
    arguments = {"learning_rate": RATE, "initial_accumulator_value": 0.0}
    model.compile(
        tso.SplitOptimizer(tso.RowwiseAdagrad(**arguments), tso.Adagrad(**arguments)), "mse"
    )
    return fit_timer(model, ids.swapaxes(1, 2))
