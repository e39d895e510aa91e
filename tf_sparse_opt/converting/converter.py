"""`convert`: first decides on every change, and only then makes them."""

from __future__ import annotations

from typing import Any

import keras

from tf_sparse_opt.converting import counterparts, regularizers
from tf_sparse_opt.converting.report import Report
from tf_sparse_opt.engine.idle_rows import is_small, no_closed_form
from tf_sparse_opt.frontend.optimizer import check_idle_rows
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_built_model, table_of, take_over
from tf_sparse_opt.kernels import fused_available
from tf_sparse_opt.layers import Embedding, converted
from tf_sparse_opt.optimizers import LossScaleOptimizer, SplitOptimizer
from tf_sparse_opt.optimizers.base import SparseOptimizer


def convert(model: Any, idle_rows: str | None = None) -> Any:
    """Makes a model's training step cost what its batch touches. Changes it in place.

    Stock embedding layers read through this package from now on. The compiled optimizer and loss
    scaler become this package's, with their settings and state, and an L2 regularizer of a table
    becomes the optimizer's `l2` for that table. It prints what it changed, and what it did not.

    The model's own functions are made anew. Any other that was traced with a large table raises.

    Args:
        model: A built Keras 3 model.
        idle_rows: By default `"auto"`, which gives the results of the stock optimizer; one of this
            package's keeps its mode. `"skip"` lets the rows without a gradient stand still.

    Returns:
        The model.

    Example:

    >>> table = keras.layers.Embedding(1000, 8, name="items")
    >>> model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
    >>> model.compile(keras.optimizers.Adam(), "mse")
    >>> model = tso.convert(model)
    what       changed  how, or why not
    ---------  -------  -------------------------------------
    items      yes      reads only the rows of the batch
    optimizer  yes      tso.Adam, with its settings and state
    idle_rows  yes      "auto": the stock optimizer's results
    """
    require_built_model(model, "convert")
    check_idle_rows(idle_rows)
    with model.distribute_strategy.scope():
        conversion = _Conversion(model, idle_rows)
        conversion.carry_out()
    print(conversion.report)
    return model


class _Conversion:
    """The constructor may raise, and changes nothing."""

    def __init__(self, model: Any, idle_rows: str | None) -> None:
        self.model, self.report, self.mode = model, Report(), idle_rows or "auto"
        self._choose_layers()
        self._choose_optimizer()
        self._choose_regularizers()
        self._choose_mode(idle_rows)

    def _choose_layers(self) -> None:
        #: The layers to convert, and all layers that will then be ours and have a table.
        self.stock_layers, self.layers = [], []
        for layer in keras_private.all_layers(self.model):
            if not isinstance(layer, keras.layers.Embedding):
                continue
            if not isinstance(layer, Embedding):
                if obstacle := converted.obstacle(layer):
                    self.report.left(layer.name, obstacle)
                    continue
                self.stock_layers.append(layer)
                self.report.changed(layer.name, "reads only the rows of the batch")
            if layer.built and not layer.quantization_mode:
                self.layers.append(layer)

    def _choose_optimizer(self) -> None:
        old: Any = getattr(self.model, "optimizer", None)
        self.scaler = None
        if type(old) in (keras.optimizers.LossScaleOptimizer, LossScaleOptimizer):
            self.scaler, old = old, old.inner_optimizer
        #: The optimizer within any loss scaler, and the one of ours that will be there, if any.
        self.old: Any = old
        self.new = old if isinstance(old, SparseOptimizer) else None
        if old is None:
            self.report.left("optimizer", "the model has none. Compile it, and convert again")
        elif isinstance(old, SplitOptimizer):
            if self.stock_layers and old.built:
                self.report.left(
                    "optimizer",
                    "it has split the variables already. Compile with a new SplitOptimizer",
                )
        elif self.new is None:
            try:
                self.new = counterparts.like(old)
                name = type(self.new).__name__
                self.report.changed("optimizer", f"tso.{name}, with its settings and state")
            except ValueError as error:
                self.report.left("optimizer", str(error))
        is_built = old is not None and old.built
        self.variables = (
            keras_private.built_variables(old) if is_built else self.model.trainable_variables
        )
        if type(self.scaler) is keras.optimizers.LossScaleOptimizer:
            self.report.changed("loss scaler", "tso.LossScaleOptimizer, with its scale")

    def _choose_regularizers(self) -> None:
        #: For each layer whose regularizer moves, its `l2`.
        self.l2: dict[Any, float] = {}
        #: The layers whose regularizer moved into an earlier optimizer, and cannot move on.
        self.restored = []
        taken = self.new._registry.current().values() if self.new else ()
        served = {id(parameter.variable) for parameter in taken if parameter.l2}
        optimizer = self.old if isinstance(self.old, SplitOptimizer) else self.new
        for layer in self.layers:
            table, name = keras_private.embedding_table(layer), f"regularizer of {layer.name}"
            l2 = regularizers.wanted_l2(table)
            if l2 == 0:
                if table.regularizer is not None:
                    self.report.changed(name, "dropped, since its factor is zero")
            elif l2 is None:
                self.report.left(
                    name, "only an L2 can move into the optimizer. Use one, or `weight_decay`"
                )
            elif id(keras_private.tf_variable(table)) in served:
                self.l2[layer] = l2
            elif obstacle := regularizers.obstacle(self.model, optimizer, self.variables, table):
                trains = self.old is not None and any(table is each for each in self.variables)
                if trains and table.regularizer is None:
                    self.restored.append(layer)
                    self.report.changed(name, f"is back in the loss, since {obstacle}")
                else:
                    self.report.left(name, obstacle)
            else:
                self.l2[layer] = l2
                self.report.changed(
                    name,
                    f"the optimizer's l2={l2:g} for this table. The reported loss no longer holds "
                    "the penalty. After another `compile`, convert again",
                )

    def _choose_mode(self, asked: str | None) -> None:
        new, l2 = self.new, max(self.l2.values(), default=0.0)
        if new is None:
            if asked:
                self.report.left("idle_rows", "it needs a single optimizer that has a counterpart")
            return
        if asked:
            self.mode, why = asked, "as you asked"
            if asked == "defer":
                new._require_closed_form(l2)
        elif new is not self.old or (
            new.idle_rows == "defer" and no_closed_form(new._make_rule(), new._options(), l2)
        ):
            self.mode, why = "auto", "the stock optimizer's results"
        else:
            self.mode, why = new.idle_rows, ""
        if new is not self.old or self.mode != new.idle_rows:
            self.report.changed("idle_rows", f'"{self.mode}": {why}')

    def _may_defer(self, table: Any) -> bool:
        """Without the kernels, not every function that was traced earlier can be made to raise."""
        return self.mode == "defer" or (fused_available() and not is_small(tuple(table.shape)))

    def carry_out(self) -> None:
        for layer in self.stock_layers:
            converted.convert(layer, self._may_defer)
        for table in map(keras_private.embedding_table, self.layers):
            if table_of(table).keeps_stock_traces and self._may_defer(table):
                take_over(table, defers=True)
        for layer in self.restored:
            regularizers.restore(layer)
        inner = self.old
        if self.new is not None:
            self._set_up(inner := self.new)
        replaced = inner is not self.old
        if self.scaler is not None and (replaced or type(self.scaler) is not LossScaleOptimizer):
            keras_private.replace_optimizer(
                self.model, counterparts.scaler_like(self.scaler, inner)
            )
        elif replaced:
            keras_private.replace_optimizer(self.model, inner)
        # Also if nothing changed: another model's conversion may have changed a shared layer.
        keras_private.forget_traces(self.model)
        self._report_costly_tables()

    def _set_up(self, optimizer: SparseOptimizer) -> None:
        if not self.report.has_changes():
            return
        places, moves = {id(variable): i for i, variable in enumerate(self.variables)}, []
        for layer in self.layers:
            place = places.get(id(keras_private.embedding_table(layer)))
            if place is not None and (layer in self.l2 or layer in self.stock_layers):
                optimizer._registry.converted.add(self.variables, place, self.l2.get(layer, 0.0))
                moves += [(layer, optimizer, place, self.l2[layer])] if layer in self.l2 else []
        optimizer.idle_rows = self.mode
        # Until the first step, layers may still be frozen or unfrozen.
        if self.old.built or moves:
            optimizer.build(self.variables)
        if optimizer is not self.old:
            counterparts.take_state(optimizer, self.old)
        for move in moves:
            regularizers.move(*move)

    def _report_costly_tables(self) -> None:
        if self.new is None:
            return
        for layer in self.layers:
            table = keras_private.embedding_table(layer)
            if table.trainable and (cause := self.new._choice_for(table).cause):
                self.report.left(
                    f"idle rows of {layer.name}",
                    f'each step visits them all: {cause}; or convert with `idle_rows="skip"`',
                )
