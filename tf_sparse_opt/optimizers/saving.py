"""An optimizer's state in `.keras` and `.weights.h5` files.

The entries "0", "1", ... hold its variables, as in Keras. The entry "layout" holds a `Layout`, so
that state is never read as something that it is not.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3 import weight_files
from tf_sparse_opt.optimizers import rule_names
from tf_sparse_opt.optimizers.layout import Layout
from tf_sparse_opt.state.description import Optimizer
from tf_sparse_opt.state.fitting import misfit, paired


def warn_not_loaded(name: str, reason: str) -> None:
    warnings.warn(
        f"The saved state of optimizer '{name}' was not loaded: {reason}. The model's "
        "weights are not affected. To resume a run, use the optimizer and the arguments "
        "that it was saved with.",
        stacklevel=3,
    )


def check_fit(name: str, saved: Optimizer, own: Optimizer) -> bool:
    """Whether the saved state fits the optimizer of that name. If not, there is a warning."""
    if not (reason := misfit(saved, own)):
        return True
    if saved.rule == rule_names.SCALER != own.rule:
        reason += ". The file holds the state inside a LossScaleOptimizer, so wrap this one too"
    elif saved.rule.startswith(rule_names.UNKNOWN):
        reason += ". Only its name tells its rule. If that is this one's, pass the same `name`"
    warn_not_loaded(name, reason)
    return False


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

    def __init__(self, entries: dict[str, Any], counters: list[Any], source: Hashable) -> None:
        #: `counters` are the values that loading replaced, to go back to if the rest does not fit.
        self.entries, self.counters, self.source = entries, counters, source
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

    def _layout(self) -> Layout:
        """Its rule, and what each variable that `build` created is for."""
        raise NotImplementedError

    def _owner(self) -> Any:
        """The optimizer whose variables these are."""
        return self

    def _by_rows(self) -> set[int]:
        """The `id` of each variable that belongs to a table, and so may be moved in parts."""
        return set()

    def _note_loaded(self, source: Hashable) -> None:
        """The variables now hold the state from that source. See tables/keys/loading.py."""

    def save_own_variables(self, store: Any) -> None:
        by_rows = self._by_rows()
        with weight_files.Store(store).writing() as store:
            if self._waiting is not None:
                for key, value in self._waiting_entries().items():
                    store[key] = value
                return
            for i, variable in enumerate(keras_private.own_variables(self._owner())):
                store[str(i)] = variable if id(variable) in by_rows else variable.numpy()
            self._layout().write(store)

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
            saved, name = Layout.of(store), weight_files.Store(store).name()
            if self._check_rule(saved, name):
                self._load(store, weight_files.Store(store).source())

    def _check_rule(self, saved: Layout, name: str | None) -> bool:
        """Whether the state of the named optimizer may be of this one's rule. If not, it warns."""
        guessed = rule_names.guess(name, saved.stock) if name and name != self.name else ""
        rules = saved.rule or guessed, self._layout().rule
        return check_fit(self.name, *map(Optimizer, rules))

    def _load(self, store: Any, source: Hashable) -> bool:
        """Restores state of this one's rule, now or when built. False if it does not fit."""
        if self.built:
            if fits := self._restore(store):
                self._note_loaded(source)
            return fits
        entries = dict(store) if isinstance(store, dict) else weight_files.Store(store).kept()
        # If the state is saved again, it is under this optimizer's name, which may mislead.
        Layout.of(entries)._replace(rule=self._layout().rule).write(entries)
        earlier = self._waiting.counters if self._waiting else [v.numpy() for v in self._counters()]
        self._waiting = _Waiting(entries, earlier, source)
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
                    self._note_loaded(waiting.source)

    def _counters(self) -> list[Any]:
        """The variables that exist before `build`."""
        variables = keras_private.own_variables(self._owner())
        return variables[: len(variables) - len(self._layout().roles)]

    def _restore(self, store: Any, first: int = 0) -> bool:
        """Loads the variables from number `first` on. Returns whether the state fitted."""
        layout, values = self._read(store)
        own_layout, variables = self._layout(), keras_private.own_variables(self._owner())
        if not layout.roles and values and not values[0] and not variables[0].numpy():
            # Saved before it was built, and no step has been taken here either: nothing is lost.
            own_layout, variables = Layout(own_layout.rule), self._counters()
        by_owner = any(owner is not None for owner in layout.owners)
        saved, own = layout.described(values, by_owner), own_layout.described(variables, by_owner)
        if not check_fit(self.name, saved, own):
            return False
        pairs, by_rows = paired(saved.counters, own.counters)[first:], self._by_rows()
        pairs += (pair for i, slots in own.slots.items() for pair in paired(saved.slots[i], slots))
        for variable, value in ((variables[new.place], values[old.place]) for old, new in pairs):
            weight_files.assign(variable, value if id(variable) in by_rows else np.asarray(value))
        return True

    def _read(self, store: Any) -> tuple[Layout, list[Any]]:
        """The saved layout and values, in this optimizer's terms."""
        return Layout.of(store), weight_files.Store(store).values()
