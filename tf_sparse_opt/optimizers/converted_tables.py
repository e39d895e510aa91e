"""What an optimizer remembers of the tables that `convert` changed. Its config holds it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import is_table_of_layer, name_of
from tf_sparse_opt.tables.table import Table

#: The key in the config.
KEY = "converted_tables"


class ConvertedTables:
    """Loading a model can change the paths of its variables, so they are known by their places."""

    def __init__(self, entries: Sequence[dict[str, Any]] = ()) -> None:
        #: Each has the `place` among `of` variables, the `shape`, and the table's own `l2`.
        self._entries = {entry["place"]: dict(entry) for entry in entries}
        self._warned = False

    def __contains__(self, place: int) -> bool:
        return place in self._entries

    def config(self) -> dict[str, Any]:
        return {KEY: [dict(entry) for entry in self._entries.values()]} if self._entries else {}

    def add(self, variables: Sequence[Any], place: int, l2: float) -> None:
        shape = list(variables[place].shape)
        self._entries[place] = {"place": place, "of": len(variables), "shape": shape, "l2": l2}

    def resize(self, place: int, shape: Sequence[int]) -> None:
        if place in self:
            self._entries[place]["shape"] = list(shape)

    def largest_l2(self) -> float:
        return max((entry["l2"] for entry in self._entries.values()), default=0.0)

    def l2(self, place: int, variable: Any) -> float:
        """Zero while the table has its regularizer back, as in a model that builds its layers."""
        stands_in = place in self and getattr(variable, "regularizer", None) is None
        return float(self._entries[place]["l2"]) if stands_in else 0.0

    def match(self, variables: Sequence[Any]) -> None:
        """The optimizer is being built with these variables. No L2 term is lost in silence."""
        if not all(
            entry["of"] == len(variables) and list(entry["shape"]) == list(variables[place].shape)
            for place, entry in self._entries.items()
        ):
            if self.largest_l2():
                warnings.warn(
                    "The optimizer holds an `l2` for tables of a converted model, but is built "
                    "with other variables, and drops it. Make the same layers trainable as before, "
                    "or give the tables an L2 regularizer and call `tso.convert` again.",
                    stacklevel=3,
                )
            self._entries = {}
        for place, variable in enumerate(variables):
            table = Table.of(keras_private.tf_variable(variable))
            if place in self:
                table.l2 = self._entries[place]["l2"]
            elif table.l2 and variable.regularizer is None:
                warnings.warn(
                    f"`tso.convert` moved the L2 regularizer of '{name_of(variable)}' into an "
                    "earlier optimizer, and this one lacks it. To keep it, call "
                    "`tso.convert(model)` again after `compile`.",
                    stacklevel=3,
                )

    def warn_of_stock_layers(self, variables: Sequence[Any]) -> None:
        stock = [
            name_of(variables[i]) for i in self._entries if not is_table_of_layer(variables[i])
        ]
        if stock and not self._warned:
            self._warned = True
            warnings.warn(
                f"The model was converted before it was saved, but has built stock layers for "
                f"{stock} again. The results are right, and each step costs as much as those "
                "tables. Call `tso.convert(model)` after loading.",
                stacklevel=3,
            )
