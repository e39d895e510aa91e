"""Nadam (Dozat, 2016).

It cannot defer. Its bias correction rescales epsilon in every step, and early in training that
makes Adam's closed form of idle steps wrong by 4e-3 at the default betas.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.adam import updated_moments
from tf_sparse_opt.rules.base import Hyper, Rule, Slot

#: After so many steps, the product of the warm-up's factors has settled, or is as good as zero.
_WARM_UP_STEPS = 1000


class Nadam(Rule):
    """Adam with Nesterov momentum, which warms up from about half of `beta_1`."""

    kernel = "nadam"
    slots = (Slot("m"), Slot("v"))

    class Coefficients(NamedTuple):
        """The scalars of a step. `m_share` and `g_share` weigh the momentum and the gradient."""

        rate: Number
        one_minus_beta_1: Number
        one_minus_beta_2: Number
        epsilon: Number
        m_share: Number
        g_share: Number

    def __init__(self, pace: float) -> None:
        """The momentum of step t is `beta_1 * (1 - 0.96**(pace * t) / 2)`."""
        self._base = 0.96**pace

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        beta_1, beta_2 = h["beta_1"], h["beta_2"]
        now, following = (beta_1 * self._warm_up(t) for t in (step, step + 1))
        factors = self._warm_up(np.arange(1.0, _WARM_UP_STEPS + 1))
        products = tf.constant(np.cumprod(factors), tf.float64)
        place = tf.cast(tf.minimum(step, _WARM_UP_STEPS), tf.int64) - 1
        product = beta_1**step * tf.gather(products, place)
        root = tf.sqrt(1 - beta_2**step)
        rate, epsilon = h["learning_rate"] * root, h["epsilon"] * root
        shares = following / (1 - product * following), (1 - now) / (1 - product)
        return self.Coefficients(rate, 1 - beta_1, 1 - beta_2, epsilon, *shares)

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        m, v = updated_moments(c, g, *slots)
        return w - c.rate * (c.m_share * m + c.g_share * g) / (tf.sqrt(v) + c.epsilon), m, v

    def fading(self, c: Coefficients) -> dict[str, Number]:
        return {"m": 1 - c.one_minus_beta_1, "v": 1 - c.one_minus_beta_2}

    def _warm_up(self, step: Tensor) -> Tensor:
        """Returns the fraction of `beta_1` that is the momentum at `step`."""
        return 1 - self._base**step / 2
