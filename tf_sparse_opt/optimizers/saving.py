"""An optimizer's state in `.keras` and `.weights.h5` files.

The entries "0", "1", ... hold its variables, as in Keras. The entry "layout" holds UTF-8 JSON with
the format's version and the role of each state variable, so that state is never read as something
that it is not.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3 import weight_files

FORMAT_VERSION = 1
_LAYOUT = "layout"


def saved_roles(store: Any) -> list[str] | None:
    """What each saved state variable is for; None if this package did not write the state."""
    weight_files.Store(store).check_whole()
    if _LAYOUT not in store.keys():  # noqa: SIM118
        return None
    layout = json.loads(np.asarray(store[_LAYOUT]).tobytes())
    if layout["version"] > FORMAT_VERSION:
        raise ValueError(
            f"The optimizer's saved state has format {layout['version']}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade tf_sparse_opt."
        )
    return layout["roles"]


def save_roles(store: Any, roles: list[str]) -> None:
    layout = {"version": FORMAT_VERSION, "roles": roles}
    store[_LAYOUT] = np.frombuffer(json.dumps(layout).encode(), np.uint8)


def warn_not_loaded(name: str, misfit: str) -> None:
    warnings.warn(
        f"The saved state of optimizer '{name}' was not loaded: {misfit}. The model's "
        "weights are not affected. To resume a run, use the optimizer and the arguments "
        "that it was saved with.",
        stacklevel=3,
    )


def is_absent(store: Any, optimizer: Any) -> bool:
    """Whether the file has no state for the optimizer, as that of a model that was not compiled.

    The optimizer then stays as it is. If it has taken steps, there is a warning.
    """
    if weight_files.Store(store).keys():
        return False
    if keras_private.call_counter(optimizer).numpy():
        warn_not_loaded(optimizer.name, "the file holds none, so it keeps that of its own steps")
    return True


class _Waiting:
    """State that was loaded before the optimizer was built."""

    def __init__(self, entries: dict[str, Any], counters: list[Any]) -> None:
        #: `counters` are the values that loading replaced, to go back to if the rest does not fit.
        self.entries, self.counters = entries, counters
        #: Is told of variables that have come to hold the state.
        self.on_use: Callable[[list[Any]], None] = lambda variables: None
        #: What stands for the state in a `tf.train.Checkpoint`.
        self.children: dict[str, Any] = {}


class SavedState:
    """Mixin: state that fits is restored, now or when built. State that does not, warns."""

    name: str
    built: bool
    _waiting: _Waiting | None = None
    #: Set by a wrapper that has just handed over state which was saved in its own place.
    _state_is_elsewhere = False

    def _roles(self) -> list[str]:
        """What each variable that `build` created is for."""
        raise NotImplementedError

    def _owner(self) -> Any:
        """The optimizer whose variables these are."""
        return self

    def _by_rows(self) -> set[int]:
        """The `id` of each variable that belongs to a table, and so may be moved in parts."""
        return set()

    def save_own_variables(self, store: Any) -> None:
        by_rows = self._by_rows()
        with weight_files.Store(store).writing() as store:
            if self._waiting is not None:
                for key, value in self._waiting_entries().items():
                    store[key] = value
                return
            for i, variable in enumerate(keras_private.own_variables(self._owner())):
                store[str(i)] = variable if id(variable) in by_rows else variable.numpy()
            save_roles(store, self._roles())

    def _waiting_entries(self) -> dict[str, Any]:
        """With the step count and the rate of now, which may have been set since."""
        assert self._waiting is not None
        counters = {str(i): variable.numpy() for i, variable in enumerate(self._counters())}
        entries = self._waiting.entries
        return entries | {
            key: x for key, x in counters.items() if key in entries and not entries[key].shape
        }

    def load_own_variables(self, store: Any) -> None:
        if self._state_is_elsewhere:
            self._state_is_elsewhere = False
        elif not is_absent(store, self._owner()):
            self._load(store, weight_files.Store(store).name())

    def _other_rule(self, name: str | None, is_stock: bool) -> str:
        """Why the state of an optimizer of that name is not for this one, if so."""
        return ""

    def _load(self, store: Any, name: str | None) -> bool:
        """Restores the named optimizer's state, now or when built. False if it does not fit."""
        if misfit := self._other_rule(name, is_stock=saved_roles(store) is None):
            warn_not_loaded(self.name, misfit)
            return False
        if self.built:
            return self._restore(store)
        entries = store if isinstance(store, dict) else weight_files.Store(store).kept()
        earlier = self._waiting.counters if self._waiting else [v.numpy() for v in self._counters()]
        self._waiting = _Waiting(entries, earlier)
        # The step count and the rate exist already, and callbacks may read or set them at once.
        for i, variable in enumerate(keras_private.own_variables(self._owner())):
            if str(i) in entries and entries[str(i)].shape == ():
                variable.assign(entries[str(i)])
        return True

    def _load_waiting_state(self, discard: bool = False) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            with keras_private.creating_variables(keras_private.strategy(self._owner())):
                if discard or not self._restore(waiting.entries, first=len(waiting.counters)):
                    for variable, value in zip(self._counters(), waiting.counters, strict=False):
                        variable.assign(value)
                else:
                    waiting.on_use(keras_private.own_variables(self._owner()))

    def _counters(self) -> list[Any]:
        """The variables that exist before `build`."""
        variables = keras_private.own_variables(self._owner())
        return variables[: len(variables) - len(self._roles())]

    def _restore(self, store: Any, first: int = 0) -> bool:
        """Loads the variables from number `first` on. Returns whether the state fitted."""
        store, by_rows = weight_files.Store(store), self._by_rows()
        values = [store[str(i)] for i in range(sum(map(str.isdigit, store.keys())))]
        roles = saved_roles(store)
        if roles is None:
            values, roles = self._from_stock(values)

        variables = keras_private.own_variables(self._owner())
        if not roles and values and not values[0] and not variables[0].numpy():
            # Saved before it was built, and no step has been taken here either: nothing is lost.
            variables, roles = self._counters(), self._roles()
        misfit = misfit_of(roles, values, self._roles(), variables)
        if misfit:
            warn_not_loaded(self.name, misfit)
            return False
        for variable, value in list(zip(variables, values, strict=True))[first:]:
            weight_files.assign(variable, value if id(variable) in by_rows else np.asarray(value))
        return True

    def _from_stock(self, values: list[Any]) -> tuple[list[Any], list[str]]:
        """The values and roles of state that the Keras class of the same name wrote."""
        return values, self._roles() if len(values) > len(self._counters()) else []


def misfit_of(saved: list[str], values: list[Any], roles: list[str], variables: list[Any]) -> str:
    if "dynamic_scale" in set(saved) - set(roles):
        return "the file holds it inside a LossScaleOptimizer, so wrap this optimizer in one too"
    if set(saved) != set(roles):
        return f"the file holds {sorted(set(saved))}, and the optimizer has {sorted(set(roles))}"
    if saved != roles or len(values) != len(variables):
        return f"the file holds {len(values)} variables, and the optimizer has {len(variables)}"
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) != value.shape:
            return f"'{variable.name}' has shape {variable.shape}, and {value.shape} in the file"
    return ""
