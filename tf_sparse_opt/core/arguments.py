"""Checks of the plain values that users pass."""

from __future__ import annotations

import numbers
from typing import Any, TypeVar

import numpy as np

_Choice = TypeVar("_Choice")


def check_flag(name: str, value: Any) -> bool:
    """Returns the argument `name` as a bool. Raises `ValueError` unless it is a bool, 0 or 1."""
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def check_choice(name: str, value: Any, choices: tuple[_Choice, ...]) -> _Choice:
    """Returns the value of the argument `name`, and raises unless it is one of the choices."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}. Received: {name}={value!r}")
    return value


def check_integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    """Returns the argument `name` as an int. Raises `ValueError` unless it is one within bounds.

    Both bounds are inclusive, and a bool does not count as an integer.
    """
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not least <= value <= most:
        raise ValueError(
            f"`{name}` must be an integer from {least} to {most}. Received: {name}={value!r}"
        )
    return int(value)


def check_kept(max_to_keep: Any) -> int | None:
    """Returns `max_to_keep`. Raises `ValueError` unless it is None or a positive integer."""
    return None if max_to_keep is None else check_integer("max_to_keep", max_to_keep, 1, 2**63 - 1)
