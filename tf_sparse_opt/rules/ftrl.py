"""Follow the regularized leader (McMahan et al., 2013)."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Hyper, Rule, Slot


class Ftrl(Rule):
    class Coefficients(NamedTuple):
        inverse_rate: Number
        power: Number
        l1: Number
        ridge: Number
        shrinkage: Number

    def __init__(self, initial: float, square_root: bool) -> None:
        self.square_root = square_root
        self.kernel = "ftrl" if square_root else "ftrl_power"
        self.slots = (Slot("accumulator", initial=initial), Slot("linear"))

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        return self.Coefficients(
            inverse_rate=1 / h["learning_rate"],
            power=-h["learning_rate_power"],
            l1=h["l1_regularization_strength"],
            ridge=2 * h["l2_regularization_strength"] + h["beta"] / h["learning_rate"],
            shrinkage=2 * h["l2_shrinkage_regularization_strength"],
        )

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        old_n, z = slots
        n = old_n + tf.square(g)
        old_root, root = (tf.sqrt(x) if self.square_root else x**c.power for x in (old_n, n))
        z += g + c.shrinkage * w - (root - old_root) * c.inverse_rate * w
        excess = tf.maximum(tf.minimum(z, c.l1), -c.l1) - z
        return tf.math.divide_no_nan(excess, root * c.inverse_rate + c.ridge), n, z
