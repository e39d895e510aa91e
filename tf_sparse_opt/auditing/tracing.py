"""Tracing a model's `train_step` up to its gradients, and leaving no trace on the model."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.layers import Embedding
from tf_sparse_opt.tf_compat import tf_private


@dataclass(frozen=True)
class Trace:
    graph: Any
    layers: list[Any]
    #: By the `id` of its TensorFlow variable: the optimizer of each variable, and its gradient.
    updates: dict[int, tuple[Any, Any]]


def trace(model: Any, x: Any, y: Any) -> Trace:
    """The graph leaves out weight regularizers and the updates, which are known without it."""
    spec = _spec_of_data(x, y)
    members = list(_members(model, set()))
    layers = [each for each in members if isinstance(each, keras.Layer)]
    updates: dict[int, tuple[Any, Any]] = {}
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for member in members:
            undo.enter_context(_restored(member))
            if isinstance(member, keras.Optimizer):
                _record_instead(member, updates)
            elif not member.built:
                _refuse_to_build(member)
        for variable in model.weights:
            undo.callback(setattr, variable, "regularizer", variable.regularizer)
            variable.regularizer = None
        vars(model).update(_spare_loss_and_metrics(model))

        def dry_run(data: Any) -> Any:
            tf_private.declare_dry_run()
            return model.distribute_strategy.run(model.train_step, (data,))

        if not model.run_eagerly:
            graph = tf.function(dry_run).get_concrete_function(spec).graph
            return Trace(graph, layers, updates)
        with contextlib.suppress(Exception):  # Such a step may use NumPy, or anything else.
            graph = tf.function(dry_run).get_concrete_function(spec).graph
            return Trace(graph, layers, updates)
    return _without_graph(model, layers)


def _without_graph(model: Any, layers: list[Any]) -> Trace:
    """Each layer is taken to look its rows up, and the compiled optimizer to train them."""
    warnings.warn(
        "The model's step runs only eagerly, so `audit` judges its layers and its optimizer, and "
        "sees no other use of a table.",
        stacklevel=4,
    )
    tables = [
        layer for layer in layers if isinstance(layer, keras.layers.Embedding) and layer.built
    ]
    updates: dict[int, tuple[Any, Any]] = {}

    def dry_run() -> list[Any]:
        tf_private.declare_dry_run()
        for table in map(keras_private.embedding_table, tables):
            if table.trainable:
                rows = tf.IndexedSlices(tf.zeros([1, table.shape[1]]), tf.constant([0]))
                updates[id(keras_private.tf_variable(table))] = model.optimizer, rows
        stock = (layer for layer in tables if not isinstance(layer, Embedding))
        return [keras.layers.Embedding.call(layer, tf.constant([0])) for layer in stock]

    return Trace(tf.function(dry_run).get_concrete_function().graph, layers, updates)


def _spec_of_data(x: Any, y: Any) -> Any:
    is_stream = isinstance(x, keras.utils.PyDataset | Iterator)
    if y is not None and (is_stream or isinstance(x, tf.data.Dataset)):
        raise ValueError("`y` must be None when `x` is a dataset, which holds the targets.")
    if isinstance(x, tf.data.Dataset):
        return x.element_spec
    if is_stream:
        batch = x[0] if isinstance(x, keras.utils.PyDataset) else next(x)
        return keras.tree.map_structure(_spec, keras.tree.lists_to_tuples(batch))
    data = keras.tree.lists_to_tuples((x,) if y is None else (x, y))
    return keras.tree.map_structure(_spec, data)


def _spec(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return tf.type_spec_from_value(value)
    if not hasattr(value, "__array__"):
        raise TypeError(
            "`x` and `y` must be arrays or tensors, or lists or dicts of them; `x` may also be a "
            f"batched `tf.data.Dataset`. Received: {type(value).__name__}"
        )
    value = value if isinstance(value, tf.Tensor) else np.asarray(value)
    dtype = tf.as_dtype(value.dtype)
    return tf.TensorSpec(value.shape, keras.config.floatx() if dtype.is_floating else dtype)


def _members(value: Any, seen: set[int]) -> Iterator[Any]:
    """The layers and optimizers that can be reached through attributes."""
    if id(value) in seen:
        return
    seen.add(id(value))
    children: Iterable[Any] = ()
    if isinstance(value, keras.Layer | keras.Optimizer):
        yield value
        children = vars(value).values()
    elif isinstance(value, dict | list | tuple):
        children = value.values() if isinstance(value, dict) else value
    for child in children:
        yield from _members(child, seen)


@contextlib.contextmanager
def _restored(owner: Any) -> Iterator[None]:
    """Puts back the attributes, and the contents of lists and sets such as a layer's losses."""
    attributes = dict(vars(owner))
    contents = [(v, list(v)) for v in attributes.values() if isinstance(v, list | set)]
    try:
        yield
    finally:
        vars(owner).clear()
        vars(owner).update(attributes)
        for container, items in contents:
            if list(map(id, container)) == list(map(id, items)):
                continue
            if isinstance(container, list):
                container[:] = items
            else:
                container.clear()
                container.update(items)


def _record_instead(optimizer: Any, updates: dict[int, tuple[Any, Any]]) -> None:
    @tf.autograph.experimental.do_not_convert
    def apply(grads: Any, trainable_variables: Any = None) -> None:
        if trainable_variables is None:
            trainable_variables = keras_private.built_variables(optimizer)
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            if gradient is not None:
                updates[id(keras_private.tf_variable(variable))] = optimizer, gradient

    vars(optimizer).update(apply=apply, scale_loss=_unchanged, get_unscaled_gradients=_unchanged)


def _unchanged(value: Any) -> Any:
    return value


def _refuse_to_build(layer: Any) -> None:
    @functools.wraps(layer.build)
    def build(*args: Any, **kwargs: Any) -> None:
        raise ValueError(
            f"`audit` creates no weights, and layer '{layer.name}' is not built. Call the model "
            "on a batch first."
        )

    vars(layer)["build"] = build


def _spare_loss_and_metrics(model: Any) -> dict[str, Any]:
    """What `compile` sets, made anew: the model's own loss and metrics would get built."""
    with model.distribute_strategy.scope():
        spare = keras.Model(name="audit")
        spare.output_names = getattr(model, "output_names", None)
        before = dict(vars(spare))
        metrics: Any = {} if keras_private.has_compiled_metrics(model) else None
        spare.compile(None, loss=getattr(model, "loss", None), metrics=metrics, jit_compile=False)
    return {
        name: value
        for name, value in vars(spare).items()
        if isinstance(value, keras.Loss | keras.Metric) and value is not before.get(name)
    }
