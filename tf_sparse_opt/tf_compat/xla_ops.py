"""The ops that only XLA has. It rests on private TensorFlow names."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from tf_sparse_opt.tf_compat.tf_private import in_saved_model, in_vectorized_map, in_xla


def can_pad() -> bool:
    """Whether `at_full_length` can be used. Exports and vectorised code get no ops of XLA's own."""
    return in_xla() and not (in_saved_model() or in_vectorized_map())


def at_full_length(tensor: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Under XLA, pads an axis whose length depends on values to its bound, with junk."""
    full = gen_xla_ops.xla_remove_dynamic_dimension_size(tensor, axis)
    full.set_shape(tensor.shape)
    return full


def at_length_of(like: tf.Tensor, full: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Under XLA, undoes `at_full_length`: cuts `full` to the length that `like` has."""
    return full[(slice(None),) * axis + (slice(tf.shape(like, tf.int32)[axis]),)]


# TensorFlow gives this op no gradient, but another library may have registered one.
with contextlib.suppress(KeyError):

    @tf.RegisterGradient("XlaRemoveDynamicDimensionSize")
    def _at_full_length_gradient(op: Any, upstream: tf.Tensor) -> tuple[tf.Tensor, None]:
        tensor, axis = op.inputs
        return at_length_of(tensor, upstream, int(tf.get_static_value(axis))), None


def barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Under XLA, returns the same tensors, none of which can be used before all are computed."""
    results = gen_xla_ops.xla_optimization_barrier(tensors)
    for result, tensor in zip(results, tensors, strict=True):
        result.set_shape(tensor.shape)
    return list(results)


# TensorFlow gives the op no gradient, though another library may have.
with contextlib.suppress(KeyError):
    tf.RegisterGradient("XlaOptimizationBarrier")(lambda op, *gradients: gradients)


def sort_by_key(keys: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Under XLA, sorts two vectors by the first."""
    return tuple(gen_xla_ops.xla_key_value_sort(keys, values))


def call_stablehlo(
    module: str, inputs: Sequence[tf.Tensor], like: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Under XLA, calls the module's `main`, whose results have the shapes and dtypes of `like`."""
    return list(
        gen_xla_ops.xla_call_module(
            inputs,
            version=9,
            module=module,
            Sout=[tensor.shape for tensor in like],
            Tout=[tensor.dtype for tensor in like],
            platforms=["CUDA"],
            disabled_checks=["platform"],
        )
    )
