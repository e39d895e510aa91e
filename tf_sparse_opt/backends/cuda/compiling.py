"""Running the CUDA kernels outside XLA's compiled steps too, and on tensors of varying length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_opt.checks import at_static_length
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import compiled_calls, ordering, tf_private, xla_ops


def under_xla(function: Callable[..., Any], fixed: Hashable, tensors: Mapping[str, Tensor]) -> Any:
    """Returns `function(fixed, tensors)`, run under XLA, which alone can launch the kernels.

    Unless the caller is being compiled already, the function is compiled on its own. `fixed` holds
    its Python arguments, and is part of the key under which its trace is cached.
    """
    if tf_private.in_xla():
        return function(fixed, dict(tensors))
    specs = tuple((name, _spec(tensor)) for name, tensor in tensors.items())
    # The padding of its results may hold NaN, and XLA has no op for `enable_check_numerics`.
    with ordering.unclustered(), tf_private.without_op_callbacks():
        return _traced(function, fixed, specs)(*tensors.values())


def padded(tensor: Tensor, fill: int | None = None) -> Tensor:
    """Returns the tensor with rows of `fill` added, up to a length that XLA can compile for.

    Outside XLA that is a power of two, so that few lengths are ever compiled. Under XLA, a length
    that depends on values is padded to its bound. A traced tensor of static length is returned as
    it is. Without `fill`, the added rows may hold anything.
    """
    if not tf_private.in_xla():
        return compiled_calls.padded([tensor], [fill or 0])[0]
    if tensor.shape[0] is not None:
        return tensor
    full = xla_ops.at_full_length(tensor) if fill is None else at_static_length(tensor, fill)
    full.set_shape([None, *tensor.shape[1:]])
    return full


def _spec(tensor: Tensor) -> tf.TensorSpec:
    """Returns the spec to trace for. An eager tensor's length is left open, to share one trace."""
    is_open = tf.executing_eagerly() and tensor.shape.rank
    return tf.TensorSpec([None, *tensor.shape[1:]] if is_open else tensor.shape, tensor.dtype)


@functools.cache
def _traced(
    function: Callable[..., Any], fixed: Hashable, specs: tuple[tuple[str, tf.TensorSpec], ...]
) -> Any:
    """Returns the concrete function, compiled by XLA, that `under_xla` calls for these specs."""

    def tso_kernels(*tensors: Tensor) -> Any:
        return function(fixed, {name: x for (name, _), x in zip(specs, tensors, strict=True)})

    with tf.init_scope():
        compiled = tf.function(tso_kernels, jit_compile=True, autograph=False)
        return compiled.get_concrete_function(*(spec for _, spec in specs))
