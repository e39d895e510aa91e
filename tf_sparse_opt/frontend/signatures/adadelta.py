"""The constructor and docstring of `Adadelta`."""

from __future__ import annotations

from typing import Any

from tf_sparse_opt.core.ranges import FRACTION, POSITIVE
from tf_sparse_opt.frontend.signatures.base import Signature
from tf_sparse_opt.rules.adadelta import Adadelta


class AdadeltaSignature(Signature):
    """Adadelta, at a cost that follows the rows a batch touches.

        v = rho * v + (1 - rho) * g**2
        d = sqrt(u + epsilon) / sqrt(v + epsilon) * g
        u = rho * u + (1 - rho) * d**2
        w -= learning_rate * d

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        rho: The decay of `v` and `u`, in [0, 1].
        epsilon: Keeps the denominator above zero, and sets the size of the first steps. Above 0.
        **kwargs: The options that all optimizers share, such as `idle_rows`: see `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> optimizer = tso.Adadelta(1.0, epsilon=0.2)
    >>> optimizer.apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [-0.4142  1.    ]
    """

    _is_lazy_in_keras_2 = True
    _paired_slots = ("accum_var",)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.95,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._hyperparameter("rho", rho, FRACTION)
        self._epsilon(epsilon if self._keras_2 else POSITIVE.check("epsilon", epsilon))
        self._check_combination()

    def _make_rule(self) -> Adadelta:
        return Adadelta()
