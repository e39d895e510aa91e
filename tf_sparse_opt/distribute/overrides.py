"""Other attributes for one object, for as long as a step is being traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

#: An object, the name of one of its methods, and the function that is to replace that method.
Override: TypeAlias = tuple[Any, str, Callable[..., Any]]


@contextlib.contextmanager
def overriding(target: Any, name: str, value: Any) -> Iterator[None]:
    """Keras does not track the value, and the object's class stays as it is."""
    attributes = vars(target)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
