"""Which of an optimizer's variables are tables that `convert` changed. Its config holds that."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.keras3.regularizers import acts_on_rows, penalize_rows
from tf_sparse_opt.keras3.variables import is_table_of_layer, name_of

#: The key in the config.
KEY = "converted_tables"


class ConvertedTables:
    """Loading a model can change the paths of its variables, so they are known by their places."""

    def __init__(self, entries: Sequence[dict[str, Any]] = ()) -> None:
        #: Each table's `place` among `of` variables. In format 1 also its `l2`, which was moved out
        #: of its regularizer.
        self._entries = {entry["place"]: dict(entry) for entry in entries}
        self._moved: dict[int, float] = {}
        self._warned = False

    def config(self) -> dict[str, Any]:
        entries = [{"place": place, "of": entry["of"]} for place, entry in self._entries.items()]
        return {KEY: entries} if entries else {}

    def add(self, variables: Sequence[Any], place: int) -> None:
        self._entries[place] = {"place": place, "of": len(variables)}

    def match(self, variables: Sequence[Any], is_lazy: bool) -> None:
        """The optimizer is being built. A table whose L2 was moved has its regularizer back."""
        if any(entry["of"] != len(variables) for entry in self._entries.values()):
            self._entries = {}
        for place, entry in self._entries.items():
            table = variables[place]
            if entry.get("l2") and is_table_of_layer(table) and acts_on_rows(table.regularizer):
                penalize_rows(table, confined=is_lazy)
                self._moved |= {} if is_lazy else {place: entry["l2"]}
            entry.pop("l2", None)

    def complete_sums(self, variables: Sequence[Any], sums: Sequence[Any], waiting: int) -> None:
        """In format 1, the gradients that wait lack the share of a moved L2."""
        moved, self._moved = self._moved, {}
        for place, l2 in moved.items() if waiting else ():
            sums[place].assign_add(waiting * l2 * tf.cast(variables[place], sums[place].dtype))

    def warn_of_stock_layers(self, variables: Sequence[Any]) -> None:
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
