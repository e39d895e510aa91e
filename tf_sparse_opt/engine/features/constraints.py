"""Constraints: on the touched rows alone where that gives the same result, else on everything."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.protocol import Job
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.engine.update import Feature, Update
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import WHOLE, Region, both_gates, gated
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tables.row_set import chunk_size, visitor_of
from tf_sparse_opt.tables.table import Table

_ELEMENTWISE = frozenset(
    """Abs Add AddV2 Cast Ceil ClipByValue Div DivNoNan Equal Exp Floor Greater GreaterEqual
    Identity IsFinite IsNan Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum
    Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2
    Sigmoid Sign Softplus Sqrt Square SquaredDifference StopGradient Sub Tanh ZerosLike""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset({"All", "Any", "EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum"})
_PLAIN_ARITHMETIC = (
    _ELEMENTWISE | _REDUCTIONS | {"Const", "Fill", "Placeholder", "Select", "Softmax"}
)
#: A constraint that changes a weight by no more than this fraction has only rounded it, or added
#: its epsilon.
_ROUNDING = {tf.float16: 2**-9, tf.bfloat16: 2**-6, tf.float32: 1e-5, tf.float64: 1e-5}


class Constraint(Feature):
    """Applies a variable's constraint after the rule has changed its weights."""

    @staticmethod
    def applies(update: Update) -> bool:
        has_work = update.gradient is not None or update.context.due is not None
        return has_work and update.parameter.constraint is not None

    def collect(self, update: Update) -> None:
        self._mixes = _mixes_slices(update)
        if update.context.due is not None and update.gradient is not None:
            # Keras also constrains in the steps that only accumulate.
            region = WHOLE if self._mixes or update.includes_idle_rows else update.gradient.region
            between = both_gates(update.gate, tf.logical_not(update.context.due))
            update.before_write(region, between)
            _apply(update.parameter, region, between)

    def begin(self, update: Update, gate: Gate) -> None:
        if self._mixes:
            update.before_write(WHOLE, gate)

    def after_write(self, update: Update, region: Region, gate: Gate) -> None:
        if not self._mixes:
            _apply(update.parameter, region, gate)

    def end(self, update: Update, job: Job) -> None:
        if self._mixes:
            _apply(update.parameter, WHOLE, job.gate)

    def close(self, update: Update) -> None:
        if update.parameter.idle_rows == "project":
            _project_idle_rows(update)


def _project_idle_rows(update: Update) -> None:
    """Applies the constraint to every row, unless all rows are known to satisfy it already.

    Keras constrains every row in each step. A projection changes an idle row only the first time,
    or after a write from outside the optimizer, so one pass at those times gives the same result.
    """
    parameter, pending = update.parameter, Table.of(update.parameter.variable).pending
    assert pending is not None and parameter.constraint is not None
    constraint, done = parameter.constraint, pending.backlogs[parameter.copy].projection
    old, wanted = read(done), integer([parameter.projection])
    due = both_gates(update.gate, tf.reduce_any(tf.not_equal(old, wanted)))

    def project(region: Region) -> float:
        rows = region.read(parameter.variable)
        new = tf.cast(constraint(rows), parameter.dtype)
        # A row that satisfies the constraint keeps its bits, so that a resumed run equals an
        # unbroken one.
        is_same = abs(new - rows) <= _ROUNDING[parameter.dtype] * abs(rows)
        region.write(parameter.variable, tf.where(is_same, rows, new))
        return 0.0

    count = tf.cast(due, tf.int64) * integer(parameter.rows)
    visitor_of(count, tf.identity, 0, parameter.rows, chunk_size(None))(project)
    assign(done, gated(due, wanted, old))


def _apply(parameter: Parameter, region: Region, gate: Gate) -> None:
    assert parameter.constraint is not None
    old = region.read(parameter.variable)
    new = tf.cast(parameter.constraint(old), parameter.dtype)
    region.write(parameter.variable, gated(gate, new, old))


def _mixes_slices(update: Update) -> bool:
    """Whether the constraint needs the whole variable, though the step writes only some of it.

    If so, it warns once.
    """
    p, axis = update.parameter, update.axis
    if p.constraint is None or axis is None or update.includes_idle_rows:
        return False
    constraint = p.constraint

    def examine() -> tuple[object, bool]:
        mixes = not acts_on_slices(constraint, p.shape, p.dtype, axis)
        if mixes:
            kind = ("row", "column")[axis]
            warnings.warn(
                f"The constraint of variable '{p.name}' does not act on each {kind} alone, so "
                f"every step applies it to the whole variable. One that does, such as "
                f"`MaxNorm(axis={1 - axis})`, costs only the {kind}s of the batch.",
                stacklevel=2,
            )
        return constraint, mixes  # Keeping the constraint keeps its `id` from being reused.

    return Table.of(p.variable).remember((id(constraint), axis), examine)[1]


def acts_on_slices(
    constraint: Callable[[Tensor], Tensor], shape: tuple[int, ...], dtype: tf.DType, axis: int
) -> bool:
    """Whether the constraint treats each row (`axis` 0) or column (1) alike and on its own.

    The answer comes from the ops that the constraint traces to, so it holds for users' own
    functions too. An op that is not known to keep slices apart counts as mixing them.
    """
    graph = _traced(constraint, [None if i == axis else n for i, n in enumerate(shape)], dtype)
    if graph is None:
        return False
    derived = {graph.inputs[0].op}
    for op in graph.get_operations():
        if any(tensor.op in derived for tensor in op.inputs):
            if not _keeps_slices_apart(op, derived, axis, len(shape)):
                return False
            derived.add(op)
    return graph.outputs[0].op in derived


def is_plain_arithmetic(parameter: Parameter) -> bool:
    """Whether the parameter's constraint has only ops that XLA is known to compile."""
    constraint = parameter.constraint
    assert constraint is not None

    def examine() -> tuple[object, bool]:
        graph, known = _traced(constraint, parameter.shape, parameter.dtype), _PLAIN_ARITHMETIC
        return constraint, bool(graph) and all(op.type in known for op in graph.get_operations())

    return Table.of(parameter.variable).remember((id(constraint), "compiles"), examine)[1]


def _traced(
    constraint: Callable[[Tensor], Tensor], shape: Sequence[int | None], dtype: tf.DType
) -> Any:
    """Returns the constraint's graph; None if it needs a fuller shape, or eager values."""
    try:
        with tf.init_scope():
            traced = tf.function(lambda w: constraint(w))
            return traced.get_concrete_function(tf.TensorSpec(shape, dtype)).graph
    except (TypeError, ValueError):
        return None


def _keeps_slices_apart(op: tf.Operation, derived: set[tf.Operation], axis: int, rank: int) -> bool:
    """Whether each slice of an op's result along `axis` depends on only that slice of the weights.

    `derived` holds the earlier ops whose results depend on the weights.
    """
    if op.type in _REDUCTIONS:
        axes = tf.get_static_value(op.inputs[1])
        return axes is not None and op.get_attr("keep_dims") and axis not in axes.reshape(-1) % rank
    if op.type in ("Shape", "Fill"):  # `tf.ones_like` of an unknown size.
        return all(user.type == "Fill" for user in op.outputs[0].consumers()) or op.type == "Fill"
    if op.type == "Softmax":
        return axis != rank - 1
    constants = [tensor.shape for tensor in op.inputs if tensor.op not in derived]
    if op.type == "Select":  # This op broadcasts by rules of its own.
        return not constants
    return op.type in _ELEMENTWISE and all(
        shape.rank is not None and (shape.rank < rank - axis or shape[axis - rank] == 1)
        for shape in constants
    )
