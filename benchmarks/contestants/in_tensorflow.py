"""Ours, Keras 3, Keras 2 and TensorFlow Addons: `apply_gradients` inside `tf.function`."""

from __future__ import annotations

import importlib
from typing import Any

import tensorflow as tf

from contestants import RATE, Contestant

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
        arguments = {**arguments, "fused": name == "fused"}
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
