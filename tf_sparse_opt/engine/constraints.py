"""Constraints: on the touched rows alone where that gives the same result, else on everything."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_opt.engine.parameter import Parameter
from tf_sparse_opt.engine.regions import Gate, Region, gated
from tf_sparse_opt.rules.base import Tensor

_ELEMENTWISE = frozenset(
    """Abs Add AddV2 Cast Ceil ClipByValue Div DivNoNan Equal Exp Floor Greater GreaterEqual
    Identity IsFinite IsNan Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum
    Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2
    Sigmoid Sign Softplus Sqrt Square SquaredDifference StopGradient Sub Tanh ZerosLike""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset({"All", "Any", "EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum"})


def acts_on_slices(
    constraint: Callable[[Tensor], Tensor], shape: tuple[int, ...], dtype: tf.DType, axis: int
) -> bool:
    """Whether the constraint treats each index of `axis` alike and on its own.

    The answer comes from the ops that it traces to, so it holds for users' own functions too. An
    op that is not known to keep slices apart counts as mixing them.
    """
    spec = tf.TensorSpec([None if i == axis else size for i, size in enumerate(shape)], dtype)
    try:
        with tf.init_scope():
            graph = tf.function(lambda w: constraint(w)).get_concrete_function(spec).graph
    except (TypeError, ValueError):
        return False  # It needs the full shape, or values.
    derived = {graph.inputs[0].op}
    for op in graph.get_operations():
        if any(tensor.op in derived for tensor in op.inputs):
            if not _keeps_slices_apart(op, derived, axis, len(shape)):
                return False
            derived.add(op)
    return graph.outputs[0].op in derived


def _keeps_slices_apart(op: Any, derived: set[Any], axis: int, rank: int) -> bool:
    if op.type in _REDUCTIONS:
        axes = tf.get_static_value(op.inputs[1])
        return axes is not None and op.get_attr("keep_dims") and axis not in axes.reshape(-1) % rank
    if op.type in ("Shape", "Fill"):  # `tf.ones_like` of an unknown size.
        return all(user.type == "Fill" for user in op.outputs[0].consumers()) or op.type == "Fill"
    if op.type == "Softmax":
        return axis != rank - 1
    constants = [tensor.shape for tensor in op.inputs if tensor.op not in derived]
    if op.type == "Select":  # It broadcasts by rules of its own.
        return not constants
    return op.type in _ELEMENTWISE and all(
        shape.rank is not None and (shape.rank < rank - axis or shape[axis - rank] == 1)
        for shape in constants
    )


def apply(parameter: Parameter, region: Region, gate: Gate) -> None:
    if parameter.constraint is not None:
        old = region.read(parameter.variable)
        new = tf.cast(parameter.constraint(old), parameter.dtype)
        region.write(parameter.variable, gated(gate, new, old))
