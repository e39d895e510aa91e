"""`resize`: first makes every new variable, and only then puts them in place of the old."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.arguments import check_integer
from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.core.keys import FIRST, MOST_CAPACITY
from tf_sparse_opt.keras3 import initial_values
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_built_model, table_of
from tf_sparse_opt.layers import PartialFC
from tf_sparse_opt.layers.keyed_table import KeyedTable
from tf_sparse_opt.layers.table_owner import TableOwner
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.row_access import build_if_loaded, trainers_of


def resize(model: Any, rows: Mapping[Any, int], optimizer: Any = None) -> None:
    """Grows or shrinks tables in place, with their state in each of this package's optimizers.

    Old rows keep their weights and state. New rows start as in a fresh table. On any error the
    model is as it was. `fit`, `evaluate` and `predict` go on; a function of your own that was
    traced with a resized table raises, and must be made anew.

    Old and new are in memory together for a moment, and the layer's initializer must be able to
    make the new table. Stock layers and optimizers need `convert` first. LoRA and quantized layers
    are refused. For another model that shares the layer, call `compile` or
    `make_predict_function(force=True)`.

    Load earlier files first, and then resize. The model's `set_weights` takes earlier weights, as
    `EarlyStopping` needs, and leaves the rows that they lack. A model that creates its tables in
    its own code fails in `load_model`: create it at the new size, and use `load_weights`.

    Args:
        model: A built Keras 3 model.
        rows: For each `Embedding`, `EmbeddingBag` or `PartialFC`, or its name, the new number.
            For a keyed layer it is the capacity; keys that no longer fit are evicted.
        optimizer: The one that trains the tables. By default, the compiled one.

    Example:

    >>> table = tso.layers.Embedding(10, 4, name="items")
    >>> model = keras.Sequential([keras.Input((), dtype="int64"), table])
    >>> tso.resize(model, {"items": 20})
    >>> model(np.array([19])).shape
    TensorShape([1, 4])
    """
    require_built_model(model, "resize")
    if not tf.executing_eagerly():
        raise RuntimeError("`resize` cannot be called inside `tf.function`.")
    if optimizer is not None and not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"`optimizer` must be a Keras 3 optimizer. Received: {optimizer!r}")
    wanted, optimizer = _by_layer(model, rows), optimizer or getattr(model, "optimizer", None)
    if optimizer:
        build_if_loaded(optimizer, model.trainable_variables)  # Loaded state has the old shapes.
    commits = [_prepare(layer, size, optimizer) for layer, size in wanted.items()]

    def commit_all() -> None:
        earlier = vars(model).setdefault("_tso_earlier_sizes", _EarlierSizes(model))
        for layer in wanted:
            earlier.note(layer)
        for commit in commits:
            commit()
        vars(model)["set_weights"] = earlier
        keras_private.forget_traces(model)

    uninterrupted(commit_all)


class _EarlierSizes:
    """A model's `set_weights`, which also takes what `get_weights` gave before a resize.

    `EarlyStopping` restores such weights. Rows that they lack stay as they are.
    """

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._layers: dict[tuple[int, tuple[int, ...]], Any] = {}

    def note(self, layer: Any) -> None:
        table = layer._table()[0]
        self._layers[id(table), tuple(table.shape)] = layer

    def __call__(self, weights: Sequence[Any]) -> None:
        model: Any = self._model()
        weights = list(weights)
        for place, (variable, value) in enumerate(zip(model.weights, weights, strict=False)):
            layer = self._layers.get((id(variable), tuple(value.shape)))
            if value.shape == variable.shape or layer is None:
                continue
            if isinstance(layer, KeyedTable):
                own = slice(place, place + len(layer.weights))
                weights[own] = layer._fitted(weights[own])
            else:
                weights[place] = np.array(variable.numpy())
                weights[place][: len(value)] = value[: variable.shape[0]]
        type(model).set_weights(model, weights)


def _by_layer(model: Any, rows: Any) -> dict[Any, int]:
    if not isinstance(rows, Mapping):
        raise TypeError(f"`rows` must map layers or their names to numbers. Received: {rows!r}")
    layers, wanted = keras_private.all_layers(model), {}
    for key, size in rows.items():
        found = [layer for layer in layers if key is layer or key == layer.name]
        if len(found) != 1:
            tables = [layer.name for layer in layers if isinstance(layer, TableOwner)]
            raise ValueError(
                f"{len(found) or 'No'} layers of the model match {key!r}. Its tables are {tables}. "
                "Give a name that one layer has, or the layer itself."
            )
        if not isinstance(layer := found[0], TableOwner):
            raise TypeError(
                f"Layer '{layer.name}' is not an Embedding, EmbeddingBag, keyed layer or PartialFC "
                "of this package. For a stock Embedding, call `tso.convert(model)` first."
            )
        if layer in wanted:
            raise ValueError(f"Layer '{layer.name}' was given twice.")
        most = MOST_CAPACITY if isinstance(layer, KeyedTable) else 2**63 - 1
        wanted[layer] = check_integer("rows", size, 1 + isinstance(layer, PartialFC), most)
    return wanted


def _prepare(layer: Any, size: int, optimizer: Any) -> Callable[[], None]:
    """May raise, and changes no value. Returns the function that does."""
    variable, initializer = layer._plain_table("resize")
    if reason := layer._why_not_resized():
        raise ValueError(f"Cannot resize layer '{layer.name}': {reason}.")
    trainers = trainers_of(optimizer, variable) if optimizer else ()
    if stock := [each for each in trainers if not isinstance(each, SparseOptimizer)]:
        raise ValueError(
            f"Layer '{layer.name}' is trained by a stock {type(stock[0]).__name__}, whose "
            "state cannot be resized. Call `tso.convert(model)` first."
        )
    if size == getattr(layer, layer._size_name):
        return lambda: None
    if isinstance(layer, KeyedTable):
        return layer._resized(size, _new_table(layer, variable, initializer, size + FIRST))
    if size < variable.shape[0] and isinstance(initializer, keras.initializers.Constant):
        value = np.asarray(initializer.value)  # Loading a model calls its initializers again.
        is_matrix = value.ndim == 2 and len(value) > 1
        initializer = keras.initializers.Constant(value[:size]) if is_matrix else initializer
    new = _new_table(layer, variable, initializer, size)

    def install() -> None:
        keras_private.replace_value(variable, new)
        setattr(layer, layer._size_name, size)
        setattr(layer, layer._initializer_name, initializer)
        layer._declare_table(variable)

    return table_of(variable).resize(new, install)


def _new_table(layer: Any, variable: Any, initializer: Any, size: int) -> tf.Variable:
    old = keras_private.tf_variable(variable)
    strategy, shape = getattr(old, "distribute_strategy", None), (size, *old.shape[1:])
    like = {"dtype": old.dtype, "name": variable.name, "aggregation": old.aggregation}
    try:
        with strategy.scope() if strategy else tf.device(old.device):
            return initial_values.new_table(initializer, shape, layer._home, like)
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        raise ValueError(
            f"The initializer of layer '{layer.name}' cannot make {size} rows. Set its "
            f"`{layer._initializer_name}` to one that can."
        ) from error
