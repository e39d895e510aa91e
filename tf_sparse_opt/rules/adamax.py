"""Adamax (Kingma and Ba, 2015).

The second slot holds the square of the infinity norm, and not the norm itself. That makes the idle
steps the same as Adam's with `beta_2` squared.
"""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.adam import Adam
from tf_sparse_opt.rules.adam_idle import AdamIdle
from tf_sparse_opt.rules.base import Hyper, Rule, Slot


class Adamax(Rule):
    """Divides the moving average of the gradient by a decaying maximum of its magnitude."""

    kernel = "adamax"
    slots = (Slot("m"), Slot("squared_norm"))

    def coefficients(self, h: Hyper, step: Tensor) -> Adam.Coefficients:
        rate = h["learning_rate"] / (1 - h["beta_1"] ** step)
        return Adam.Coefficients(rate, 1 - h["beta_1"], 1 - h["beta_2"] ** 2, h["epsilon"])

    def update(
        self, c: Adam.Coefficients, w: Tensor, g: Tensor, *slots: Tensor
    ) -> tuple[Tensor, ...]:
        m, v = slots
        m += c.one_minus_beta_1 * (g - m)
        v = tf.maximum(v - c.one_minus_beta_2 * v, tf.square(g))
        return w - c.rate * m / (tf.sqrt(v) + c.epsilon), m, v

    def idle(self) -> AdamIdle:
        return AdamaxIdle()


class AdamaxIdle(AdamIdle):
    """Adamax's idle steps, which are Adam's with `beta_2` squared."""

    beta_2_power = 2

    def __init__(self) -> None:
        super().__init__(amsgrad=False)
        self.roles = {"m": "m", "v": "squared_norm"}
