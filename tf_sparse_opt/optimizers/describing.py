"""The description of a live optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.row_access import all_optimizers, inner_optimizers
from tf_sparse_opt.optimizers.rule_names import rule_of
from tf_sparse_opt.state import paths
from tf_sparse_opt.state.description import Optimizer
from tf_sparse_opt.state.models import entry_of

__all__ = ["describe", "rule_of", "trained_by"]


def describe(optimizer: Any, places: Mapping[int, int]) -> tuple[Optimizer, ...]:
    """One for each of `all_optimizers`. `places` has the place of each variable, by its `id`."""
    return tuple(_described(part, places) for part in all_optimizers(optimizer))


def trained_by(optimizer: Any) -> list[Any]:
    """The variables that it was built with. Keras's loss scaler does not list them."""
    parts = (part for part in all_optimizers(optimizer) if part.built)
    return list({id(v): v for part in parts for v in keras_private.built_variables(part)}.values())


def _described(optimizer: Any, places: Mapping[int, int]) -> Optimizer:
    trained = trained_by(optimizer)
    slots: dict[int, Mapping[str, Any]] = {places[id(weight)]: {} for weight in trained}
    if isinstance(optimizer, SparseOptimizer):
        slots |= {places[id(s.variable)]: s.slots for s in optimizer._registry.states.values()}
    elsewhere = {id(v) for inner in inner_optimizers(optimizer) for v in inner.variables}
    elsewhere |= {id(slot) for each in slots.values() for slot in each.values()}
    own = {id(v): v for v in keras_private.own_variables(optimizer) if id(v) not in elsewhere}
    by_paths = paths.optimizer_of(
        rule_of(optimizer),
        [entry_of(variable, places[key]) for key, variable in own.items()],
        []
        if isinstance(optimizer, SparseOptimizer)
        else [entry_of(v, places[id(v)]) for v in trained],
    )
    known = {
        place: tuple(entry_of(slot, places[id(slot)], role) for role, slot in each.items())
        for place, each in slots.items()
    }
    steps = optimizer.gradient_accumulation_steps or 1
    return replace(by_paths, slots=known | by_paths.slots, accumulation_steps=steps)
