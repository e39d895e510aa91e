"""Saves and loads a `SplitOptimizer`'s state in `.keras` and `.weights.h5` files.

All of it is in one store. That has the entries "layout" and "split", and three sections with the
prefixes "own_", "tables_" and "dense_". Each section is what saving.py writes for one optimizer.

Keras is kept from visiting the parts itself. It would load them whatever the split, and would drop
the state of a stock part that is not built yet.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.weight_files import Store
from tf_sparse_opt.optimizers import saving
from tf_sparse_opt.optimizers.layout import Layout
from tf_sparse_opt.optimizers.rule_names import SPLIT, rule_of
from tf_sparse_opt.optimizers.saving import SavedState
from tf_sparse_opt.optimizers.split_choice import SplitChoice, why_not_alike
from tf_sparse_opt.state import paths
from tf_sparse_opt.state.description import Optimizer
from tf_sparse_opt.state.models import entry_of

#: The role that `paths.optimizer_of` gives a slot whose name tells nothing.
_UNNAMED = "variable"


class SplitState:
    """Saves and loads the split of a `SplitOptimizer`, its own variables, and both its parts."""

    def __init__(self, optimizer: keras.Optimizer, choice: SplitChoice) -> None:
        self._optimizer, self._choice = optimizer, choice
        dense = optimizer.dense
        self._sections: dict[str, SavedState] = {
            "tables": optimizer.tables,
            "dense": dense if isinstance(dense, SavedState) else _Adapter(dense, rule_of(dense)),
            "own": _Adapter(optimizer, SPLIT),
        }
        #: The split of state that was loaded before the optimizer was built.
        self._waiting_split = ""

    def save(self, store: Any) -> None:
        with Store(store).writing():
            Layout(SPLIT, [SPLIT], [None]).write(store)
            split = self._choice.split or self._waiting_split
            # The full stop keeps the entry from being empty.
            store["split"] = np.frombuffer(f"{split}.".encode(), np.uint8)
            for prefix, section in self._sections.items():
                section.save_own_variables(Store(store, f"{prefix}_"))

    def load(self, store: Any) -> None:
        if saving.is_absent(store, self._optimizer):
            return
        rule = Layout.of(store).rule or "one without parts"
        if not saving.check_fit(self._optimizer.name, Optimizer(rule), Optimizer(SPLIT)):
            return
        saved = np.asarray(store["split"]).tobytes().decode().removesuffix(".")
        if self._fits(saved):
            self._waiting_split = "" if self._optimizer.built else saved
            for prefix, section in self._sections.items():
                section.load_own_variables(Store(store, f"{prefix}_"))

    def build(self, **builds: Callable[[], None]) -> None:
        """Builds the three optimizers, and loads the state that has waited for that, if it fits.

        `builds` has the function that builds each section's optimizer: `tables`, `dense` and `own`.
        """
        fits, self._waiting_split = self._fits(self._waiting_split), ""
        for name, section in self._sections.items():
            if not fits:
                section._load_waiting_state(discard=True)
            if isinstance(section, _Adapter):
                section.build(builds[name])
            else:
                builds[name]()

    def _fits(self, saved: str) -> bool:
        """Returns whether a saved split agrees with the optimizer's. If not, it warns."""
        if reason := why_not_alike(saved, self._choice.split):
            saving.warn_not_loaded(self._optimizer.name, reason)
        return not reason


class _Adapter(SavedState):
    """Applies `SavedState` to a stock part or the `SplitOptimizer`, which lack that mixin."""

    def __init__(self, optimizer: keras.Optimizer, rule: str) -> None:
        self._optimizer, self._own_layout = optimizer, Layout(rule)
        self.name, self.built = optimizer.name, False

    def build(self, build: Callable[[], None]) -> None:
        """Calls the optimizer's `build`, and derives a layout from the new variables' names."""
        optimizer, rule = self._optimizer, self._own_layout.rule
        before = len(keras_private.own_variables(optimizer))
        with keras_private.creating_variables(keras_private.strategy(optimizer)):
            build()
        slots, weights = (
            [entry_of(variable, place) for place, variable in enumerate(variables)]
            for variables in (
                keras_private.own_variables(optimizer)[before:],
                keras_private.built_variables(optimizer),
            )
        )
        found = paths.optimizer_of(rule, slots, weights)
        groups = [(None, found.counters), *found.slots.items()]
        state = sorted((entry, owner) for owner, entries in groups for entry in entries)
        self._own_layout = Layout(rule, [e.role for e, _ in state], [owner for _, owner in state])
        self.built = True
        self._load_waiting_state()

    def _target(self) -> keras.Optimizer:
        return self._optimizer

    def _layout(self) -> Layout:
        return self._own_layout

    def _read(self, store: Any) -> tuple[Layout, list[Any]]:
        """Returns the saved state, matched by position if either side lacks the slots' roles."""
        (saved, values), own = super()._read(store), self._own_layout
        is_format_1 = set(saved.roles) == {type(self._optimizer).__name__}
        # Only later releases of Keras name the slots of Adagrad and Ftrl after their weights.
        is_renamed = (_UNNAMED in saved.roles) != (_UNNAMED in own.roles) and (
            _UNNAMED in saved.roles or any(owner is not None for owner in saved.owners)
        )
        by_position = (is_format_1 or is_renamed) and len(saved.roles) == len(own.roles)
        return own if by_position else saved, values
