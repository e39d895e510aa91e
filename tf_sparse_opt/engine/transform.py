"""What the options do to a gradient and a weight before the rule sees them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.rules.base import Number, Tensor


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


class Transform(NamedTuple):
    """The twin of `Transform` in kernels/elements.h, field for field."""

    #: Undoes loss scaling, and takes the mean of accumulated gradients.
    scale: Number = 1.0
    #: `clipvalue`.
    limit: float = math.inf
    #: The factor by which the gradient is clipped to a norm.
    shrink: Number = 1.0
    l2: float = 0.0
    #: The learning rate times the decoupled weight decay.
    decay: Number = 0.0

    def gradient(self, g: Tensor, w: Tensor | None) -> Tensor:
        g = g if is_fixed_at(self.scale, 1) else g * self.scale
        if self.limit != math.inf:
            g = tf.clip_by_value(g, -self.limit, self.limit)
        g = g if is_fixed_at(self.shrink, 1) else g * self.shrink
        return g + self.l2 * w if self.l2 else g  # type: ignore[operator]

    def weight(self, w: Tensor) -> Tensor:
        return w if is_fixed_at(self.decay, 0) else w - self.decay * w
