"""Closed forms for any number of steps with a zero gradient, for `idle_rows="defer"`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_sparse_opt.core.types import Tensor

#: The most steps that a row is ever behind, plus one.
HORIZON = 1024


class Idle(abc.ABC):
    """What idle steps do under one rule.

    A *history* is a few float64 numbers that sum up a run of idle steps, whatever their learning
    rates. The engine keeps one for each step at which a row may have stopped. From it come the
    *factors*, which are the fields of the C++ functor in kernels/math/idle_rules.h, in order.
    """

    kernel: str | None = None
    #: The slots that idle steps read or change.
    slots: tuple[str, ...] = ()
    #: The history of no steps.
    start: tuple[float, ...]
    #: Whether the form still holds when `l2 * w` stands in for the zero gradient.
    takes_l2 = False

    @abc.abstractmethod
    def advance(
        self, history: Sequence[Tensor], c: Any, decay: Callable[[Tensor], Tensor], l2: float
    ) -> Sequence[Tensor]:
        """The history after one more idle step. `decay` applies decoupled weight decay."""

    def factors(self, history: Sequence[Tensor]) -> Sequence[Tensor]:
        return history

    @abc.abstractmethod
    def catch_up(self, factors: Sequence[Tensor], w: Tensor, *slots: Tensor) -> Sequence[Tensor]:
        """The weights and slots after the steps that the factors stand for."""

    def objection(self, fixed: Mapping[str, float | None]) -> str | None:
        """Why the form does not hold for these hyper-parameters (None where not fixed), if so."""
        return None


class Shrinking(Idle):
    """Only weight decay acts, and under plain gradient descent `l2`."""

    kernel, start = "shrinking", (1.0,)

    def __init__(self, takes_l2: bool = False) -> None:
        self.takes_l2 = takes_l2

    def advance(
        self, history: Sequence[Tensor], c: Any, decay: Callable[[Tensor], Tensor], l2: float
    ) -> Sequence[Tensor]:
        (kept,) = history
        return [decay(kept) - c.rate * l2 * kept if l2 else decay(kept)]

    def catch_up(self, factors: Sequence[Tensor], w: Tensor, *slots: Tensor) -> Sequence[Tensor]:
        return [factors[0] * w]


class Coasting(Idle):
    """An idle step is linear in the weight and one slot.

    So the history is what the rule itself makes of the two starts (1, 0) and (0, 1).
    """

    kernel, start = "coasting", (1.0, 0.0, 0.0, 1.0)

    def __init__(self, update: Callable[..., Sequence[Tensor]], slot: str, takes_l2: bool) -> None:
        self.update, self.slots, self.takes_l2 = update, (slot,), takes_l2

    def advance(
        self, history: Sequence[Tensor], c: Any, decay: Callable[[Tensor], Tensor], l2: float
    ) -> Sequence[Tensor]:
        starts = history[:2], history[2:]
        return [x for w, m in starts for x in self.update(c, decay(w), l2 * w, m)]

    def catch_up(self, factors: Sequence[Tensor], w: Tensor, *slots: Tensor) -> Sequence[Tensor]:
        w_from_w, m_from_w, w_from_m, m_from_m = factors
        return [w_from_w * w + w_from_m * slots[0], m_from_w * w + m_from_m * slots[0]]
