"""Follow the regularized leader (McMahan et al., 2013)."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.rules.base import Hyper, Number, Rule, Slot, Tensor
from tf_sparse_opt.rules.signature import NON_NEGATIVE, NON_POSITIVE, Signature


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
        self.slots = (Slot("accumulator", initial=initial), Slot("linear", paired=True))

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


class FtrlSignature(Signature):
    """FTRL-Proximal, at a cost that follows the rows a batch touches.

    With `p = -learning_rate_power`, and `l1`, `ridge` and `shrinkage` the three strengths:

        z += g + 2 * shrinkage * w - ((n + g**2)**p - n**p) / learning_rate * w
        n += g**2
        w = (clip(z, -l1, l1) - z) / ((n**p + beta) / learning_rate + 2 * ridge)

    A row keeps its initial value until it first has a gradient.

    Args:
        learning_rate: A number above 0, a schedule, or a callable without arguments.
        learning_rate_power: At most 0; at 0 the rate does not adapt.
        initial_accumulator_value: Where `n` starts.
        l1_regularization_strength: At least 0.
        l2_regularization_strength: At least 0.
        l2_shrinkage_regularization_strength: At least 0.
        beta: At least 0.
        **kwargs: The options of every Keras optimizer, and `idle_rows`, `fused`, `l2` and
            `master_weights`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Ftrl(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(3))
    [0.745 1.   ]
    """

    initial_accumulator_value: float

    def __init__(
        self,
        learning_rate: Any = 0.001,
        learning_rate_power: Any = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Any = 0.0,
        l2_regularization_strength: Any = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: Any = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._hyperparameter("learning_rate_power", learning_rate_power, NON_POSITIVE)
        self._setting("initial_accumulator_value", initial_accumulator_value, NON_NEGATIVE)
        self._hyperparameter("l1_regularization_strength", l1_regularization_strength, NON_NEGATIVE)
        self._hyperparameter("l2_regularization_strength", l2_regularization_strength, NON_NEGATIVE)
        shrinkage = l2_shrinkage_regularization_strength
        self._setting("l2_shrinkage_regularization_strength", shrinkage, NON_NEGATIVE)
        self._hyperparameter("beta", beta, NON_NEGATIVE)
        self._ready()

    def _make_rule(self) -> Rule:
        return Ftrl(self.initial_accumulator_value, self._fixed("learning_rate_power") == -0.5)
