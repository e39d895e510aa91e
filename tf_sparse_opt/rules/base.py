"""The interface that every rule implements."""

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
    """The description of a slot that a rule keeps for each variable."""

    name: str
    #: Whether the slot holds one number for each element, for each row, or for the whole variable.
    per: Literal["element", "row", "variable"] = "element"
    initial: float = 0.0


class Rule(abc.ABC):
    """The maths of an optimizer, as pure functions of whichever elements a step touches.

    In the methods, `h` holds the hyper-parameters, `w` the weights and `g` their gradient. `c`
    holds the *coefficients*: the scalars that the formula needs in this step. They are a
    `NamedTuple` whose fields are those of the rule's C++ functor, in order.
    """

    slots: tuple[Slot, ...] = ()
    #: The name of the rule's functor in kernels/math/rules.h. None leaves the rule to stock ops.
    kernel: str | None = None
    #: Whether `weight_decay` is a term of the rule, in place of Keras's decoupled decay.
    owns_weight_decay = False

    def slot_names(self, per: str) -> list[str]:
        """Returns the names of the slots that are kept per "element", "row" or "variable"."""
        return [slot.name for slot in self.slots if slot.per == per]

    @abc.abstractmethod
    def coefficients(self, h: Hyper, step: Tensor) -> Any:
        """Returns the coefficients for `step`, which is a float64 that counts from 1."""

    def begin_variable(self, c: Any, square_sum: Tensor, *slots: Tensor) -> tuple[Any, ...]:
        """Returns new coefficients and then the new per-variable slots, if the rule has such slots.

        It is called before `update`. `square_sum` is the squared norm of the variable's gradient.
        """
        raise NotImplementedError

    def begin_rows(self, c: Any, mean_square: Tensor, slot: Tensor) -> tuple[Any, Tensor]:
        """Returns each row's coefficients and the new per-row slot, if the rule has such a slot.

        It is called before `update`. `mean_square` is the mean of each row's squared gradient.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def update(self, c: Any, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        """Returns the new weights, followed by the new per-element slots."""

    def idle(self) -> Idle | None:
        """Returns the closed form of steps with a zero gradient; None if the rule has none."""
        return None

    def fading(self, c: Any) -> Mapping[str, Number]:
        """Returns the factor by which a step decays each slot, by name.

        Only the mode "fade" of engine/idle_rows.py needs it.
        """
        raise NotImplementedError
