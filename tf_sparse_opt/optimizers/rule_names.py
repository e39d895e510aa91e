"""Telling from the name of a saved optimizer whether its state is that of another rule.

Files say nothing else of its class, and the slots of several rules have the same shapes.
"""

from __future__ import annotations

import re
from typing import Any

#: The rule of each class of Keras and of this package, by the name that it gives its instances.
_RULES = {"adamw": "adam", "lazyadam": "adam"} | {
    name: name
    for name in """adadelta adafactor adagrad adam adamax ftrl lamb lion muon nadam novograd rmsprop
    rowwiseadagrad rowwiseadam schedulefreeadamw sgd""".split()  # noqa: SIM905
}


def _rule_of(name: str) -> str | None:
    return _RULES.get(re.sub(r"_\d+$", "", name).replace("_", "").lower())


def rule_of_class(kind: type) -> str | None:
    return next(filter(None, (_rule_of(each.__name__) for each in kind.__mro__)), None)


def misfit(optimizer: Any, name: str | None, is_stock: bool) -> str:
    """Why the state of an optimizer of that name is not for this one; empty if it may be."""
    if name is None or name == optimizer.name:
        return ""
    own = rule_of_class(type(optimizer))
    saved = _rule_of(name)
    if saved is None and is_stock:  # This package's files at least say what each slot is for.
        return (
            f"the file holds that of a stock optimizer named '{name}', whose rule is unknown. If "
            f'it is this one\'s, pass `name="{name}"`'
        )
    return (
        f"the file holds that of '{name}', another rule" if saved and own and saved != own else ""
    )
