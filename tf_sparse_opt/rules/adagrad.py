"""Adagrad (Duchi et al., 2011)."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.rules.base import Hyper, Number, Rule, Slot, Tensor
from tf_sparse_opt.rules.idle import Idle, Shrinking
from tf_sparse_opt.rules.signature import NON_NEGATIVE, Signature


def place_epsilon(epsilon: Number, inside: bool) -> tuple[Number, Number]:
    """Epsilon as the pair of terms under the square root and after it."""
    return (epsilon, 0.0) if inside else (0.0, epsilon)


def damped_root(x: Tensor, c: Any, inside: bool) -> Tensor:
    return tf.sqrt(x + c.inner_epsilon) if inside else tf.sqrt(x) + c.outer_epsilon


class Adagrad(Rule):
    kernel = "adagrad"

    class Coefficients(NamedTuple):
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


class AdagradSignature(Signature):
    """Adagrad, at a cost that follows the rows a batch touches.

        h += g**2
        w -= learning_rate * g / sqrt(h + epsilon)      # in `legacy`: / (sqrt(h) + epsilon)

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        initial_accumulator_value: Where `h` starts.
        epsilon: Keeps the denominator above zero.
        **kwargs: The options of every Keras optimizer, and `idle_rows`, `fused`, `l2` and
            `master_weights`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Adagrad(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.9012 1.    ]
    """

    initial_accumulator_value: float

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._setting("initial_accumulator_value", initial_accumulator_value, NON_NEGATIVE)
        self._epsilon(epsilon)
        self._ready()

    def _make_rule(self) -> Rule:
        return Adagrad(self.initial_accumulator_value, epsilon_inside=not self._keras_2)
