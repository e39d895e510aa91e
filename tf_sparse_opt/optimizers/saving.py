"""Saves and loads an optimizer's state in `.keras` and `.weights.h5` files.

Keras gives each optimizer a store, which works like a dict. Its entries "0", "1", ... hold the
optimizer's variables, as in Keras. The entry "layout" holds a `Layout`, which says what they mean,
so that they are never loaded into an optimizer that they do not fit.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Array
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
    """Returns whether the saved state fits `own`. If not, warns about the optimizer `name`."""
    if not (reason := misfit(saved, own)):
        return True
    if saved.rule == rule_names.SCALER != own.rule:
        reason += ". The file holds the state inside a LossScaleOptimizer, so wrap this one too"
    elif saved.rule.startswith(rule_names.UNKNOWN):
        reason += ". Only its name tells its rule. If that is this one's, pass the same `name`"
    warn_not_loaded(name, reason)
    return False


def is_absent(store: Any, optimizer: keras.Optimizer) -> bool:
    """Returns whether the store is empty, as when the saved model was not compiled.

    The optimizer then keeps its state. This function warns of that if it has taken steps.
    """
    if weight_files.Store(store).keys():
        return False
    if keras_private.call_counter(optimizer).numpy():
        warn_not_loaded(optimizer.name, "the file holds none, so it keeps that of its own steps")
    return True


@dataclass(eq=False)
class WaitingState:
    """State that was loaded before the optimizer was built, and waits for `build`."""

    #: A copy of the store's entries.
    entries: dict[str, Any]
    #: The values that the counters had before loading. They are put back if the slots do not fit.
    old_counters: list[Array]
    #: Identifies the reading of a file from which the state came. See tables/keys/loading.py.
    source: Hashable
    #: Is called with the variables that come to hold the state.
    on_use: Callable[[list[Any]], None] = lambda variables: None
    #: The objects that represent the state when a `tf.train.Checkpoint` saves it.
    children: dict[str, tf.Module] = field(default_factory=dict)


class SavedState:
    """Mixin that saves an optimizer's variables with their layout, and loads them if they fit.

    State that is loaded before `build` waits until then. State that does not fit is left out, with
    a warning.
    """

    name: str
    built: bool
    _waiting: WaitingState | None = None
    #: Set by a loss scaler that has handed this optimizer the state from the scaler's own store.
    #: Keras visits this optimizer next, and that load must do nothing.
    _skips_next_load = False

    def _layout(self) -> Layout:
        """Returns the optimizer's rule, and the meaning of each variable after the counters."""
        raise NotImplementedError

    def _target(self) -> keras.Optimizer:
        """Returns the optimizer whose variables are saved and loaded."""
        return self

    def _table_slot_ids(self) -> set[int]:
        """Returns the `id` of each state variable of a table. Those are copied in chunks."""
        return set()

    def _note_loaded(self, source: Hashable) -> None:
        """Tells keyed tables that the state came from `source`. See tables/keys/loading.py."""

    def save_own_variables(self, store: Any) -> None:
        of_tables = self._table_slot_ids()
        with weight_files.Store(store).writing() as store:
            if self._waiting is not None:
                for key, value in self._with_current_counters(self._waiting.entries).items():
                    store[key] = value
                return
            for i, variable in enumerate(keras_private.own_variables(self._target())):
                store[str(i)] = variable if id(variable) in of_tables else variable.numpy()
            self._layout().write(store)

    def _with_current_counters(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Returns loaded entries with the step count and learning rate that the optimizer has now.

        Either may have been set since the entries were loaded.
        """
        return entries | {key: v.numpy() for key, v in self._counters_in(entries).items()}

    def _counters_in(self, entries: dict[str, Any]) -> dict[str, keras.Variable]:
        """Returns the counters, by key, for which these entries have a scalar."""
        counters = {str(i): variable for i, variable in enumerate(self._counters())}
        return {key: v for key, v in counters.items() if key in entries and not entries[key].shape}

    def load_own_variables(self, store: Any) -> None:
        if self._skips_next_load:
            self._skips_next_load = False
        elif not is_absent(store, self._target()):
            entries = weight_files.Store(store)
            if self._check_rule(Layout.of(store), entries.name()):
                self._load(store, entries.source())

    def _check_rule(self, saved: Layout, name: str | None) -> bool:
        """Returns whether the saved rule may be this optimizer's. If not, it warns.

        If the layout has no rule, it is guessed from `name`, the saved optimizer's name. A name
        that equals this optimizer's is taken to mean the same rule.
        """
        guessed = rule_names.guess(name, saved.stock) if name and name != self.name else ""
        rules = saved.rule or guessed, self._layout().rule
        return check_fit(self.name, *map(Optimizer, rules))

    def _load(self, store: Any, source: Hashable) -> bool:
        """Loads state that has passed `_check_rule`, or keeps it for `build`.

        Returns False if the optimizer is built and the state does not fit.
        """
        if self.built:
            if fits := self._restore(store):
                self._note_loaded(source)
            return fits
        entries = dict(store) if isinstance(store, dict) else weight_files.Store(store).kept()
        # Record the rule. If the state is saved again before `build`, it goes under this
        # optimizer's name, from which a wrong rule might be guessed.
        Layout.of(entries)._replace(rule=self._layout().rule).write(entries)
        old = self._waiting.old_counters if self._waiting else [v.numpy() for v in self._counters()]
        self._waiting = WaitingState(entries, old, source)
        # The step count and the rate exist already, and callbacks may read or set them at once.
        for key, variable in self._counters_in(entries).items():
            variable.assign(entries[key])
        return True

    def _load_waiting_state(self, discard: bool = False) -> None:
        """Loads the state that has waited for `build`, if there is any.

        If it does not fit, or with `discard`, it is dropped and the counters get their old values.
        """
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return
        with keras_private.creating_variables(keras_private.strategy(self._target())):
            if discard or not self._restore(waiting.entries, first=len(waiting.old_counters)):
                for variable, value in zip(self._counters(), waiting.old_counters, strict=False):
                    variable.assign(value)
            else:
                waiting.on_use(keras_private.own_variables(self._target()))
                self._note_loaded(waiting.source)

    def _counters(self) -> list[keras.Variable]:
        """Returns the variables that the layout omits, such as the step count and learning rate."""
        variables = keras_private.own_variables(self._target())
        return variables[: len(variables) - len(self._layout().roles)]

    def _restore(self, store: Any, first: int = 0) -> bool:
        """Assigns the saved values if they fit, and returns whether they did.

        The counters before position `first` are left alone, because they have been loaded already.
        """
        layout, values = self._read(store)
        own_layout, variables = self._layout(), keras_private.own_variables(self._target())
        if not layout.roles and values and not values[0] and not variables[0].numpy():
            # Saved before it was built, and no step has been taken here either: nothing is lost.
            own_layout, variables = Layout(own_layout.rule), self._counters()
        by_owner = any(owner is not None for owner in layout.owners)
        saved, own = layout.described(values, by_owner), own_layout.described(variables, by_owner)
        if not check_fit(self.name, saved, own):
            return False
        pairs, of_tables = paired(saved.counters, own.counters)[first:], self._table_slot_ids()
        pairs += (pair for i, slots in own.slots.items() for pair in paired(saved.slots[i], slots))
        for variable, value in ((variables[new.place], values[old.place]) for old, new in pairs):
            weight_files.assign(variable, value if id(variable) in of_tables else np.asarray(value))
        return True

    def _read(self, store: Any) -> tuple[Layout, list[Any]]:
        """Returns the saved layout and values. A subclass may translate those of other writers."""
        return Layout.of(store), weight_files.Store(store).values()
