"""The name of an optimizer's rule. The slots of several rules have the same shapes."""

from __future__ import annotations

import re
from typing import Any

from tf_sparse_opt.frontend.optimizer import FrontEnd

#: What stands for the rule of this package's wrappers.
SCALER, SPLIT = "LossScaleOptimizer", "SplitOptimizer"
#: The beginning of what stands for the rule of a stock optimizer whose name does not tell it.
UNKNOWN = "a stock one named"
_ONLY_IN_KERAS = ("adafactor", "lamb", "muon", "schedulefreeadamw")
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


def rule_of(optimizer: Any) -> str:
    """Keras's classes lay out their state otherwise than their namesakes here."""
    kind = type(optimizer)
    if isinstance(optimizer, FrontEnd):
        return f"tso.{rule_of_class(kind) or kind.__name__}"
    is_stock = kind.__module__.startswith("keras.")
    return f"keras.optimizers.{kind.__name__}" if is_stock else kind.__name__


def guess(name: str, is_stock: bool) -> str:
    """The rule that can go on from a stock file or one of format 1, which record only a name."""
    if rule := _rule_of(name):
        return f"Keras's {rule}" if rule in _ONLY_IN_KERAS else f"tso.{rule}"
    # This package's files at least say what each slot is for.
    return f"{UNKNOWN} '{name}'" if is_stock else ""
