"""The constructor and docstring of `SGD`."""

from __future__ import annotations

from typing import Any

from tf_sparse_opt.core.ranges import FRACTION
from tf_sparse_opt.frontend.signatures.base import Signature, may_be_nonzero
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.sgd import Momentum, Sgd


class SGDSignature(Signature):
    """Gradient descent with momentum, at a cost that follows the rows a batch touches.

        m = momentum * m - learning_rate * g
        w += m                                    # or, with `nesterov`:
        w += momentum * m - learning_rate * g

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        momentum: The decay of `m`, in [0, 1]. At 0 the optimizer keeps no `m`.
        nesterov: Whether to use Nesterov's momentum.
        **kwargs: The options that all optimizers share, such as `idle_rows`: see `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.SGD(0.25).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy())
    [0.5 1. ]
    """

    _is_lazy_in_keras_2 = True
    nesterov: bool

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        nesterov: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._hyperparameter("momentum", momentum, FRACTION)
        self._constant("nesterov", nesterov)
        self._has_momentum = may_be_nonzero(momentum)
        self._check_combination()

    def _make_rule(self) -> Rule:
        return Momentum(self.nesterov) if self._has_momentum else Sgd()
