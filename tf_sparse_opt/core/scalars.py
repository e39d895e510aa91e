"""Arithmetic on a step's scalars, which makes no op for those that are fixed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor


def integer(value: int | list[int], dtype: tf.DType = tf.int64) -> Tensor:
    """A constant that may not fit int32, which TensorFlow's NumPy modes take any Python int for."""
    return tf.constant(np.array(value, dtype.as_numpy_dtype))


def is_fixed_at(number: Number, value: float) -> bool:
    return isinstance(number, float) and number == value


def times(first: Number, second: Number) -> Number:
    """The product, without an op where a fixed 0 or 1 settles it."""
    for factor, other in ((first, second), (second, first)):
        if is_fixed_at(factor, 1):
            return other
        if is_fixed_at(factor, 0):
            return 0.0
    return first * second


def cast_fields(numbers: Any, dtype: tf.DType) -> Any:
    """A named tuple of float64 numbers, ready for arithmetic in `dtype`."""
    return type(numbers)(*(x if isinstance(x, float) else tf.cast(x, dtype) for x in numbers))


def identities(numbers: Iterable[Number | None]) -> Hashable:
    """Equal for equal plain numbers and the very same tensors."""
    return tuple(x.ref() if tf.is_tensor(x) else x for x in numbers)  # type: ignore[union-attr]
