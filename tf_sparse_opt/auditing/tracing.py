"""Traces a model's `train_step` up to its gradients, and leaves the model as it was."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.layers import Embedding
from tf_sparse_opt.tf_compat import tf_private

#: The kinds of `x` that yield whole batches, with their targets.
DATASETS = (tf.data.Dataset, keras.utils.PyDataset, Iterator)
#: Each trained variable's optimizer and gradient, by the `id` of its TensorFlow variable.
Updates: TypeAlias = dict[int, tuple[keras.Optimizer, Any]]


@dataclass(frozen=True)
class Trace:
    """The graph of a training step, the model's layers, and the gradients that the step applies."""

    graph: tf.Graph
    layers: list[keras.Layer]
    updates: Updates


def trace(model: keras.Model, x: Any, y: Any) -> Trace:
    """Traces the model's training step for data like `x` and `y`.

    The graph leaves out the weights' regularizers and the optimizers' updates, whose cost `audit`
    knows without a trace.
    """
    spec = _spec_of_data(x, y)
    members = list(_layers_and_optimizers(model, set()))
    layers = [each for each in members if isinstance(each, keras.Layer)]
    updates: Updates = {}
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for member in members:
            undo.enter_context(_restoring_attributes(member))
            if isinstance(member, keras.Optimizer):
                _record_gradients(member, updates)
            elif not member.built:
                _refuse_to_build(member)
        for variable in model.weights:
            undo.callback(setattr, variable, "regularizer", variable.regularizer)
            variable.regularizer = None
        vars(model).update(_spare_loss_and_metrics(model))

        def dry_run(data: Any) -> Any:
            tf_private.declare_dry_run()
            return model.distribute_strategy.run(model.train_step, (data,))

        # A step that runs eagerly may use NumPy, or anything else that cannot be traced.
        tolerated = (Exception,) if model.run_eagerly else ()
        with contextlib.suppress(*tolerated):
            return Trace(tf.function(dry_run).get_concrete_function(spec).graph, layers, updates)
    return _assumed_trace(model, layers)


def _assumed_trace(model: keras.Model, layers: list[keras.Layer]) -> Trace:
    """Returns a substitute for the trace of a step that cannot be traced, and warns of that.

    It assumes that each embedding layer looks up some rows, and that the compiled optimizer trains
    the tables.
    """
    warnings.warn(
        "The model's step runs only eagerly, so `audit` judges its layers and its optimizer, and "
        "sees no other use of a table.",
        stacklevel=4,
    )
    tables = [
        layer for layer in layers if isinstance(layer, keras.layers.Embedding) and layer.built
    ]
    updates: Updates = {}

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
    """Returns the specs of the batch that `train_step` would get from `fit(x, y)`."""
    if y is not None and isinstance(x, DATASETS):
        raise ValueError("`y` must be None when `x` is a dataset, which holds the targets.")
    if isinstance(x, tf.data.Dataset):
        return x.element_spec
    if isinstance(x, DATASETS):
        batch = x[0] if isinstance(x, keras.utils.PyDataset) else next(x)
    else:
        batch = (x,) if y is None else (x, y)
    return keras.tree.map_structure(_spec, keras.tree.lists_to_tuples(batch))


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


def _layers_and_optimizers(value: Any, seen: set[int]) -> Iterator[keras.Layer | keras.Optimizer]:
    """Yields the layers and optimizers that can be reached from `value`, each once."""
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
        yield from _layers_and_optimizers(child, seen)


@contextlib.contextmanager
def _restoring_attributes(member: keras.Layer | keras.Optimizer) -> Iterator[None]:
    """On exit, puts back the attributes and the contents of lists and sets, such as losses."""
    attributes = dict(vars(member))
    contents = [(v, list(v)) for v in attributes.values() if isinstance(v, list | set)]
    try:
        yield
    finally:
        vars(member).clear()
        vars(member).update(attributes)
        for container, items in contents:
            if list(map(id, container)) == list(map(id, items)):
                continue
            if isinstance(container, list):
                container[:] = items
            else:
                container.clear()
                container.update(items)


def _record_gradients(optimizer: keras.Optimizer, updates: Updates) -> None:
    """Makes the optimizer record its gradients in `updates`, and neither apply nor scale them."""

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


def _refuse_to_build(layer: keras.Layer) -> None:
    """Makes the layer's `build` raise, so that the trace creates no weights."""

    @functools.wraps(layer.build)
    def build(*args: Any, **kwargs: Any) -> None:
        raise ValueError(
            f"`audit` creates no weights, and layer '{layer.name}' is not built. Call the model "
            "on a batch first."
        )

    vars(layer)["build"] = build


def _spare_loss_and_metrics(model: keras.Model) -> dict[str, Any]:
    """Returns throwaway loss and metric objects, by the name of the model's attribute for each.

    They stand in for those that `compile` set. Otherwise the trace would build the model's own loss
    and metrics, and so change the model.
    """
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
