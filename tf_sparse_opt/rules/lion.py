"""Lion (Chen et al., 2023).

It cannot defer. An idle row moves at the full rate until its momentum rounds to zero, and no closed
form tells at which step that happens.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Hyper, Rule, Slot


class Lion(Rule):
    """Moves each weight a fixed distance, against the sign of a mix of momentum and gradient."""

    kernel = "lion"
    slots = (Slot("momentum"),)

    class Coefficients(NamedTuple):
        """The scalars of a step. `beta_1` mixes the direction, and `beta_2` the momentum."""

        rate: Number
        beta_1: Number
        one_minus_beta_1: Number
        beta_2: Number
        one_minus_beta_2: Number

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        beta_1, beta_2 = h["beta_1"], h["beta_2"]
        return self.Coefficients(h["learning_rate"], beta_1, 1 - beta_1, beta_2, 1 - beta_2)

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        (m,) = slots
        direction = tf.sign(c.beta_1 * m + c.one_minus_beta_1 * g)
        return w - c.rate * direction, c.beta_2 * m + c.one_minus_beta_2 * g
