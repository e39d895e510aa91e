"""Adam (Kingma and Ba, 2015) and AMSGrad (Reddi et al., 2018)."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.adam_idle import AdamIdle
from tf_sparse_opt.rules.base import Hyper, Rule, Slot


def updated_moments(c: Any, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the moving averages of the gradient and of its square, after taking in `g`."""
    return m + c.one_minus_beta_1 * (g - m), v + c.one_minus_beta_2 * (tf.square(g) - v)


class Adam(Rule):
    """Divides the moving average of the gradient by the root of that of its square.

    With `amsgrad`, the divisor uses the largest value that the second average has had.
    """

    class Coefficients(NamedTuple):
        """The scalars of a step. `rate` is the learning rate times the bias correction."""

        rate: Number
        one_minus_beta_1: Number
        one_minus_beta_2: Number
        epsilon: Number

    def __init__(self, amsgrad: bool) -> None:
        self.amsgrad = amsgrad
        self.kernel = "amsgrad" if amsgrad else "adam"
        self.slots = (Slot("m"), Slot("v"), *[Slot("vhat")] * amsgrad)

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        beta_1, beta_2 = h["beta_1"], h["beta_2"]
        rate = h["learning_rate"] * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
        return self.Coefficients(rate, 1 - beta_1, 1 - beta_2, h["epsilon"])

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        m, v, *peak = slots
        m, v = updated_moments(c, g, m, v)
        peak = [tf.maximum(peak[0], v)] if self.amsgrad else []
        return w - c.rate * m / (tf.sqrt(peak[0] if peak else v) + c.epsilon), m, v, *peak

    def idle(self) -> AdamIdle:
        return AdamIdle(self.amsgrad)
