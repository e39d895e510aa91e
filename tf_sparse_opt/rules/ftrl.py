"""Follow the regularized leader (McMahan et al., 2013)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Hyper, Rule, Slot
from tf_sparse_opt.rules.idle import Decay, Factors, History, Idle


class Ftrl(Rule):
    """Computes each weight anew from a sum of its gradients and a sum of their squares.

    Args:
        initial: The value at which the sum of squares starts.
        square_root: Whether `learning_rate_power` is -0.5, so that a square root can replace a
            power.
    """

    class Coefficients(NamedTuple):
        """The scalars of a step. `ridge` joins the L2 strength and `beta` in one term."""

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

    def idle(self) -> Idle:
        return FtrlIdle()


class FtrlIdle(Idle):
    """FTRL's idle steps. Each computes the weight from unchanged slots, so only the last counts."""

    kernel = "ftrl"
    roles = {"m": "linear", "v": "accumulator"}  # noqa: RUF012
    #: The fraction of the weight that is kept; then the last step's inverse rate, ridge and l1.
    start = (1.0, 0.0, 1.0, 0.0)

    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        zeros = tf.zeros_like(history[0])
        return [zeros + number for number in (0.0, c.inverse_rate, c.ridge, c.l1)]

    def factors(self, history: History) -> Factors:
        kept, inverse_rate, ridge, l1 = history
        return Factors(kept, 1 - kept, inverse_rate, 0.0, inverse_rate, ridge, threshold=l1)

    def objection(self, fixed: Mapping[str, float | None]) -> str | None:
        if fixed["learning_rate_power"] != -0.5 or fixed["l2_shrinkage_regularization_strength"]:
            return "its closed form needs `learning_rate_power=-0.5`, and no L2 shrinkage"
        terms = ("initial_accumulator_value", "l2_regularization_strength", "beta")
        if not any(fixed[name] for name in terms):
            return "its closed form needs an `initial_accumulator_value` above 0"
        return None
