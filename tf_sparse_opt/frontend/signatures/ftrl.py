"""The constructor and docstring of `Ftrl`."""

from __future__ import annotations

from typing import Any

from tf_sparse_opt.core.ranges import NON_NEGATIVE, NON_POSITIVE
from tf_sparse_opt.frontend.signatures.base import Signature
from tf_sparse_opt.rules.ftrl import Ftrl


class FtrlSignature(Signature):
    """FTRL-Proximal, at a cost that follows the rows a batch touches.

        z += g + 2 * shrinkage * w - ((n + g**2)**p - n**p) / learning_rate * w
        n += g**2
        w = (clip(z, -l1, l1) - z) / ((n**p + beta) / learning_rate + 2 * ridge)

    As in Keras 3, the first step sets the rows without a gradient to 0. In `legacy` and with
    `idle_rows="skip"`, a row keeps its initial value until it first has a gradient.

    Args:
        learning_rate: A number above 0, a schedule, or a callable without arguments.
        learning_rate_power: `-p` in the formula; at most 0. At 0 the rate does not adapt.
        initial_accumulator_value: The first value of `n`.
        l1_regularization_strength: `l1` in the formula; at least 0. A weight is exactly 0 while
            its `z` is within `l1` of 0.
        l2_regularization_strength: `ridge` in the formula; at least 0.
        l2_shrinkage_regularization_strength: `shrinkage` in the formula; at least 0.
        beta: At least 0. A larger value makes the first steps smaller.
        **kwargs: The options that all optimizers share, such as `idle_rows`: see `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Ftrl(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(3))
    [0.745 0.   ]
    """

    _is_lazy_in_keras_2 = True
    initial_accumulator_value: float
    _paired_slots = ("linear",)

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
        self._constant("initial_accumulator_value", initial_accumulator_value, NON_NEGATIVE)
        self._hyperparameter("l1_regularization_strength", l1_regularization_strength, NON_NEGATIVE)
        self._hyperparameter("l2_regularization_strength", l2_regularization_strength, NON_NEGATIVE)
        shrinkage = l2_shrinkage_regularization_strength
        self._constant("l2_shrinkage_regularization_strength", shrinkage, NON_NEGATIVE)
        self._hyperparameter("beta", beta, NON_NEGATIVE)
        self._check_combination()

    def _make_rule(self) -> Ftrl:
        return Ftrl(self.initial_accumulator_value, self._fixed("learning_rate_power") == -0.5)
