"""The names under which files record an optimizer's rule, such as "tso.adam".

The slots of several rules have the same shapes, so only this name tells their saved state apart.
"""

from __future__ import annotations

import re

import keras

from tf_sparse_opt.frontend.optimizer import FrontEnd

#: The rule names of this package's two wrappers.
SCALER, SPLIT = "LossScaleOptimizer", "SplitOptimizer"
#: The start of the rule name for a stock optimizer whose own name does not reveal its rule.
UNKNOWN = "a stock one named"
_IN_BOTH = ("adadelta", "adagrad", "adam", "adamax", "ftrl", "lion", "nadam", "rmsprop", "sgd")
_ONLY_IN_KERAS = ("adafactor", "lamb", "muon", "schedulefreeadamw")
_ONLY_HERE = ("novograd", "rowwiseadagrad", "rowwiseadam")
#: The rule of each optimizer class, by the class's name in lower case.
_RULES = {name: name for name in _IN_BOTH + _ONLY_IN_KERAS + _ONLY_HERE}
_RULES |= {"adamw": "adam", "lazyadam": "adam"}


def _rule_named(name: str) -> str | None:
    """Returns the rule that a class's or an instance's name reveals, as "adam_w_2" does "adam"."""
    return _RULES.get(re.sub(r"_\d+$", "", name).replace("_", "").lower())


def rule_of(optimizer: keras.Optimizer) -> str:
    """Returns an optimizer's rule name, such as "tso.adam" or "keras.optimizers.Adam".

    Those two differ because Keras lays out its state in another way. A subclass of our `Adam` has
    the rule of `Adam`. Any other class, such as one of our wrappers, goes by its own name.
    """
    kind = type(optimizer)
    if isinstance(optimizer, FrontEnd):
        inherited = (_rule_named(base.__name__) for base in kind.__mro__)
        return f"tso.{next(filter(None, inherited), kind.__name__)}"
    is_stock = kind.__module__.startswith("keras.")
    return f"keras.optimizers.{kind.__name__}" if is_stock else kind.__name__


def guess(name: str, is_stock: bool) -> str:
    """Guesses, from a saved optimizer's name, which of our rules can take over its state.

    It serves files that record no rule: a stock optimizer's (`is_stock`), and ours of format 1. If
    the name tells nothing, the result for a stock file matches no rule. For ours it is empty, which
    matches any rule.
    """
    if rule := _rule_named(name):
        return f"Keras's {rule}" if rule in _ONLY_IN_KERAS else f"tso.{rule}"
    # Our own files record the role of each slot, and that is still compared.
    return f"{UNKNOWN} '{name}'" if is_stock else ""
