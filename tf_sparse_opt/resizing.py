"""`resize`, which changes the number of rows of a model's tables.

It first makes every new variable, and only then puts them all in place of the old ones.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.core.types import Array
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_built_model
from tf_sparse_opt.layers.table_owner import TableOwner
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.row_access import build_if_loaded, trainers_of


def resize(
    model: keras.Model, rows: Mapping[Any, int], optimizer: keras.Optimizer | None = None
) -> None:
    """Grows or shrinks tables in place, with their state in each of this package's optimizers.

    Old rows keep their weights and state. New rows start as in a fresh table. On any error the
    model is as it was. `fit`, `evaluate` and `predict` go on; a function of your own that was
    traced with a resized table raises, and must be made anew.

    Old and new are in memory together for a moment, and the layer's initializer must be able to
    make the new table. Stock layers and optimizers need `convert` first. LoRA and quantized layers
    are refused. For another model that shares the layer, call `compile` or
    `make_predict_function(force=True)`.

    Load files that were saved at the old size first, and then resize. The model's `set_weights`
    still takes weights from before the resize, as `EarlyStopping` needs; rows that those lack keep
    their values. A model that creates its tables in its own code fails in `load_model`: create it
    at the new size, and use `load_weights`.

    Args:
        model: A built Keras 3 model.
        rows: Maps each `Embedding`, `EmbeddingBag` or `PartialFC`, or its name, to its new number
            of rows. For a keyed layer, give the capacity; keys that no longer fit are evicted.
        optimizer: The optimizer that trains the tables. By default, the model's compiled one.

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
    sizes = _sizes_by_layer(model, rows)
    if optimizer := optimizer or getattr(model, "optimizer", None):
        build_if_loaded(optimizer, model.trainable_variables)  # Loaded state has the old shapes.
        for layer in sizes:
            _refuse_stock_optimizer(layer, optimizer)
    commits = [layer.prepare_resize(size) for layer, size in sizes.items()]

    def commit_all() -> None:
        set_weights = vars(model).setdefault("_tso_earlier_sizes", _SetWeights(model))
        for layer, commit in zip(sizes, commits, strict=True):
            table = layer.plain_table("resize")
            set_weights.owners[id(table), tuple(table.shape)] = layer
            commit()
        vars(model)["set_weights"] = set_weights
        keras_private.forget_traces(model)

    uninterrupted(commit_all)


class _SetWeights:
    """The `set_weights` of a resized model, which also takes what `get_weights` gave before.

    `EarlyStopping` restores such weights.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = weakref.ref(model)
        #: The layer of each resized table, by the table's `id` and each shape that it has had.
        self.owners: dict[tuple[int, tuple[int, ...]], TableOwner] = {}

    def __call__(self, weights: Sequence[Array]) -> None:
        model: keras.Model = self._model()
        weights = list(weights)
        for place, (variable, value) in enumerate(zip(model.weights, weights, strict=False)):
            layer = self.owners.get((id(variable), tuple(value.shape)))
            if layer is not None and value.shape != variable.shape:
                fitted = layer.fit_earlier_weights(weights[place:])
                weights[place : place + len(fitted)] = fitted
        type(model).set_weights(model, weights)


def _sizes_by_layer(model: keras.Model, rows: Mapping[Any, int]) -> dict[TableOwner, int]:
    """The `rows` of `resize`, with each name replaced by its layer."""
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
        wanted[layer] = size
    return wanted


def _refuse_stock_optimizer(layer: TableOwner, optimizer: keras.Optimizer) -> None:
    """Raises if the optimizer, or one within it, is a stock one that has state for the table."""
    for trainer in trainers_of(optimizer, layer.plain_table("resize")):
        if not isinstance(trainer, SparseOptimizer):
            raise ValueError(
                f"Layer '{layer.name}' is trained by a stock {type(trainer).__name__}, whose "
                "state cannot be resized. Call `tso.convert(model)` first."
            )
