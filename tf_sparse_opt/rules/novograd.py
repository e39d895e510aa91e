"""NovoGrad (Ginsburg et al., 2019)."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Hyper, Rule, Slot
from tf_sparse_opt.rules.idle import Coasting, Idle


class NovoGrad(Rule):
    """Momentum on a gradient that is divided by a moving average of the whole variable's norm.

    The coefficients depend on that norm. So `coefficients` only passes on the hyper-parameters, and
    `begin_variable` computes the coefficients from them.
    """

    kernel = "novograd"
    owns_weight_decay = True

    class Coefficients(NamedTuple):
        """The factors by which the gradient, the weight and the old momentum enter the momentum."""

        gradient_rate: Number
        decay_rate: Number
        beta_1: Number

    def __init__(self, amsgrad: bool) -> None:
        self.slots = (Slot("m"), Slot("v", "variable"), *[Slot("vhat", "variable")] * amsgrad)

    def coefficients(self, h: Hyper, step: Tensor) -> Hyper:
        return h

    def begin_variable(self, c: Hyper, square_sum: Tensor, *slots: Tensor) -> tuple[Any, ...]:
        v, *peak = slots
        # The average starts at the first gradient that is not zero, whenever that comes.
        started = tf.cast(v > 0, tf.float64)
        memory = started * c["beta_2"]
        v = memory * v + (1 - memory) * square_sum
        peak = [tf.maximum(old, v) for old in peak]
        rate = c["learning_rate"] * (1 - started * (c["grad_averaging"] * c["beta_1"]))
        norm = tf.sqrt(peak[0] if peak else v) + c["epsilon"]
        return self.Coefficients(rate / norm, rate * c["weight_decay"], c["beta_1"]), v, *peak

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        m = c.beta_1 * slots[0] - (c.gradient_rate * g + c.decay_rate * w)
        return w + m, m

    def idle(self) -> Idle:
        # With `l2`, every row adds to the gradient's norm, so no step could leave rows out.
        return Coasting(self.kernel, self.update, "m", takes_l2=False)
