"""An optimizer's record of which variables are tables that `convert` changed.

The record is saved in the optimizer's config. A subclassed model builds its stock layers again when
it is loaded, and the record lets the optimizer warn of that.
"""

from __future__ import annotations

import warnings
from collections.abc import Container, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.engine.features.accumulation import SUM
from tf_sparse_opt.keras3.regularizers import acts_on_rows, penalize_rows
from tf_sparse_opt.keras3.variables import is_table_of_layer, name_of
from tf_sparse_opt.optimizers.variable_state import VariableState

#: The key of the record in the optimizer's config.
KEY = "converted_tables"


class ConvertedTables:
    """The converted tables, by position among an optimizer's variables: loading changes paths.

    In format 1, `convert` could move a table's L2 regularizer into the optimizer, and the record
    then has its factor. Such a file is loaded with the regularizer on the table again.
    """

    def __init__(self, entries: Sequence[dict[str, Any]] = ()) -> None:
        #: For each table: its `place`, the number of variables as `of`, and in format 1 its `l2`.
        self._entries = {entry["place"]: dict(entry) for entry in entries}
        #: By place, each moved `l2` that `complete_sums` has yet to make up for.
        self._moved: dict[int, float] = {}
        self._warned = False

    def config(self) -> dict[str, Any]:
        """Returns what the record adds to the optimizer's config: nothing, if it is empty."""
        entries = [{"place": place, "of": entry["of"]} for place, entry in self._entries.items()]
        return {KEY: entries} if entries else {}

    def add(self, variables: Sequence[keras.Variable], tables: Container[int]) -> None:
        """Records each of the optimizer's variables whose `id` is in `tables`."""
        for place, variable in enumerate(variables):
            if id(variable) in tables:
                self._entries[place] = {"place": place, "of": len(variables)}

    def match(self, variables: Sequence[keras.Variable], skips_idle_rows: bool) -> None:
        """Applies the record to the variables that the optimizer is being built with.

        The record is dropped if it is for another number of variables. A table whose L2 was moved
        is penalized by its regularizer again: on the rows of the batch if `skips_idle_rows`, and
        otherwise on all rows.
        """
        if any(entry["of"] != len(variables) for entry in self._entries.values()):
            self._entries = {}
        for place, entry in self._entries.items():
            table = variables[place]
            if entry.get("l2") and is_table_of_layer(table) and acts_on_rows(table.regularizer):
                penalize_rows(table, confined=skips_idle_rows)
                self._moved |= {} if skips_idle_rows else {place: entry["l2"]}
            entry.pop("l2", None)

    def complete_sums(self, states: Sequence[VariableState], waiting: int) -> None:
        """Adds the gradient of each moved L2 to accumulated gradients loaded from format 1.

        Those lack it, since the optimizer added it only on an update. `waiting` is the number of
        steps that have been accumulated since the last update.
        """
        moved, self._moved = self._moved, {}
        for place, l2 in moved.items() if waiting else ():
            total = states[place].slots[SUM]
            total.assign_add(waiting * l2 * tf.cast(states[place].variable, total.dtype))

    def warn_of_stock_layers(self, variables: Sequence[keras.Variable]) -> None:
        """Warns once if a recorded table belongs to a stock layer again."""
        stock = [
            name_of(variables[i]) for i in self._entries if not is_table_of_layer(variables[i])
        ]
        if stock and not self._warned:
            self._warned = True
            warnings.warn(
                f"The model was converted before it was saved, but has built stock layers for "
                f"{stock} again, so each step costs as much as those tables. Call `tso.convert` "
                "after loading, with the same arguments.",
                stacklevel=3,
            )
