"""Adagrad (Duchi et al., 2011)."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Hyper, Rule, Slot
from tf_sparse_opt.rules.idle import Idle, Shrinking


def place_epsilon(epsilon: Number, inside: bool) -> tuple[Number, Number]:
    """Returns the terms to add under a square root and after it. One is epsilon, the other 0."""
    return (epsilon, 0.0) if inside else (0.0, epsilon)


def damped_root(x: Tensor, c: Any, inside: bool) -> Tensor:
    """Returns `sqrt(x + epsilon)` if `inside`, else `sqrt(x) + epsilon`. See `place_epsilon`."""
    return tf.sqrt(x + c.inner_epsilon) if inside else tf.sqrt(x) + c.outer_epsilon


class Adagrad(Rule):
    """Divides the gradient by the square root of the sum of all its squares so far.

    Args:
        initial: The value at which that sum starts.
        epsilon_inside: Whether epsilon is added under the square root, or else after it.
    """

    kernel = "adagrad"

    class Coefficients(NamedTuple):
        """The scalars of a step. The two epsilons come from `place_epsilon`."""

        rate: Number
        inner_epsilon: Number
        outer_epsilon: Number

    def __init__(self, initial: float, epsilon_inside: bool) -> None:
        self.slots = (Slot("accumulator", initial=initial),)
        self.epsilon_inside = epsilon_inside

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        epsilons = place_epsilon(h["epsilon"], self.epsilon_inside)
        return self.Coefficients(h["learning_rate"], *epsilons)

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        h = slots[0] + tf.square(g)
        return w - c.rate * g / damped_root(h, c, self.epsilon_inside), h

    def idle(self) -> Idle:
        return Shrinking()
