"""Describes a live optimizer as plain data, in the terms of state/description.py."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import keras

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.row_access import all_optimizers, inner_optimizers
from tf_sparse_opt.optimizers.rule_names import rule_of
from tf_sparse_opt.state import paths
from tf_sparse_opt.state.description import Optimizer
from tf_sparse_opt.state.models import entry_of


def describe(optimizer: keras.Optimizer, places: Mapping[int, int]) -> tuple[Optimizer, ...]:
    """Describes the optimizer and each one within it, in the order of `all_optimizers`.

    `places` maps the `id` of each weight and state variable to its place in the run.
    """
    return tuple(_described(part, places) for part in all_optimizers(optimizer))


def trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the variables that the optimizer, or any within it, was built with, each once.

    The inner optimizers are asked too because Keras's loss scaler may not list their variables.
    """
    parts = (part for part in all_optimizers(optimizer) if part.built)
    return list({id(v): v for part in parts for v in keras_private.built_variables(part)}.values())


def _described(optimizer: keras.Optimizer, places: Mapping[int, int]) -> Optimizer:
    """Describes one optimizer, without the variables of those that it wraps."""
    trained = trained_by(optimizer)
    slots: dict[int, Mapping[str, keras.Variable]] = {places[id(weight)]: {} for weight in trained}
    # Our optimizers know the weight of each slot. For others, only the variables' paths tell.
    is_ours = isinstance(optimizer, SparseOptimizer)
    if is_ours:
        slots |= {places[id(s.variable)]: s.slots for s in optimizer._registry.states.values()}
    elsewhere = {id(v) for inner in inner_optimizers(optimizer) for v in inner.variables}
    elsewhere |= {id(slot) for each in slots.values() for slot in each.values()}
    own = {id(v): v for v in keras_private.own_variables(optimizer) if id(v) not in elsewhere}
    by_paths = paths.optimizer_of(
        rule_of(optimizer),
        [entry_of(variable, places[key]) for key, variable in own.items()],
        [] if is_ours else [entry_of(weight, places[id(weight)]) for weight in trained],
    )
    known = {
        place: tuple(entry_of(slot, places[id(slot)], role) for role, slot in each.items())
        for place, each in slots.items()
    }
    steps = optimizer.gradient_accumulation_steps or 1
    return replace(by_paths, slots=known | by_paths.slots, accumulation_steps=steps)
