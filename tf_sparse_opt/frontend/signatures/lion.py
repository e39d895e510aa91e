"""The constructor and docstring of `Lion`."""

from __future__ import annotations

from typing import Any

from tf_sparse_opt.core.ranges import FRACTION
from tf_sparse_opt.frontend.signatures.base import Signature
from tf_sparse_opt.rules.lion import Lion


class LionSignature(Signature):
    """Lion. A step visits every row of a table, unless you pass `idle_rows="skip"`.

        w -= learning_rate * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        beta_1: The weight of `m`, against `g`, in the direction of a step; in [0, 1].
        beta_2: The decay of `m`, in [0, 1].
        **kwargs: The options that all optimizers share, such as `idle_rows`: see `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Lion(0.25).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.75 1.  ]
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.99,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._hyperparameter("beta_1", beta_1, FRACTION)
        self._hyperparameter("beta_2", beta_2, FRACTION)
        self._check_combination()

    def _make_rule(self) -> Lion:
        return Lion()
