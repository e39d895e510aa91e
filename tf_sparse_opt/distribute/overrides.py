"""Temporarily replaces attributes of single objects, while a step is traced or run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

#: An object, the name of one of its methods, and the function that is to replace that method.
Override: TypeAlias = tuple[Any, str, Callable[..., Any]]


@contextlib.contextmanager
def overriding(target: Any, name: str, value: Any) -> Iterator[None]:
    """Sets the attribute `name` of `target` to `value` within the context.

    It writes to the object's `__dict__`, so Keras does not track the value, and other objects of
    the class are not affected.
    """
    attributes = vars(target)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
