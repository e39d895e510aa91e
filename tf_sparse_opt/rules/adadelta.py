"""Adadelta (Zeiler, 2012)."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Hyper, Rule, Slot
from tf_sparse_opt.rules.idle import Decay, Factors, History, Idle


class Adadelta(Rule):
    """Scales the gradient by the ratio of the root mean squares of recent moves and gradients."""

    kernel = "adadelta"
    slots = (Slot("accum_grad"), Slot("accum_var"))

    class Coefficients(NamedTuple):
        """The scalars of a step. `rho` is the decay of both moving averages."""

        rate: Number
        rho: Number
        one_minus_rho: Number
        epsilon: Number

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        return self.Coefficients(h["learning_rate"], h["rho"], 1 - h["rho"], h["epsilon"])

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        gradients, moves = slots
        gradients = c.rho * gradients + c.one_minus_rho * tf.square(g)
        move = tf.sqrt(moves + c.epsilon) * g / tf.sqrt(gradients + c.epsilon)
        return w - c.rate * move, gradients, c.rho * moves + c.one_minus_rho * tf.square(move)

    def idle(self) -> Idle:
        return AdadeltaIdle()


class AdadeltaIdle(Idle):
    """Adadelta's idle steps: both slots decay by `rho`, and only weight decay moves the weight."""

    kernel = "adadelta"
    roles = {"u": "accum_grad", "mean": "accum_var"}  # noqa: RUF012
    #: The fractions that are kept of the weight and of each slot.
    start = (1.0, 1.0)

    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        return [decay(history[0]), c.rho * history[1]]

    def factors(self, history: History) -> Factors:
        return Factors(history[0], u_kept=history[1])
