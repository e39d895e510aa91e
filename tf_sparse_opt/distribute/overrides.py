"""Other attributes for one object, for as long as a step is being traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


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
