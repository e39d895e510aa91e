"""Going back from traced tensors to those from which they are computed. It makes no ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private


def inputs_of(tensor: Tensor) -> list[Tensor]:
    """The inputs of the tensor's op. For a value that a function has captured, the outer tensor."""
    if not tf.is_symbolic_tensor(tensor):
        return []
    if tensor.op.type == "Placeholder":
        captures = getattr(tensor.graph, "captures", ())
        return [outside for outside, inside in captures if inside is tensor]
    return list(tensor.op.inputs)


def outermost(tensor: Tensor) -> Tensor:
    """For a placeholder that stands for a captured tensor, returns that tensor."""
    is_placeholder = tf.is_symbolic_tensor(tensor) and tensor.op.type == "Placeholder"
    outer = inputs_of(tensor) if is_placeholder else []
    return outermost(outer[0]) if outer else tensor


def ancestors(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields these tensors and all that they depend on, if traced, also in called functions."""
    waiting, seen = list(tensors), set()
    while waiting:
        if tf.is_symbolic_tensor(tensor := waiting.pop()) and tensor.ref() not in seen:
            seen.add(tensor.ref())
            yield tensor
            op, index = tensor.op, tensor.value_index
            waiting += inputs_of(tensor)
            functions = [op.get_attr(each.name) for each in op.op_def.attr if "func" in each.type]
            for function in tf.nest.flatten(functions):
                graph = tf_private.function_graph(op, function.name)
                waiting += [] if graph is None else graph.outputs[index : index + 1]


def traced_so_far() -> Iterator[Tensor]:
    """Yields every tensor of the graphs that are being traced."""
    return (tensor for op in _operations() for tensor in op.outputs)


def given_to_variables() -> Iterator[Tensor]:
    """Yields the inputs of every traced op that uses a variable, and so all that is written."""
    for op in _operations():
        if any(tensor.dtype == tf.resource for tensor in op.inputs):
            yield from op.inputs


def _operations() -> Iterator[tf.Operation]:
    return (op for graph in tf_private.traced_graphs() for op in graph.get_operations())
