"""Small models around one large table, and their train steps as XLA gets them."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso

IDS, BAG, WIDTH = 4096, 8, 64
INITIAL_SCALE = 1024.0
#: The models. In the last, the table's gradient does not depend on what was looked up.
LAYERS = ("Embedding", "pooled", "EmbeddingBag", "PartialFC", "SampledSoftmax", "twice", "linear")


@dataclass(frozen=True)
class Case:
    label: str
    rule: str = "Adam"
    arguments: dict[str, Any] = field(default_factory=dict)
    #: Arguments of the table's layer.
    table: dict[str, Any] = field(default_factory=dict)
    layer: str = "Embedding"
    idle_rows: str = "skip"
    #: Whether it runs in `mixed_float16`, with a loss scale.
    mixed: bool = False
    #: Whether a stock optimizer trains the dense layer, inside a `SplitOptimizer`.
    split: bool = False
    #: Whether layers and optimizers are Keras's own.
    stock: bool = False

    @property
    def name(self) -> str:
        parts = self.layer, self.label, "stock" if self.stock else self.idle_rows
        return "-".join([*parts, "float16" if self.mixed else "float32"])


def as_on_gpu() -> AbstractContextManager[Any]:
    """Within it, state and steps take the form that they have on a GPU."""
    name = "tf_sparse_opt.core.variables"  # Commit c479090 has one form under XLA.
    return mock.patch(f"{name}.is_on_gpu", lambda _: True) if name in sys.modules else nullcontext()


def compiled_model(case: Case, rows: int) -> keras.Model:
    """Its optimizer is built. Raises ValueError for a rule or option that cannot defer."""
    keras.mixed_precision.set_global_policy("mixed_float16" if case.mixed else "float32")
    try:
        optimizer, model = _optimizer(case), _model(case, rows)
        loss = {"linear": lambda _, output: keras.ops.mean(output)}.get(case.layer, "mse")
        model.compile(optimizer, None if len(model.inputs) == 2 else loss, jit_compile=True)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    optimizer.build(model.trainable_variables)
    return model


def batch_for(model: keras.Model) -> Any:
    """Zeros in the shapes of one batch of 4,096 ids."""
    count = IDS // int(np.prod(model.inputs[0].shape[1:]))
    inputs = [tf.zeros([count, *x.shape[1:]], x.dtype) for x in model.inputs]
    return (tuple(inputs),) if len(inputs) == 2 else (inputs[0], tf.zeros([count, 1]))


def train_step(model: keras.Model) -> Any:
    return tf.function(model.train_step, jit_compile=True, autograph=False)


def _optimizer(case: Case) -> Any:
    source: Any = keras.optimizers if case.stock else tso
    mode = {} if case.stock else {"idle_rows": case.idle_rows}
    optimizer = getattr(source, case.rule)(**case.arguments, **mode)
    if case.split:
        optimizer = tso.SplitOptimizer(optimizer, keras.optimizers.Adam())
    return source.LossScaleOptimizer(optimizer, INITIAL_SCALE) if case.mixed else optimizer


def _model(case: Case, rows: int) -> keras.Model:
    layers, arguments = keras.layers if case.stock else tso.layers, dict(case.table)
    labels = keras.Input((), dtype="int64")
    if case.layer == "PartialFC":
        features = keras.Input((BAG,))
        head = layers.PartialFC(rows, 0.02, logits="arcface", centers_initializer="zeros")
        return keras.Model([features, labels], head(keras.layers.Dense(WIDTH)(features), labels))

    kind = layers.Embedding
    if case.layer == "EmbeddingBag":
        kind, arguments["mask_zero"] = layers.EmbeddingBag, True
    table = kind(rows, WIDTH, "zeros", name="table", **arguments)
    ids = keras.Input(() if case.layer in ("Embedding", "linear") else (BAG,), dtype="int64")
    if case.layer == "linear":
        return keras.Model(ids, table(ids))
    x = table(ids[:, 1:]) * table(ids[:, :1]) if case.layer == "twice" else table(ids)
    x = keras.layers.GlobalAveragePooling1D()(x) if len(x.shape) == 3 else x
    if case.layer == "SampledSoftmax":
        return keras.Model([ids, labels], layers.SampledSoftmax(table, 1024)(x, labels))
    return keras.Model(ids, keras.layers.Dense(1, name="output")(x))
