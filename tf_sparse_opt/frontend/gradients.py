"""Checks the type and static shape of a user's gradient, and converts it for the engine."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.bags import SpreadSlices
from tf_sparse_opt.core.slices import ColumnSlices, PooledSlices, RawGradient, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter


def to_engine_gradient(gradient: Any, parameter: Parameter) -> RawGradient:
    """Returns a gradient as a dense tensor, `Slices` or `PooledSlices`.

    Raises if its type or static shape cannot fit the variable. The step checks the indices later.
    """
    subject = f"The gradient of variable '{parameter.name}' of shape {list(parameter.shape)}"
    if isinstance(gradient, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(
            f"{subject} must be a tensor, IndexedSlices or ColumnSlices. "
            f"Received: {type(gradient).__name__}"
        )
    if not isinstance(gradient, tf.IndexedSlices | ColumnSlices):
        values = _as_floats(gradient, parameter)
        if not values.shape.is_compatible_with(parameter.shape):
            raise ValueError(f"{subject} must have that shape. Received: {values.shape}")
        return values

    axis = int(isinstance(gradient, ColumnSlices))
    if not (len(parameter.shape) == 2 if axis else parameter.shape):
        needed = "a matrix" if axis else "a variable with at least one axis"
        raise ValueError(f"{subject} is {type(gradient).__name__}, which needs {needed}.")
    dense_shape = getattr(gradient, "dense_shape", None)
    claimed = tf.get_static_value(dense_shape) if tf.is_tensor(dense_shape) else dense_shape
    if claimed is not None and tuple(claimed) != parameter.shape:
        raise ValueError(f"{subject} has dense_shape={[int(size) for size in claimed]}.")

    if isinstance(gradient, SpreadSlices) and gradient.dtype == parameter.dtype:
        return PooledSlices(gradient.spread, gradient.indices)
    values = _as_floats(gradient.values, parameter)
    indices = tf.convert_to_tensor(gradient.indices)
    if indices.shape.num_elements() == 0:
        indices = tf.cast(indices, tf.int64)  # An empty list converts to floats.
    if indices.dtype not in (tf.int32, tf.int64):
        raise TypeError(f"{subject} needs int32 or int64 indices. Received: {indices.dtype.name}")
    if indices.shape.rank not in (None, 1):
        raise ValueError(f"{subject} needs a vector of indices. Received shape {indices.shape}")
    expected: list[int | None] = list(parameter.shape)
    expected[axis] = indices.shape.num_elements()
    if not values.shape.is_compatible_with(expected):
        raise ValueError(f"{subject} needs values of shape {expected}. Received: {values.shape}")
    return Slices(values, indices, axis)


def _as_floats(values: Any, parameter: Parameter) -> Tensor:
    """Returns the values in the variable's dtype if they have it, else in its compute dtype."""
    values = tf.convert_to_tensor(values, dtype_hint=parameter.compute_dtype)
    return values if values.dtype == parameter.dtype else tf.cast(values, parameter.compute_dtype)
