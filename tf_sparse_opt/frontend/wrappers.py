"""The `fused` property of optimizers that wrap another optimizer."""

from __future__ import annotations

from typing import Any


def forwarded_fused(part: str) -> property:
    """Returns a property that forwards `fused` to the optimizer in the attribute named `part`."""

    def get(wrapper: Any) -> bool | None:
        return getattr(wrapper, part).fused

    def set(wrapper: Any, value: bool | None) -> None:
        get(wrapper)  # Raises for a stock optimizer, which would ignore the value.
        getattr(wrapper, part).fused = value

    return property(get, set, doc=f"The `fused` option of `{part}`.")
