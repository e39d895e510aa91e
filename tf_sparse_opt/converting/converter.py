"""`convert`, which decides on all changes before it makes any, so that an error changes nothing."""

from __future__ import annotations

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


def convert(model: keras.Model, idle_rows: str | None = None) -> keras.Model:
    """Changes a model in place, so that a training step costs only what its batch touches.

    Stock embedding layers read their rows through this package from now on. The compiled optimizer
    and its loss scaler become this package's classes. They stay the same objects, and keep their
    settings and state. `convert` prints what it changed, and why it left the rest.

    - The model's functions for `fit`, `evaluate` and `predict` are traced anew. A `tf.function` of
      your own that was traced earlier raises if it uses the optimizer's state, or a table whose
      idle rows may now be deferred.
    - With `idle_rows="defer"`, every table may be deferred. Otherwise only a table of more than
      2**18 elements may, and only if the fused kernels are installed. Earlier functions go on
      working with all other tables.
    - These are left unchanged: quantized layers; subclasses of `Embedding` that do their own lookup
      or compute `embeddings` themselves; `Adafactor`, `Lamb`, `Muon`, `MultiOptimizer` and
      subclasses of optimizers; and the parts of a `SplitOptimizer`.
    - A second call converts only what is new. A call that raises changes nothing.
    - Outputs and masks stay as they were: a negative id counts from the end of the table, and
      KerasRS's `EmbedReduce` pools id 0 despite `mask_zero`. One thing differs: under XLA, an id
      past the end gives NaN instead of the last row.
    - A table's regularizer is dropped if its factor is zero.
    - With `idle_rows="skip"`, a table's L1 or L2 regularizer covers only the rows that the model's
      last call looked up, each once, in the gradient and in the loss. That lasts through `compile`,
      cloning and saving. It covers all rows if that call made no lookup, or made one in a branch, a
      loop or an inner `tf.function`.

    Args:
        model: A built Keras 3 model.
        idle_rows: What the optimizer does to the rows that have no gradient. `"auto"` gives the
            stock optimizer's results at the least cost. `"skip"` leaves those rows as they are.
            `"defer"` and `"update"` give them the dense optimizer's steps: when they are next
            needed, or at once in a pass over the table. None means `"auto"` for a stock optimizer,
            and keeps the mode of one of this package's.

    Returns:
        The same model.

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
    """One call of `convert`. The constructor plans it and may raise; `carry_out` makes changes."""

    def __init__(self, model: keras.Model, idle_rows: str | None) -> None:
        self.model, self.report, self.asked_mode = model, Report(), idle_rows
        self._choose_layers()
        self._choose_optimizer()
        self._choose_mode()
        self._choose_regularizers()

    def _choose_layers(self) -> None:
        #: `stock_layers` are to be converted. `layers` are the built, unquantized embedding layers
        #: that are this package's after the conversion.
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
        #: The compiled optimizer, without any loss scaler around it. None if there is none.
        self.optimizer: keras.Optimizer = getattr(self.model, "optimizer", None)
        #: The counterpart that `optimizer` is to turn into, if it is to change.
        self.counterpart: SparseOptimizer | None = None
        scaled = type(self.optimizer) in (keras.optimizers.LossScaleOptimizer, LossScaleOptimizer)
        self.scaler: keras.Optimizer | None = self.optimizer if scaled else None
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
                self.counterpart = counterparts.create(self.optimizer)
                name = type(self.counterpart).__name__
                self.report.changed("optimizer", f"tso.{name}, with its settings and state")
            except ValueError as error:
                self.report.left("optimizer", str(error))
        if type(self.scaler) is keras.optimizers.LossScaleOptimizer:
            self.report.changed("loss scaler", "tso.LossScaleOptimizer, with its scale")

    def _choose_mode(self) -> None:
        ours = self.counterpart or self.optimizer
        self.is_ours = isinstance(ours, SparseOptimizer)
        self.mode = self.asked_mode or (ours.idle_rows if self.is_ours else "auto")
        if not self.is_ours:
            if self.asked_mode:
                self.report.left("idle_rows", "it needs a single optimizer that has a counterpart")
            return
        if self.asked_mode == "defer":
            ours._require_closed_form()
        if self.counterpart or self.mode != ours.idle_rows:
            why = "as you asked" if self.asked_mode else "the stock optimizer's results"
            self.report.changed("idle_rows", f'"{self.mode}": {why}')

    def _choose_regularizers(self) -> None:
        #: Each table whose regularizer changes, and whether it is to cover only the batch's rows.
        self.confined: list[tuple[keras.Variable, bool]] = []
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
                if self.asked_mode not in (None, "skip"):
                    self.confined.append((table, False))
                    self.report.changed(name, "penalizes all rows again, at the cost of the table")
            elif not acts_on_rows(regularizer):
                self.report.left(name, f"{_COSTLY}. Use an L1 or L2, or `weight_decay`")
            elif self.asked_mode == "skip":
                self.confined.append((table, True))
                self.report.changed(name, "penalizes only the rows of the batch, also in the loss")
            else:
                remedy = 'Use `weight_decay`, or convert with `idle_rows="skip"`'
                self.report.left(name, f"{_COSTLY}. {remedy}")

    def _may_defer(self, table: keras.Variable) -> bool:
        """Returns whether to prepare a table for deferring, after which earlier traces raise.

        Without the fused kernels, not every earlier trace can be made to raise. So the user must
        then ask for "defer".
        """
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
        if self.counterpart is not None:
            counterparts.turn_into(self.optimizer, self.counterpart)
        if self.is_ours:
            self.optimizer.idle_rows = self.mode
            self._note_tables()
        if type(self.scaler) is keras.optimizers.LossScaleOptimizer:
            counterparts.turn_into_scaler(self.scaler)
        if self.counterpart or self.scaler:
            keras_private.note_optimizer(self.model)
        # Trace anew even if nothing changed here: the conversion of another model may have changed
        # a layer that both use.
        keras_private.forget_traces(self.model)
        self._report_costly_tables()

    def _note_tables(self) -> None:
        """Records in the optimizer which of its variables are the tables of converted layers."""
        variables = self.model.trainable_variables
        if self.optimizer.built:
            variables = keras_private.built_variables(self.optimizer)
        tables = {id(keras_private.embedding_table(layer)) for layer in self.stock_layers}
        self.optimizer._registry.converted.add(variables, tables)

    def _report_costly_tables(self) -> None:
        """Reports the tables that each step still goes through whole, despite the conversion."""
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


def _mixes_rows(table: keras.Variable) -> bool:
    """Returns whether the table has a constraint that cannot be applied to each row alone."""
    shape, dtype = tuple(table.shape), keras_private.tf_variable(table).dtype
    return bool(table.constraint) and not acts_on_slices(table.constraint, shape, dtype, 0)
