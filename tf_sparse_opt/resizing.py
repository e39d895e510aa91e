"""`resize`: first makes every new variable, and only then puts them in place of the old."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.shards import parts_of
from tf_sparse_opt.core.variables import assign
from tf_sparse_opt.engine import row_state, step
from tf_sparse_opt.keras3 import initial_values
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import ledgers, require_built_model
from tf_sparse_opt.layers import PartialFC
from tf_sparse_opt.layers.softmax_head import check_integer
from tf_sparse_opt.layers.table_owner import TableOwner
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.row_access import single_optimizers, trainers_of
from tf_sparse_opt.tables.table import Table


def resize(model: Any, rows: Mapping[Any, int], optimizer: Any = None) -> None:
    """Grows or shrinks tables in place, with their state in the optimizer.

    Old rows keep their weights and state. New rows start as in a fresh table. On any error the
    model is as it was. `fit`, `evaluate` and `predict` go on; a function of your own that was
    traced with a resized table raises, and must be made anew.

    Args:
        model: A built Keras 3 model.
        rows: For each `Embedding`, `EmbeddingBag` or `PartialFC`, or its name, the new number.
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
    singles = list(single_optimizers(optimizer)) if optimizer else []
    if any(getattr(each, "_waiting", None) for each in singles):
        optimizer.build(model.trainable_variables)  # Loaded state has the old shapes.
    changes = [_Resized(layer, size, optimizer) for layer, size in wanted.items()]
    for change in changes:
        change.carry_out()
    keras_private.forget_traces(model)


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
                f"Layer '{layer.name}' is not an Embedding, EmbeddingBag or PartialFC of this "
                "package. For a stock Embedding, call `tso.convert(model)` first."
            )
        if layer in wanted:
            raise ValueError(f"Layer '{layer.name}' was given twice.")
        wanted[layer] = check_integer("rows", size, 1 + isinstance(layer, PartialFC), 2**63 - 1)
    return wanted


class _Resized:
    """The constructor may raise, and changes no value."""

    def __init__(self, layer: Any, size: int, optimizer: Any) -> None:
        self.layer, (self.variable, initializer) = layer, layer._plain_table("resize")
        self.new = self.old = keras_private.tf_variable(self.variable)
        trainers = list(trainers_of(optimizer, self.variable)) if optimizer else []
        if stock := [each for each in trainers if not isinstance(each, SparseOptimizer)]:
            raise ValueError(
                f"Layer '{layer.name}' is trained by a stock {type(stock[0]).__name__}, whose "
                "state cannot be resized. Call `tso.convert(model)` first."
            )
        if size != self.old.shape[0]:
            grows = size > self.old.shape[0]
            self.new = self._new_table(initializer if grows else keras.initializers.Zeros(), size)
            row_state.copy_rows(self.old, self.new)
        # Also at the same size, one may have been left out of an earlier call.
        behind = (each for each in trainers if self._parameter(each).variable is not self.new)
        self.states = [(each, *self._new_state(each)) for each in behind]

    def _parameter(self, optimizer: Any) -> Parameter:
        return optimizer._registry.entries[optimizer._var_key(self.variable)][1]

    def _new_table(self, initializer: Any, size: int) -> tf.Variable:
        old, strategy = self.old, getattr(self.old, "distribute_strategy", None)
        like = {"dtype": old.dtype, "name": self.variable.name, "aggregation": old.aggregation}
        try:
            with strategy.scope() if strategy else tf.device(old.device):
                shape = size, *old.shape[1:]
                return initial_values.new_table(initializer, shape, Table.of(old).devices, like)
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            raise ValueError(
                f"The initializer of layer '{self.layer.name}' cannot make {size} rows. Set its "
                "`embeddings_initializer` or `centers_initializer` to one that can."
            ) from error

    def _new_state(self, optimizer: Any) -> tuple[Parameter, dict[str, Any]]:
        """The resized parameter, and its specs."""
        optimizer._deferring()  # It may raise, which `carry_out` must not.
        old = self._parameter(optimizer)
        new = replace(old, variable=self.new)
        specs = step.state(new, optimizer._make_rule(), optimizer._options())
        create = functools.partial(keras.Variable, trainable=False)
        made = {spec.name: optimizer._new_state(new, spec, create) for spec in specs}
        new = replace(new, state={name: keras_private.tf_variable(made[name]) for name in made})
        row_state.carry_over(old, new, specs)
        return new, {spec.name: spec for spec in specs}

    def carry_out(self) -> None:
        if self.new is not self.old:
            for ledger in ledgers(self.variable):
                ledger.retire()
            Table.of(self.new).l2 = Table.of(self.old).l2
            _replace(self.variable, self.new)
            setattr(self.layer, self.layer._size_name, self.new.shape[0])
            self.layer._declare_table(self.variable)
        for optimizer, parameter, specs in self.states:
            registry = optimizer._registry
            state = registry.state.get(parameter.index, {})
            for name, (_, slot) in state.items():
                _replace(slot, parameter.state[name])
                state[name] = specs[name], slot
            registry.entries[optimizer._var_key(self.variable)] = self.variable, parameter
            registry.converted.resize(parameter.index, parameter.shape)
            deferring = optimizer._deferring()[0] if registry.debtors_of else None
            optimizer._take_over(self.variable, parameter, deferring)


def _replace(variable: Any, new: tf.Variable) -> None:
    """The old memory is freed. A scalar in its place makes every lookup of an old trace raise."""
    old = keras_private.tf_variable(variable)
    keras_private.replace_value(variable, new)
    for part in parts_of(old):
        assign(part, tf.constant(math.nan if part.dtype.is_floating else -1, part.dtype))
