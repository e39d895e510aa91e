"""A `SplitOptimizer`'s state in `.keras` and `.weights.h5` files.

It is one group of entries: "layout", "split", and under the prefixes "own_", "tables_" and "dense_"
what `saving.py` writes for one optimizer. Keras does not visit the parts, because it would load
them whatever the split, and would drop the state of a stock one that is not built yet.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.weight_files import Store
from tf_sparse_opt.optimizers import saving
from tf_sparse_opt.optimizers.saving import SavedState
from tf_sparse_opt.optimizers.split_choice import Choice, difference

_ROLES = ["SplitOptimizer"]


class SplitState:
    def __init__(self, optimizer: Any, choice: Choice) -> None:
        self._optimizer, self._choice = optimizer, choice
        dense = optimizer.dense
        self._sections: dict[str, Any] = {
            "tables": optimizer.tables,
            "dense": dense if isinstance(dense, SavedState) else _Borrowed(dense),
            "own": _Borrowed(optimizer),
        }
        #: The split of state that was loaded before the optimizer was built.
        self._waiting = ""

    def save(self, store: Any) -> None:
        with Store(store).writing():
            saving.save_roles(store, _ROLES)
            # The full stop keeps the entry from being empty.
            store["split"] = np.frombuffer(
                f"{self._choice.split or self._waiting}.".encode(), np.uint8
            )
            for prefix, section in self._sections.items():
                section.save_own_variables(Store(store, f"{prefix}_"))

    def load(self, store: Any) -> None:
        if saving.is_absent(store, self._optimizer):
            return
        roles = saving.saved_roles(store)
        if roles != _ROLES:
            misfit = saving.misfit_of(roles or [], [], _ROLES, [])
            saving.warn_not_loaded(self._optimizer.name, misfit)
            return
        saved = np.asarray(store["split"]).tobytes().decode().removesuffix(".")
        if self._fits(saved):
            self._waiting = "" if self._optimizer.built else saved
            for prefix, section in self._sections.items():
                section.load_own_variables(Store(store, f"{prefix}_"))

    def build(self, builds: Sequence[Callable[[], None]]) -> None:
        """Builds `tables`, `dense` and the optimizer itself, and restores what was waiting."""
        fits, self._waiting = self._fits(self._waiting), ""
        for section, build in zip(self._sections.values(), builds, strict=True):
            if not fits:
                section._load_waiting_state(discard=True)
            section.build(build) if isinstance(section, _Borrowed) else build()

    def _fits(self, saved: str) -> bool:
        if differs := difference(saved, self._choice.split):
            saving.warn_not_loaded(self._optimizer.name, differs)
        return not differs


class _Borrowed(SavedState):
    """`SavedState` for an optimizer that does not derive from it. Its class is each slot's role."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._slots = optimizer, 0
        self.name, self.built = optimizer.name, False

    def build(self, build: Callable[[], None]) -> None:
        before = len(keras_private.own_variables(self._optimizer))
        with keras_private.creating_variables(keras_private.strategy(self._optimizer)):
            build()
        self._slots = len(keras_private.own_variables(self._optimizer)) - before
        self.built = True
        self._load_waiting_state()

    def _owner(self) -> Any:
        return self._optimizer

    def _roles(self) -> list[str]:
        return [type(self._optimizer).__name__] * self._slots
