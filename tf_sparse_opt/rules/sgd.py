"""Gradient descent, with or without momentum."""

from __future__ import annotations

from typing import NamedTuple

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Hyper, Rule, Slot
from tf_sparse_opt.rules.idle import Coasting, Idle, Shrinking


class Sgd(Rule):
    """Plain gradient descent, which has no slots."""

    kernel = "sgd"

    class Coefficients(NamedTuple):
        """The learning rate of a step."""

        rate: Number

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        return self.Coefficients(h["learning_rate"])

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        return (w - c.rate * g,)

    def idle(self) -> Idle:
        return Shrinking(takes_l2=True)


class Momentum(Rule):
    """Gradient descent with classical or Nesterov momentum."""

    kernel: str
    slots = (Slot("momentum"),)

    class Coefficients(NamedTuple):
        """The learning rate of a step, and the fraction of the momentum that it keeps."""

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
        return Coasting(self.kernel, self.update, "momentum", takes_l2=True)
