"""The known reasons why a step costs as much as a whole table, each with its fix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.auditing.findings import Finding
from tf_sparse_opt.auditing.uses import Uses
from tf_sparse_opt.backends import cuda
from tf_sparse_opt.backends.cuda.arguments import Layout
from tf_sparse_opt.converting import counterparts
from tf_sparse_opt.core.slices import ColumnSlices
from tf_sparse_opt.engine import idle_rows
from tf_sparse_opt.engine.features import constraints
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import acts_on_rows, is_zero, reads_whole_table
from tf_sparse_opt.keras3.variables import constraint_of, describe
from tf_sparse_opt.layers import Embedding, converted
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.loss_scale_optimizer import LossScaleOptimizer
from tf_sparse_opt.optimizers.split_optimizer import SplitOptimizer
from tf_sparse_opt.storage import variables
from tf_sparse_opt.tf_compat import origin
from tf_sparse_opt.tf_compat.origin import Origin

_CONVERT = "Call tso.convert(model)."
#: The options with which even Keras's plain SGD goes through every row.
_DENSE_OPTIONS = (
    "momentum",
    "weight_decay",
    "global_clipnorm",
    "clipnorm",
    "use_ema",
    "gradient_accumulation_steps",
)


@dataclass(frozen=True)
class Weight:
    """One weight of the model, and all that the trace showed about it."""

    variable: keras.Variable
    uses: Uses
    #: The embedding layer whose table it is, if any.
    embedding: keras.layers.Embedding | None
    #: The optimizer that the step gives its gradient to, and that gradient. Both are None if the
    #: step does not train it.
    optimizer: keras.Optimizer | None
    gradient: Any

    @property
    def has_stock_layer(self) -> bool:
        return self.embedding is not None and not isinstance(self.embedding, Embedding)

    @property
    def is_convertible(self) -> bool:
        """Whether it is the table of a stock layer that `convert` would change."""
        return self.has_stock_layer and not converted.obstacle(self.embedding)

    @property
    def is_table(self) -> bool:
        """Whether the step looks up rows of it, or it belongs to an embedding layer."""
        looked_up = self.uses.sparse or self.uses.axes or self.embedding is not None
        return bool(looked_up or self.has_sparse_gradient)

    @property
    def has_sparse_gradient(self) -> bool:
        return isinstance(self.gradient, tf.IndexedSlices | ColumnSlices)

    @property
    def is_padded(self) -> bool:
        """Whether a branch or loop has padded its gradient with zeros for all other rows."""
        gradient, shape = self.gradient, tuple(self.variable.shape)
        if isinstance(gradient, tf.IndexedSlices):
            return origin.of_indices(gradient.indices, shape) is Origin.PADDED
        return isinstance(gradient, tf.Tensor) and origin.of_dense(gradient, shape) is Origin.PADDED

    @property
    def axis(self) -> int:
        """The axis along which it is looked up: 0 for rows, and 1 for columns."""
        by_columns = not self.uses.sparse and bool(self.uses.axes & {1, -1})
        return int(by_columns or isinstance(self.gradient, ColumnSlices))

    @property
    def dtype(self) -> tf.DType:
        return keras_private.tf_variable(self.variable).dtype

    @property
    def size(self) -> int:
        """The size of the weight in bytes."""
        return math.prod(self.variable.shape) * self.dtype.size

    def finding(self, cause: str, fix: str) -> Finding:
        """Returns a finding that costs each step the size of the weight."""
        return Finding(self.variable.path, cause, fix, self.size)


def in_model(table: Weight) -> Iterator[Finding]:
    """Yields the findings about a table in the forward and backward passes."""
    trained = table.gradient is not None
    is_dense = trained and not table.has_sparse_gradient
    reads = list(_whole_reads(table, trained, is_dense))
    yield from reads
    if table.is_padded:
        yield table.finding(
            "a lookup in a branch or loop gives every row a gradient",
            "Look the rows up before the tf.cond or the loop, and use them inside it.",
        )
    elif is_dense and not reads:
        yield table.finding("dense gradient", "Pass the IndexedSlices to the optimizer unchanged.")
    if reads_whole_table(table.variable.regularizer) and table.variable.trainable:
        fix = "Use the optimizer's l2 or weight_decay instead."
        can_be_ours = isinstance(table.embedding, Embedding) or table.is_convertible
        if can_be_ours and acts_on_rows(table.variable.regularizer):
            fix = 'Use weight_decay instead, or call tso.convert(model, idle_rows="skip").'
        yield table.finding("regularizer on the whole table", fix)


def _whole_reads(table: Weight, trained: bool, is_dense: bool) -> Iterator[Finding]:
    """Yields the findings about reads of the whole table. `is_dense` describes its gradient."""
    uses, rank = table.uses, len(table.variable.shape)
    # A read of a whole variable copies nothing until a sparse op has touched the variable.
    copied = trained or uses.sparse or uses.cast
    whole = uses.whole - {"Shape"}
    if table.is_convertible and table.variable.regularizer and is_zero(table.variable.regularizer):
        whole -= {"Square", "Abs"}
    if table.has_stock_layer and not uses.sparse and (whole or (uses.axes and copied)):
        fix = _CONVERT if table.is_convertible else "Read its rows with tso.gather."
        yield table.finding("stock Embedding reads the whole table", fix)
        if getattr(table.embedding, "lora_enabled", False):
            return  # The layer itself adds to the whole table.
    elif uses.axes & {0, -rank, None} and copied:
        yield table.finding("the whole table is read before a gather", "Use tso.gather.")
    elif uses.whole and not whole and not uses.axes and copied:
        yield table.finding("the whole table is read for its shape", "Use variable.shape.")

    axes = sorted({axis % rank for axis in uses.axes if axis is not None} - {0})
    if axes and (is_dense or uses.cast):
        effect = "has a dense gradient" if is_dense else "casts the whole table"
        yield table.finding(
            f"gather on axis {axes[0]} {effect}",
            "Keep the classes as rows, as tso.layers.PartialFC does, or use tso.gather and "
            "tso.ColumnSlices.",
        )
    if whole:
        yield table.finding(
            f"tied weights or another use of the whole table ({', '.join(sorted(whole))})",
            "Remove the regularizer, and use the optimizer's weight_decay."
            if table.variable.regularizer is not None and whole <= {"Square", "Abs"}
            else "Read only the rows needed, with tso.gather; for a softmax, use "
            "tso.layers.SampledSoftmax or PartialFC.",
        )


def in_optimizer(table: Weight, model: keras.Model) -> Iterator[Finding]:
    """Yields the findings about a table's update: its loss scaler, constraint and optimizer."""
    optimizer, constraint = table.optimizer, constraint_of(table.variable)
    compiled = optimizer is model.optimizer
    if optimizer is None:
        return
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    inner = optimizer.inner_optimizer if is_scaler else optimizer
    if inner is not optimizer and not isinstance(optimizer, LossScaleOptimizer):
        yield table.finding(
            "stock LossScaleOptimizer makes the gradient dense",
            _CONVERT if compiled else "Wrap the optimizer in tso.LossScaleOptimizer.",
        )
    optimizer = keras_private.member_for(inner, table.variable)
    if isinstance(optimizer, SplitOptimizer):
        optimizer = optimizer._part_for(table.variable)
    shape = tuple(table.variable.shape)
    if constraint and not constraints.acts_on_slices(constraint, shape, table.dtype, table.axis):
        yield table.finding(
            "constraint on the whole table",
            f"Use one that acts on each {('row', 'column')[table.axis]} alone, such as "
            f"MaxNorm(axis={1 - table.axis}).",
        )
    if isinstance(optimizer, SparseOptimizer):
        yield from _in_our_optimizer(table, optimizer, model.jit_compile)
    elif constraint or not _is_plain_sgd(optimizer):
        name = type(optimizer).__name__
        fix = "Use an optimizer of tso, such as tso.Adam."
        if counterparts.class_for(optimizer):
            fix = _CONVERT if compiled and optimizer is inner else f"Use tso.{name}."
        yield table.finding(f"stock optimizer {name} updates the whole table", fix)


def _is_plain_sgd(optimizer: keras.Optimizer) -> bool:
    """Returns whether it is Keras's SGD with no option that makes it go through every row."""
    is_sgd = type(optimizer) is keras.optimizers.SGD
    return is_sgd and not any(getattr(optimizer, name, None) for name in _DENSE_OPTIONS)


def _in_our_optimizer(
    table: Weight, optimizer: SparseOptimizer, jit_compile: bool
) -> Iterator[Finding]:
    """Yields the findings about idle rows that are not deferred, and about missing kernels."""
    cause = optimizer._choice_for(table.variable, table.axis).cause
    if optimizer.idle_rows == "update" and not idle_rows.is_small(tuple(table.variable.shape)):
        fix = 'Use idle_rows="auto" for the same results, or "skip".'
        if idle_rows.no_closed_form(optimizer._make_rule(), optimizer._options()):
            fix = 'Use idle_rows="skip", as in tso.convert(model, idle_rows="skip").'
        yield table.finding('idle_rows="update" visits every row', fix)
    elif cause and not (cause == idle_rows.STOCK_LOOKUP and table.is_convertible):
        reason, _, remedy = cause.replace("`", "").partition(". ")
        yield table.finding(
            f"idle rows cannot be deferred: {reason}", f'{remedy}; or use idle_rows="skip".'
        )
    if missing := _missing_kernels(table, optimizer, jit_compile):
        values = table.gradient.values if table.has_sparse_gradient else table.gradient
        size = (values.shape.num_elements() or 0) * table.dtype.size
        yield Finding(table.variable.path, *missing, size)


def _missing_kernels(
    table: Weight, optimizer: SparseOptimizer, jit_compile: bool
) -> tuple[str, str] | None:
    """Returns the cause and the fix if the step falls back from the fused kernels, else None."""
    if optimizer.fused is False:
        return None
    variable = describe(table.variable).shards()[0].copies()[0].variable
    if variables.is_on_gpu(variable):
        reason = cuda.BACKEND.obstacle(variable, optimizer._make_rule(), insisted=False)
        if variable.shape[0] > Layout.MOST_ROWS:
            reason = f"The CUDA kernels take {Layout.MOST_ROWS:,} rows at most. Shard it."
        return ("the CUDA kernels cannot run", reason) if reason else None
    on_cpu = tf.DeviceSpec.from_string(variable.device).device_type in (None, "CPU")
    if on_cpu and not jit_compile and not kernels.fused_available():
        return "fused kernels are missing", "Install tf_sparse_opt again, with a C++17 compiler."
    return None
