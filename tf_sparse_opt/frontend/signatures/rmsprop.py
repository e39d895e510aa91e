"""The constructor and docstring of `RMSprop`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.ranges import FRACTION, POSITIVE
from tf_sparse_opt.frontend.signatures.base import Signature, may_be_nonzero
from tf_sparse_opt.rules.rmsprop import RmsProp


class RMSpropSignature(Signature):
    """RMSprop, at a cost that follows the rows a batch touches.

        v = rho * v + (1 - rho) * g**2                  # or, with `centered`:
        v = rho * (v + (1 - rho) * (g - mean)**2);  mean = rho * mean + (1 - rho) * g
        m = momentum * m + learning_rate * g / sqrt(v + epsilon)
        w -= m

    In `legacy` without momentum, the denominator is `sqrt(v) + epsilon`, as in Keras 2.

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        rho: The decay of `v` and `mean`, in [0, 1].
        momentum: The decay of `m`, in [0, 1]. At 0 the optimizer keeps no `m`.
        epsilon: Keeps the denominator above zero.
        centered: If True, divide by the gradient's standard deviation. If False, divide by its
            root mean square.
        **kwargs: The options that all optimizers share, such as `idle_rows`: see `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> optimizer = tso.RMSprop(0.1, centered=True)
    >>> optimizer.apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.6667 1.    ]
    """

    centered: bool

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._hyperparameter("rho", rho, FRACTION)
        self._hyperparameter("momentum", momentum, FRACTION)
        self._epsilon(epsilon if self._keras_2 else POSITIVE.check("epsilon", epsilon))
        self._constant("centered", centered)
        self._has_momentum = may_be_nonzero(momentum)
        self._check_combination()

    def _make_rule(self) -> RmsProp:
        epsilon_inside = self._has_momentum or not self._keras_2
        return RmsProp(self._has_momentum, self.centered, epsilon_inside)

    def _auto_mode(self) -> str:
        return "skip" if self._keras_2 and self._has_momentum else "auto"

    def _from_stock_slots(self, slots: dict[str, Any]) -> dict[str, Any]:
        if not self.centered:
            return slots
        # Keras keeps the mean square in place of the variance.
        return {**slots, "variance": tf.maximum(slots["variance"] - slots["mg"] ** 2, 0)}
