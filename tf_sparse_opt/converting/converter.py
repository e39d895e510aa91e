"""`convert`: first decides on every change, and only then makes them."""

from __future__ import annotations

from typing import Any

import keras

from tf_sparse_opt.converting import counterparts
from tf_sparse_opt.converting.report import Report
from tf_sparse_opt.engine.features.constraints import acts_on_slices
from tf_sparse_opt.engine.idle_rows import is_small
from tf_sparse_opt.frontend.optimizer import check_idle_rows
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import (
    RowPenalty,
    acts_on_rows,
    is_zero,
    penalize_rows,
    reads_whole_table,
)
from tf_sparse_opt.keras3.variables import adopt_converted, require_built_model, table_of
from tf_sparse_opt.kernels import fused_available
from tf_sparse_opt.layers import Embedding, converted
from tf_sparse_opt.optimizers import LossScaleOptimizer, SplitOptimizer
from tf_sparse_opt.optimizers.base import SparseOptimizer

_COSTLY = "it makes every step go through the whole table"


def convert(model: Any, idle_rows: str | None = None) -> Any:
    """Makes a model's training step cost what its batch touches. Changes it in place.

    Stock embedding layers read through this package from now on. The compiled optimizer and loss
    scaler become this package's, and stay the same objects, with their settings and state. It
    prints what it changed, and what it did not.

    The model's own functions are made anew. Any other that was traced with a large table raises.

    - It leaves alone quantized layers; subclasses that do their own lookup, or make `embeddings`
      themselves; `Adafactor`, `Lamb`, `Muon`, `MultiOptimizer`, subclasses of optimizers, and the
      parts of a `SplitOptimizer`. A second call changes only what is new, and an error nothing.
    - Outputs and masks stay as they were: an id below zero counts from the end of the table, and
      `EmbedReduce` pools id 0 despite `mask_zero`. Under XLA an id past the end gives NaN, and not
      the last row.
    - A table of up to 2**18 elements is not deferred, so earlier functions go on working with it,
      unless `idle_rows="defer"` or they use the optimizer's state. Without the fused kernels that
      holds for any table.
    - A regularizer of factor zero is dropped. One that `"skip"` confines counts each row of the
      model's last call once, in the gradient and in the loss, and stays so through `compile`,
      clones and saves. It covers all rows if that call made no lookup, or made one in a branch, a
      loop or an inner `tf.function`.

    Args:
        model: A built Keras 3 model.
        idle_rows: By default `"auto"`, which gives the results of the stock optimizer; one of this
            package's keeps its mode. `"skip"` lets the rows without a gradient stand still, and
            confines a table's L1 or L2 regularizer to the rows of the batch.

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
        self.model, self.report, self.asked = model, Report(), idle_rows
        self._choose_layers()
        self._choose_optimizer()
        self._choose_mode()
        self._choose_regularizers()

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
                but = ", except where its `call` uses all of `embeddings`"
                how = "reads only the rows of the batch" + but * converted.also_reads_table(layer)
                self.report.changed(layer.name, how)
            if layer.built and not layer.quantization_mode:
                self.layers.append(layer)

    def _choose_optimizer(self) -> None:
        #: The optimizer within any loss scaler; and what it is to be like, if it is to change.
        self.optimizer: Any = getattr(self.model, "optimizer", None)
        self.fresh: Any = None
        scaled = type(self.optimizer) in (keras.optimizers.LossScaleOptimizer, LossScaleOptimizer)
        self.scaler: Any = self.optimizer if scaled else None
        if self.scaler is not None:
            self.optimizer = self.scaler.inner_optimizer
        if self.optimizer is None:
            self.report.left("optimizer", "the model has none. Compile it, and convert again")
        elif isinstance(self.optimizer, SplitOptimizer):
            if self.stock_layers and self.optimizer.built:
                self.report.left(
                    "optimizer",
                    "it has split the variables already. Compile with a new SplitOptimizer",
                )
        elif not isinstance(self.optimizer, SparseOptimizer):
            try:
                self.fresh = counterparts.like(self.optimizer)
                name = type(self.fresh).__name__
                self.report.changed("optimizer", f"tso.{name}, with its settings and state")
            except ValueError as error:
                self.report.left("optimizer", str(error))
        if type(self.scaler) is keras.optimizers.LossScaleOptimizer:
            self.report.changed("loss scaler", "tso.LossScaleOptimizer, with its scale")

    def _choose_mode(self) -> None:
        ours = self.fresh or self.optimizer
        self.is_ours = isinstance(ours, SparseOptimizer)
        self.mode = self.asked or (ours.idle_rows if self.is_ours else "auto")
        if not self.is_ours:
            if self.asked:
                self.report.left("idle_rows", "it needs a single optimizer that has a counterpart")
            return
        if self.asked == "defer":
            ours._require_closed_form()
        if self.fresh or self.mode != ours.idle_rows:
            why = "as you asked" if self.asked else "the stock optimizer's results"
            self.report.changed("idle_rows", f'"{self.mode}": {why}')

    def _choose_regularizers(self) -> None:
        #: For each table whose regularizer changes, whether it is now for the batch's rows alone.
        self.confined: list[tuple[Any, bool]] = []
        for layer in self.layers:
            table, name = keras_private.embedding_table(layer), f"regularizer of {layer.name}"
            regularizer = table.regularizer
            if layer.lora_enabled and reads_whole_table(layer.lora_embeddings_a.regularizer):
                self.report.left(name, f"with LoRA {_COSTLY}. Use `weight_decay`")
            if regularizer is None or not table.trainable:
                continue
            if is_zero(regularizer):
                self.report.changed(name, "dropped, since its factor is zero")
            elif isinstance(regularizer, RowPenalty):
                if self.asked not in (None, "skip"):
                    self.confined.append((table, False))
                    self.report.changed(name, "penalizes all rows again, at the cost of the table")
            elif not acts_on_rows(regularizer):
                self.report.left(name, f"{_COSTLY}. Use an L1 or L2, or `weight_decay`")
            elif self.asked == "skip":
                self.confined.append((table, True))
                self.report.changed(name, "penalizes only the rows of the batch, also in the loss")
            else:
                remedy = 'Use `weight_decay`, or convert with `idle_rows="skip"`'
                self.report.left(name, f"{_COSTLY}. {remedy}")

    def _may_defer(self, table: Any) -> bool:
        """Without the kernels, not every function that was traced earlier can be made to raise."""
        return self.mode == "defer" or (fused_available() and not is_small(tuple(table.shape)))

    def carry_out(self) -> None:
        for layer in self.stock_layers:
            converted.convert(layer, self._may_defer)
        uses_xla = self.model.compiled and self.model.jit_compile
        if uses_xla and not all(layer.supports_jit for layer in self.stock_layers):
            keras_private.turn_xla_off(self.model)
            self.report.changed("jit_compile", "False, or each number of ids would compile anew")
        for table in map(keras_private.embedding_table, self.layers):
            if table_of(table).state.has_stock_traces and self._may_defer(table):
                adopt_converted(table, defers=True)
        for table, confined in self.confined:
            penalize_rows(table, confined)
        if self.fresh is not None:
            counterparts.turn_into(self.optimizer, self.fresh)
        if self.is_ours:
            self.optimizer.idle_rows = self.mode
            self._note_tables()
        if type(self.scaler) is keras.optimizers.LossScaleOptimizer:
            counterparts.turn_into_scaler(self.scaler)
        if self.fresh or self.scaler:
            keras_private.note_optimizer(self.model)
        # Also if nothing changed: another model's conversion may have changed a shared layer.
        keras_private.forget_traces(self.model)
        self._report_costly_tables()

    def _note_tables(self) -> None:
        optimizer, model = self.optimizer, self.model
        variables = (
            keras_private.built_variables(optimizer)
            if optimizer.built
            else model.trainable_variables
        )
        tables = {id(keras_private.embedding_table(layer)) for layer in self.stock_layers}
        for place, variable in enumerate(variables):
            if id(variable) in tables:
                optimizer._registry.converted.add(variables, place)

    def _report_costly_tables(self) -> None:
        for layer in self.layers if self.is_ours else ():
            table = keras_private.embedding_table(layer)
            cause = table.trainable and self.optimizer._choice_for(table).cause
            if self.mode == "update" and table.trainable and not is_small(tuple(table.shape)):
                cause = 'that is what "update" does. Convert with `idle_rows="auto"`'
            if cause:
                self.report.left(
                    f"idle rows of {layer.name}",
                    f'each step visits them all: {cause}; or convert with `idle_rows="skip"`',
                )
            elif table.trainable and _mixes_rows(table):
                self.report.left(
                    f"constraint of {layer.name}",
                    f"{_COSTLY}. Use one that acts on each row alone, such as `MaxNorm(axis=1)`",
                )


def _mixes_rows(table: Any) -> bool:
    shape, dtype = tuple(table.shape), keras_private.tf_variable(table).dtype
    return bool(table.constraint) and not acts_on_slices(table.constraint, shape, dtype, 0)
