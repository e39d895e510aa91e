"""The arguments of an optimizer: declared once, then checked, stored and saved from that."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import tensorflow as tf

from tf_sparse_opt.rules.base import Rule


@dataclass(frozen=True)
class Range:
    """The values that an argument may take."""

    description: str
    holds: Callable[[float], bool]

    def check(self, name: str, value: Any, *, may_vary: bool = False) -> Any:
        """Returns a number as a float. With `may_vary`, tensors and callables pass as they are."""
        number = value
        if may_vary and (callable(value) or tf.is_tensor(value)):
            number = tf.get_static_value(value) if isinstance(value, tf.Tensor) else None
            if number is None:
                return value
        if getattr(number, "shape", None) == () and hasattr(number, "item"):
            number = number.item()
        if not (isinstance(number, numbers.Real) and math.isfinite(number)) or not self.holds(
            float(number)
        ):
            raise ValueError(f"`{name}` must be {self.description}. Received: {name}={value!r}")
        return value if isinstance(value, tf.Tensor) else float(number)


POSITIVE = Range("a number above 0", lambda x: x > 0)
NON_NEGATIVE = Range("a number of at least 0", lambda x: x >= 0)
NON_POSITIVE = Range("a number of at most 0", lambda x: x <= 0)
FRACTION = Range("a number in [0, 1]", lambda x: 0 <= x <= 1)
BELOW_ONE = Range("a number in [0, 1)", lambda x: 0 <= x < 1)

#: What Addons and Keras 2 use for an `epsilon` of None or 0.
DEFAULT_EPSILON = 1e-7


class Signature:
    """Base of the mixins that give an optimizer its constructor and docstring.

    A mixin passes the learning rate and all that it does not know on to the front end, declares
    each argument of its own, and ends with `_ready()`.
    """

    #: Whether the front end is Keras 2, some of whose formulas differ.
    _keras_2: ClassVar[bool]

    # The front end provides these; see `FrontEnd`.
    _hyperparameter: Callable[..., None]
    _setting: Callable[..., None]
    _fixed: Callable[[str], float | None]
    _ready: Callable[[], None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__doc__ = cls.__doc__ or cls.__mro__[1].__doc__

    def _make_rule(self) -> Rule:
        raise NotImplementedError

    def _epsilon(self, epsilon: float | None) -> None:
        if self._keras_2:
            epsilon = epsilon or DEFAULT_EPSILON
        self._setting("epsilon", epsilon, NON_NEGATIVE)


def may_be_nonzero(value: Any) -> bool:
    return callable(value) or tf.is_tensor(value) or value != 0
