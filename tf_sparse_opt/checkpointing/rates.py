"""Whose learning rate holds after a restore: the save's, or the program's."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.row_access import all_optimizers, single_optimizers
from tf_sparse_opt.state.description import Optimizer


@dataclass
class _Rate:
    #: The rate that the program gave the optimizer, before training changed it. None if unknown.
    given: float | None
    #: Its rate at the last save, restore or epoch of a `fit` with `IncrementalCheckpoint`.
    seen: float | None = None


def current(optimizer: Any) -> list[float]:
    """The rates of the optimizer, or of its parts, that are numbers."""
    return [float(variable.numpy()) for variable in _variables(optimizer).values()]


def assign(optimizer: Any, rates: Sequence[float]) -> None:
    for variable, rate in zip(_variables(optimizer).values(), rates, strict=True):
        variable.assign(rate)


def _variables(optimizer: Any) -> dict[Any, Any]:
    parts = () if optimizer is None else single_optimizers(optimizer)
    variables = {part: keras_private.rate_variable(part) for part in parts}
    return {part: variable for part, variable in variables.items() if variable is not None}


def _first_of(part: Any) -> _Rate:
    """What is known of an optimizer that has taken steps already."""
    first = part._registry.first_rate if isinstance(part, SparseOptimizer) else None
    if first is None:
        return _Rate(None)
    first = float(np.asarray(first, keras_private.rate_variable(part).dtype))
    return _Rate(None, seen=first) if part._registry.is_from_config else _Rate(first)


class Rates:
    """Training may lower a rate, and a resumed run keeps that. A rate that is new must win.

    A rate is new if the program gives another than the one that wrote the save did, or if it has
    been set since the model was last saved or restored.
    """

    def __init__(self) -> None:
        self._rates = weakref.WeakKeyDictionary[Any, _Rate]()

    def meet(self, optimizer: Any) -> None:
        """Notes the rate that the program has given, which shows only until the first step."""
        for part, variable in _variables(optimizer).items():
            if part in self._rates and self._rates[part].seen is not None:
                continue
            has_stepped = keras_private.call_counter(part).numpy()
            rate = self._rates.setdefault(part, _first_of(part) if has_stepped else _Rate(None))
            if not has_stepped:
                rate.given = float(variable.numpy())

    def settle(self, optimizer: Any) -> None:
        """The rates of now belong to the run, and a restore may replace them."""
        self.meet(optimizer)
        for part, variable in _variables(optimizer).items():
            self._rates[part].seen = float(variable.numpy())

    def given_to(self, part: Any) -> float | None:
        return self._rates[part].given if part in self._rates else None

    def winners(self, optimizer: Any, saved: Sequence[Optimizer]) -> dict[Any, float]:
        """For each part whose rate the program has changed since a save, the rate to keep."""
        self.meet(optimizer)
        variables, found = _variables(optimizer), {}
        for part, theirs in zip(all_optimizers(optimizer), saved, strict=True):
            if part not in variables:
                continue
            rate, now = self._rates[part], float(variables[part].numpy())
            if rate.seen not in (None, now):
                found[part] = now
            elif rate.given is not None and theirs.given_rate not in (None, rate.given):
                found[part] = rate.given
        return found

    def keep(self, optimizer: Any, saved: Sequence[Optimizer], winners: dict[Any, float]) -> None:
        """Puts the winners in place of the rates that a restore has just written."""
        variables = _variables(optimizer)
        for part, theirs in zip(all_optimizers(optimizer), saved, strict=True):
            if part in variables and self._rates[part].given is None:
                self._rates[part].given = theirs.given_rate
            if part in winners:
                variables[part].assign(winners[part])
            elif part in variables and theirs.given_rate is None:
                given, now = self._rates[part].given, float(variables[part].numpy())
                if given not in (None, now):
                    warnings.warn(
                        f"The learning rate is now the save's {now:g}, and not {given:g}. The save "
                        "does not tell whether training had changed its rate. To use another, set "
                        "`optimizer.learning_rate` after the restore.",
                        stacklevel=2,
                    )
        self.settle(optimizer)
