"""Adagrad with one accumulator per row."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.rules.adagrad import AdagradSignature
from tf_sparse_opt.rules.base import Hyper, Number, Rule, Slot, Tensor
from tf_sparse_opt.rules.idle import Idle, Shrinking


class RowwiseAdagrad(Rule):
    kernel = "rowwise_adagrad"

    class Coefficients(NamedTuple):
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
        return c._replace(rate=c.rate / (tf.sqrt(h) + c.epsilon)), h

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        return (w - c.rate * g,)

    def idle(self) -> Idle:
        return Shrinking()


class RowwiseAdagradSignature(AdagradSignature):
    """Adagrad with one accumulator per row, so that its state is a small part of the table.

        h += mean(g**2)                                 # over the row
        w -= learning_rate * g / (sqrt(h) + epsilon)

    A row is all that lies at one index of axis 0; in a vector, one element.

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        initial_accumulator_value: Where `h` starts.
        epsilon: Keeps the denominator above zero.
        **kwargs: The options of every Keras optimizer, and `idle_rows`, `fused`, `l2` and
            `master_weights`.

    Example:

    >>> w = tf.Variable(tf.ones([2, 2]))
    >>> optimizer = tso.RowwiseAdagrad(0.5, initial_accumulator_value=0.0)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([[1.0, 7.0]]), tf.constant([0]))], [w])
    >>> print(w.numpy().round(4))
    [[0.9 0.3]
     [1.  1. ]]
    """

    def _make_rule(self) -> Rule:
        return RowwiseAdagrad(self.initial_accumulator_value)
