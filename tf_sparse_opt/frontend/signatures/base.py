"""The arguments of an optimizer: declared once, then checked, stored and saved from that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.rules.base import Rule

#: What Addons and Keras 2 use for an `epsilon` of None or 0.
DEFAULT_EPSILON = 1e-7


class Signature:
    """Base of the mixins that give an optimizer its constructor and docstring.

    A mixin passes the learning rate and all that it does not know on to the front end, declares
    each argument of its own, and ends with `_ready()`.
    """

    #: Whether the front end is Keras 2, some of whose formulas differ.
    _keras_2: ClassVar[bool]
    #: Whether the class of this name leaves idle rows alone: everywhere, or in Keras 2.
    _is_lazy: ClassVar[bool] = False
    _is_lazy_in_keras_2: ClassVar[bool] = False
    #: The slots that Keras 3 files list next to the previous slot of the same variable.
    _paired_slots: ClassVar[tuple[str, ...]] = ()
    #: Whether the Keras 3 class keeps one more number, which this one computes from the step.
    _stock_has_a_scalar: ClassVar[bool] = False

    # The front end provides these; see `FrontEnd`.
    _hyperparameter: Callable[..., None]
    _constant: Callable[..., None]
    _fixed: Callable[[str], float | None]
    _ready: Callable[[], None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__doc__ = cls.__doc__ or cls.__mro__[1].__doc__

    def _make_rule(self) -> Rule:
        raise NotImplementedError

    def _auto_mode(self) -> str:
        """What `idle_rows="auto"` stands for: "auto" where the namesake moves idle rows."""
        return "skip" if self._is_lazy or (self._keras_2 and self._is_lazy_in_keras_2) else "auto"

    def _from_stock_slots(self, slots: dict[str, Any]) -> dict[str, Any]:
        """One variable's slots, from the values that the Keras 3 class keeps in their places."""
        return slots

    def _epsilon(self, epsilon: float | None) -> None:
        if self._keras_2:
            epsilon = epsilon or DEFAULT_EPSILON
        self._constant("epsilon", epsilon, NON_NEGATIVE)


def may_be_nonzero(value: Any) -> bool:
    return callable(value) or tf.is_tensor(value) or value != 0
