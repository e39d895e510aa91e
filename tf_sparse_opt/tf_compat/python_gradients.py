"""Giving a traced tensor a gradient that a Python function computes from tensors in its closure.

The function is kept in the tensor's graph, and is freed with it. `tf.custom_gradient` would keep it
for ever, and would call it whether or not that gradient is wanted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import ancestry, tf_private

_GRADIENT = "TsoPythonGradient"


def also_for(source: Tensor, result: Tensor, gradient_of: Callable[[Tensor], Any]) -> Tensor:
    """Returns `result`, which keeps its gradients and gains one with respect to `source`.

    `gradient_of` computes that from the gradient of the result. `source` may be a handle.
    """
    functions = _functions(result.graph)
    functions.append(gradient_of)
    return tf_private.with_gradient(_GRADIENT, str(len(functions) - 1), result, [result, source])


def with_variables_of(graph: tf.Graph, function: Callable[[], Tensor]) -> Tensor:
    """In a gradient function, calls a function that reads variables which `graph` has read.

    The gradient of a branch or a loop is a graph of its own, and cannot capture a variable. It must
    take the handle from the graph of the forward pass.
    """
    if graph is tf.compat.v1.get_default_graph():
        return function()
    traced = tf.function(function, autograph=False).get_concrete_function()
    inside = {id(ancestry.outermost(outer)): inner for outer, inner in graph.captures}
    traced.set_external_captures([inside.get(id(x), x) for x in traced.captured_inputs])
    return traced()


def is_vectorized(upstream: Tensor) -> bool:
    """Whether a gradient may be one of the many that `tape.jacobian` takes at once.

    A tape gives each gradient function a name scope of its own, so `in_vectorized_map` cannot tell.
    """
    scopes = (tensor.op.name for tensor in ancestry.ancestors([upstream]))
    return any(map(tf_private.is_vectorized_scope, scopes))


def _functions(graph: tf.Graph) -> list[Callable[[Tensor], Any]]:
    return tf_private.once_per_graph(__name__, list, graph)


def _gradient(
    about: str, inputs: Sequence[Tensor], wanted: Sequence[bool], result: Tensor, upstream: Tensor
) -> list[Any]:
    upstream, gradient_of = tf.convert_to_tensor(upstream), _functions(result.graph)[int(about)]
    return [upstream, gradient_of(upstream) if wanted[1] else None]


tf_private.register_gradient(_GRADIENT, _gradient)
