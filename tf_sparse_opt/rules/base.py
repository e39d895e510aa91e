"""What a rule is."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.idle import Idle

#: Hyper-parameters by name, in float64. `learning_rate` and `weight_decay` are always there.
Hyper: TypeAlias = Mapping[str, Number]


@dataclass(frozen=True)
class Slot:
    """A piece of state that a rule keeps for each variable."""

    name: str
    per: Literal["element", "row", "variable"] = "element"
    initial: float = 0.0


class Rule(abc.ABC):
    """The maths of an optimizer, as pure functions of whichever elements a step touches.

    Coefficients travel as a `NamedTuple` whose fields are those of the C++ functor, in order.
    """

    slots: tuple[Slot, ...] = ()
    #: The name of the functor in kernels/math/rules.h. Without one, only stock ops run it.
    kernel: str | None = None
    #: Whether `weight_decay` is a term of the rule, in place of Keras's decoupled decay.
    owns_weight_decay = False

    def slot_names(self, per: str) -> list[str]:
        return [slot.name for slot in self.slots if slot.per == per]

    @abc.abstractmethod
    def coefficients(self, h: Hyper, step: Tensor) -> Any:
        """The numbers that `update` needs at `step`, a float64 that counts from 1."""

    def begin_variable(self, c: Any, square_sum: Tensor, *slots: Tensor) -> tuple[Any, ...]:
        """With per-variable slots: the coefficients and slots, given the squared gradient norm."""
        raise NotImplementedError

    def begin_rows(self, c: Any, mean_square: Tensor, slot: Tensor) -> tuple[Any, Tensor]:
        """With a per-row slot: the coefficients and slot, given each row's mean square gradient."""
        raise NotImplementedError

    @abc.abstractmethod
    def update(self, c: Any, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        """The new weights, followed by the new per-element slots."""

    def idle(self) -> Idle | None:
        """The closed form of steps with a zero gradient, if there is one."""
        return None

    def fading(self, c: Any) -> Mapping[str, Number]:
        """The share of each slot that a step keeps, where idle rows lose the rest but stay put."""
        raise NotImplementedError
