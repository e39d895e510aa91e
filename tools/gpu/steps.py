"""Small models around one large table, and their steps as XLA gets them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso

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
    #: Whether it starts with Keras's own, and goes through `convert`.
    converted: bool = False
    #: Whether the step is that of `predict`, while the table has steps pending.
    predicts: bool = False
    #: Whether `fused` has its default, which gives the CUDA kernels. Otherwise it is False.
    cuda: bool = False
    #: Those that the step must then launch, by their names in kernels/cuda/.
    kernels: tuple[str, ...] = ()
    #: The ids in a batch and in a bag, and the table's width.
    ids: int = 4096
    bag: int = 8
    width: int = 64
    #: Whether the step is traced for batches of any size, as `fit` does when they differ.
    any_batch: bool = False
    #: Whether values decide which examples the table gets, so that XLA must pad their number.
    filtered: bool = False
    #: For a step that XLA does not compile whole: the name of the compiled call to look at.
    call: str | None = None

    @property
    def name(self) -> str:
        parts = self.layer, self.label, "stock" if self.stock else self.idle_rows
        return "-".join([*parts, "float16" if self.mixed else "float32", *["cuda"] * self.cuda])


@contextlib.contextmanager
def as_on_gpu() -> Iterator[None]:
    """Within it, state and steps take the form that they have on a GPU."""
    with (
        mock.patch("tf_sparse_opt.storage.variables.is_on_gpu", lambda _: True),
        mock.patch("tf_sparse_opt.backends.cuda.support.trial", lambda _: None),
    ):
        yield


def compiled_model(case: Case, rows: int) -> keras.Model:
    """Its optimizer is built. Raises ValueError for a rule or option that cannot defer."""
    keras.mixed_precision.set_global_policy("mixed_float16" if case.mixed else "float32")
    try:
        model = _model(case, rows)
        optimizer = case.rule.lower() if case.converted else _optimizer(case)
        loss = {"linear": lambda _, output: keras.ops.mean(output)}.get(case.layer, "mse")
        model.compile(
            optimizer, None if len(model.inputs) == 2 else loss, jit_compile=not case.call
        )
    finally:
        keras.mixed_precision.set_global_policy("float32")
    if case.converted:
        with contextlib.redirect_stdout(None):  # It prints a report.
            tso.convert(model)
        if not case.cuda:
            model.optimizer.fused = False
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    return model


def batch_for(case: Case, model: keras.Model) -> Any:
    """Zeros in the shapes of one batch."""
    count = case.ids // int(np.prod(model.inputs[0].shape[1:]))
    inputs = [tf.zeros([count, *x.shape[1:]], x.dtype) for x in model.inputs]
    return (tuple(inputs),) if len(inputs) == 2 else (inputs[0], tf.zeros([count, 1]))


def hlo_of(case: Case, model: keras.Model) -> str:
    if case.call:
        return _hlo_of_call(case, model)
    step, batch = train_step(case, model), batch_for(case, model)
    text = step.experimental_get_compiler_ir(batch)("hlo")
    if not case.predicts:
        return text
    # Preparing that call has made the optimizer the owner of the table's pending steps.
    model.make_predict_function()
    step = tf.function(model.predict_function, jit_compile=True, autograph=False)
    return step.experimental_get_compiler_ir([batch])("hlo")


def train_step(case: Case, model: keras.Model) -> Any:
    def any_size(tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)

    specs = [tf.nest.map_structure(any_size, batch_for(case, model))] if case.any_batch else None
    return tf.function(model.train_step, specs, jit_compile=not case.call, autograph=False)


def _hlo_of_call(case: Case, model: keras.Model) -> str:
    """Each length that varies is taken to be the number of ids."""
    traced = train_step(case, model).get_concrete_function(batch_for(case, model))
    graph = traced.graph
    handles = {
        x.ref(): y for x, y in zip(graph.internal_captures, traced.captured_inputs, strict=True)
    }
    calls = (op for op in graph.get_operations() if "PartitionedCall" in op.type)
    call = next(op for op in calls if f"_{case.call}_" in op.get_attr("f").name)
    function = graph._get_function(call.get_attr("f").name)

    def argument(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype == tf.resource:
            return handles[tensor.ref()]
        return tf.zeros([case.ids if n is None else n for n in tensor.shape], tensor.dtype)

    alone = tf.function(function.call_flat, jit_compile=True, autograph=False)
    return alone.experimental_get_compiler_ir(*map(argument, call.inputs))("hlo")


def _optimizer(case: Case) -> Any:
    source: Any = keras.optimizers if case.stock else tso
    mode = (
        {} if case.stock else {"idle_rows": case.idle_rows, "fused": None if case.cuda else False}
    )
    optimizer = getattr(source, case.rule)(**case.arguments, **mode)
    if case.split:
        optimizer = tso.SplitOptimizer(optimizer, keras.optimizers.Adam())
    return source.LossScaleOptimizer(optimizer) if case.mixed else optimizer


def _model(case: Case, rows: int) -> keras.Model:
    layers = keras.layers if case.stock or case.converted else tso.layers
    labels, arguments = keras.Input((), dtype="int64"), dict(case.table)
    if case.layer == "PartialFC":
        features = keras.Input((case.bag,))
        head = layers.PartialFC(rows, 0.02, logits="arcface", centers_initializer="zeros")
        return keras.Model(
            [features, labels], head(keras.layers.Dense(case.width)(features), labels)
        )

    kind = layers.Embedding
    if case.layer == "EmbeddingBag":
        kind, arguments["mask_zero"] = layers.EmbeddingBag, True
    if case.layer == "KeyedEmbeddingBag":  # Its table has two rows more than its capacity.
        kind, rows = layers.KeyedEmbeddingBag, rows - 2
    table = kind(rows, case.width, "zeros", name="table", **arguments)
    ids = keras.Input(() if case.layer in ("Embedding", "linear") else (case.bag,), dtype="int64")
    if case.filtered:
        return keras.Model(ids, keras.layers.Dense(1, name="output")(_Filtered(table)(ids)))
    if case.layer == "linear":
        return keras.Model(ids, table(ids))
    x = table(ids[:, 1:]) * table(ids[:, :1]) if case.layer == "twice" else table(ids)
    x = keras.layers.GlobalAveragePooling1D()(x) if len(x.shape) == 3 else x
    if case.layer == "SampledSoftmax":
        return keras.Model([ids, labels], layers.SampledSoftmax(table, 1024)(x, labels))
    return keras.Model(ids, keras.layers.Dense(1, name="output")(x))


class _Filtered(keras.layers.Layer):
    """Gives each example the sum of the vectors of those whose first id is odd."""

    def __init__(self, table: keras.layers.Layer) -> None:
        super().__init__()
        self.table = table

    def build(self, shape: Any) -> None:
        self.table.build(shape)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        firsts = ids[:, 0] if ids.shape.rank > 1 else ids
        vectors = self.table(tf.gather(ids, tf.where(firsts % 2 > 0)[:, 0]))
        return tf.tile(tf.reduce_sum(vectors, 0, keepdims=True), [tf.shape(ids)[0], 1])
