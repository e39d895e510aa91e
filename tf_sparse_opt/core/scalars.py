"""Arithmetic on a step's scalars, which makes no op for those that are plain Python floats."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor


def integer(value: int | list[int], dtype: tf.DType = tf.int64) -> Tensor:
    """Returns a constant tensor of integers that need not fit int32.

    A bare Python int is not safe, since TensorFlow's NumPy modes take it for an int32.
    """
    return tf.constant(np.array(value, dtype.as_numpy_dtype))


def is_fixed_at(number: Number, value: float) -> bool:
    """Whether the number is a Python float equal to `value`. A tensor never is."""
    return isinstance(number, float) and number == value


def times(first: Number, second: Number) -> Number:
    """Returns the product, and makes no op if either factor is the Python float 0 or 1."""
    for factor, other in ((first, second), (second, first)):
        if is_fixed_at(factor, 1):
            return other
        if is_fixed_at(factor, 0):
            return 0.0
    return first * second


def cast_fields(numbers: Any, dtype: tf.DType) -> Any:
    """Returns a named tuple with its tensors cast to `dtype`, and its Python floats unchanged."""
    return type(numbers)(*(x if isinstance(x, float) else tf.cast(x, dtype) for x in numbers))


def identities(numbers: Iterable[Number | None]) -> Hashable:
    """Returns a cache key that compares plain numbers by value, and tensors by identity."""
    return tuple(x.ref() if tf.is_tensor(x) else x for x in numbers)  # type: ignore[union-attr]
