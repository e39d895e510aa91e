"""Adagrad with one accumulator per row."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Hyper, Rule, Slot
from tf_sparse_opt.rules.idle import Idle, Shrinking


class RowwiseAdagrad(Rule):
    """Adagrad whose accumulator sums the mean square of each row's gradient, from `initial`."""

    kernel = "rowwise_adagrad"

    class Coefficients(NamedTuple):
        """The scalars of a step. `begin_rows` replaces `rate` by a rate for each row."""

        rate: Number
        epsilon: Number

    def __init__(self, initial: float) -> None:
        self.slots = (Slot("accumulator", per="row", initial=initial),)

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        return self.Coefficients(h["learning_rate"], h["epsilon"])

    def begin_rows(
        self, c: Coefficients, mean_square: Tensor, slot: Tensor
    ) -> tuple[Coefficients, Tensor]:
        h = slot + mean_square
        # With an epsilon of 0, a row whose gradients have all been zero stays as it is.
        return c._replace(rate=tf.math.divide_no_nan(c.rate, tf.sqrt(h) + c.epsilon)), h

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        return (w - c.rate * g,)

    def idle(self) -> Idle:
        return Shrinking()
