"""The ranges of numeric arguments, and the error for a value that is out of range."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Range:
    """The numbers that an argument may take: a description for errors, and a test."""

    description: str
    holds: Callable[[float], bool]

    def check(self, name: str, value: Any, *, may_vary: bool = False) -> Any:
        """Returns the argument `name` as a float, or raises `ValueError` if it is out of range.

        With `may_vary`, a tensor, variable or callable is returned as it is, and is checked only if
        it is a tensor whose value is known.
        """
        number = value
        if may_vary and (callable(value) or tf.is_tensor(value)):
            number = tf.get_static_value(value) if isinstance(value, tf.Tensor) else None
            if number is None:
                return value
        if getattr(number, "shape", None) == () and hasattr(number, "item"):
            number = number.item()
        is_finite = isinstance(number, numbers.Real) and math.isfinite(number)
        if not (is_finite and self.holds(float(number))):
            raise ValueError(f"`{name}` must be {self.description}. Received: {name}={value!r}")
        return value if isinstance(value, tf.Tensor) else float(number)


POSITIVE = Range("a number above 0", lambda x: x > 0)
NON_NEGATIVE = Range("a number of at least 0", lambda x: x >= 0)
NON_POSITIVE = Range("a number of at most 0", lambda x: x <= 0)
FRACTION = Range("a number in [0, 1]", lambda x: 0 <= x <= 1)
BELOW_ONE = Range("a number in [0, 1)", lambda x: 0 <= x < 1)
