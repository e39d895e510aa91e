"""Deciding whether a restore brings back the saved learning rate or keeps the program's.

A *part* is one optimizer among those that a wrapper holds, or the whole of an unwrapped one.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.row_access import all_optimizers, single_optimizers
from tf_sparse_opt.state.description import Optimizer


@dataclass
class _Rate:
    """What is known about the learning rate of one optimizer."""

    #: The rate that the program gave the optimizer, before training changed it. None if unknown.
    given: float | None
    #: The rate at the last call of `Rates.settle`. None before the first.
    seen: float | None = None


def current(optimizer: keras.Optimizer | None) -> list[float]:
    """Returns the learning rate of each part of the optimizer that has no schedule."""
    return [float(variable.numpy()) for variable in _variables(optimizer).values()]


def assign(optimizer: keras.Optimizer, rates: Sequence[float]) -> None:
    """Sets the learning rates to values that `current` has returned."""
    for variable, rate in zip(_variables(optimizer).values(), rates, strict=True):
        variable.assign(rate)


def _variables(optimizer: keras.Optimizer | None) -> dict[keras.Optimizer, keras.Variable]:
    """Returns the learning rate's variable for each part of the optimizer that has one."""
    parts = () if optimizer is None else single_optimizers(optimizer)
    variables = {part: keras_private.rate_variable(part) for part in parts}
    return {part: variable for part, variable in variables.items() if variable is not None}


def _rate_of_trained(part: keras.Optimizer) -> _Rate:
    """Returns what can still be known about an optimizer that is first seen after some steps.

    Only this package's optimizers remember the rate that they were created with. A rate from a
    config was not given by the program, since training may have changed it before it was saved.
    """
    first = part._registry.first_rate if isinstance(part, SparseOptimizer) else None
    if first is None:
        return _Rate(None)
    first = float(np.asarray(first, keras_private.rate_variable(part).dtype))
    return _Rate(None, seen=first) if part._registry.is_from_config else _Rate(first)


class Rates:
    """Follows the learning rates of a model's optimizers, to tell who has changed them.

    If training has lowered a rate, a resumed run keeps the lowered rate. But a rate that the
    program has changed replaces the saved one. The program has changed a rate if it gives another
    than the program that wrote the save gave, or if it has set the rate since the last `settle`.
    """

    def __init__(self) -> None:
        self._rates = weakref.WeakKeyDictionary[keras.Optimizer, _Rate]()

    def meet(self, optimizer: keras.Optimizer | None) -> None:
        """Notes the rates that the program has given. Call it early: steps may change them."""
        for part, variable in _variables(optimizer).items():
            if part in self._rates and self._rates[part].seen is not None:
                continue
            if not keras_private.call_counter(part).numpy():
                self._rates[part] = _Rate(float(variable.numpy()))
            elif part not in self._rates:
                self._rates[part] = _rate_of_trained(part)

    def settle(self, optimizer: keras.Optimizer | None) -> None:
        """Notes that the current rates are a result of training, so a restore may replace them."""
        self.meet(optimizer)
        for part, variable in _variables(optimizer).items():
            self._rates[part].seen = float(variable.numpy())

    def given_to(self, part: keras.Optimizer) -> float | None:
        """Returns the rate that the program gave an optimizer, or None if that is unknown."""
        return self._rates[part].given if part in self._rates else None

    def after_restore(
        self, optimizer: keras.Optimizer, saved: Sequence[Optimizer], before: Sequence[float]
    ) -> None:
        """Replaces each restored rate by the program's, if the program has changed that rate.

        `before` is what `current` returned before the restore. `meet` must have been called then.
        """
        pairs = zip(all_optimizers(optimizer), saved, strict=True)
        saved_given = {part: theirs.given_rate for part, theirs in pairs}
        for (part, variable), old in zip(_variables(optimizer).items(), before, strict=True):
            rate, restored = self._rates[part], float(variable.numpy())
            if rate.given is None:
                rate.given = saved_given[part]
            if rate.seen not in (None, old):
                variable.assign(old)
            elif saved_given[part] not in (None, rate.given):
                variable.assign(rate.given)
            elif saved_given[part] is None and rate.given not in (None, restored):
                warnings.warn(
                    f"The learning rate is now the save's {restored:g}, and not {rate.given:g}. "
                    "The save does not tell whether training had changed its rate. To use another, "
                    "set `optimizer.learning_rate` after the restore.",
                    stacklevel=2,
                )
        self.settle(optimizer)
