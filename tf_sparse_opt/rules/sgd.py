"""Gradient descent, with or without momentum."""

from __future__ import annotations

from typing import Any, NamedTuple

from tf_sparse_opt.rules.base import Hyper, Number, Rule, Slot, Tensor
from tf_sparse_opt.rules.idle import Coasting, Idle, Shrinking
from tf_sparse_opt.rules.signature import FRACTION, Signature, may_be_nonzero


class Sgd(Rule):
    kernel = "sgd"

    class Coefficients(NamedTuple):
        rate: Number

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        return self.Coefficients(h["learning_rate"])

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        return (w - c.rate * g,)

    def idle(self) -> Idle:
        return Shrinking(takes_l2=True)


class Momentum(Rule):
    slots = (Slot("momentum"),)

    class Coefficients(NamedTuple):
        rate: Number
        momentum: Number

    def __init__(self, nesterov: bool) -> None:
        self.nesterov = nesterov
        self.kernel = "nesterov" if nesterov else "momentum"

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        return self.Coefficients(h["learning_rate"], h["momentum"])

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        (m,) = slots
        push = c.rate * g
        m = c.momentum * m - push
        return w + (c.momentum * m - push if self.nesterov else m), m

    def idle(self) -> Idle:
        return Coasting(self, takes_l2=True)


class SGDSignature(Signature):
    """Gradient descent with momentum, at a cost that follows the rows a batch touches.

        m = momentum * m - learning_rate * g
        w += m                                    # or, with `nesterov`:
        w += momentum * m - learning_rate * g

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        momentum: In [0, 1]. At 0 the optimizer keeps no slot.
        nesterov: Whether to use Nesterov's momentum.
        **kwargs: The options of every Keras optimizer, and `idle_rows`, `fused`, `l2` and
            `master_weights`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.SGD(0.25).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy())
    [0.5 1. ]
    """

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
        self._setting("nesterov", nesterov)
        self._has_momentum = may_be_nonzero(momentum)
        self._ready()

    def _make_rule(self) -> Rule:
        return Momentum(self.nesterov) if self._has_momentum else Sgd()
