"""What an optimizer that wraps another passes on to it."""

from __future__ import annotations

from typing import Any


def fused_of(part: str) -> property:
    """A wrapper's `fused`, which is that of the optimizer in its attribute `part`."""

    def get(wrapper: Any) -> Any:
        return getattr(wrapper, part).fused

    def set(wrapper: Any, value: bool | None) -> None:
        get(wrapper)  # It raises for a stock optimizer, which would ignore the value.
        getattr(wrapper, part).fused = value

    return property(get, set, doc=f"That of `{part}`.")
