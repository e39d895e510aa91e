"""Decides which part of a `SplitOptimizer` trains each variable."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.keras3.variables import is_table_of_layer, name_of
from tf_sparse_opt.state.description import Optimizer
from tf_sparse_opt.state.fitting import misfit

#: A split is a string with one of these letters for each variable. Files hold it.
TABLES, DENSE = "T", "D"


class SplitChoice(tf.train.experimental.PythonState):
    """The patterns that select a `SplitOptimizer`'s tables, and the split that they gave.

    A `tf.train.Checkpoint` matches slots by position. So it saves the split through this class, and
    restoring into an optimizer with another split raises.
    """

    def __init__(self, select: Sequence[str] | None) -> None:
        self.select = _checked_patterns(select)
        #: Empty until the optimizer is built.
        self.split = ""
        #: The split, with the patterns and shapes for which it holds. The config saves it.
        self.record: dict[str, Any] | None = None
        #: The split of the last checkpoint that was restored, if any.
        self._in_checkpoint = ""

    def selects(self, variable: keras.Variable) -> bool:
        """Returns whether the variable counts as a table: by `select`, or else by its layer."""
        if self.select is not None:
            return any(re.search(pattern, name_of(variable)) for pattern in self.select)
        return is_table_of_layer(variable)

    def make(self, variables: Sequence[keras.Variable]) -> str:
        """Splits the variables, and returns the split.

        A record from a config is reused if its patterns and shapes still hold, because loading a
        model can change the paths that the patterns matched.
        """
        terms = {"select": self.select, "shapes": [list(variable.shape) for variable in variables]}
        if self.record and all(self.record[key] == value for key, value in terms.items()):
            split = self.record["split"]
        else:
            split = "".join(TABLES if self.selects(v) else DENSE for v in variables)
            self._warn_of_misses(variables, split)
        _require_same(self._in_checkpoint, split)
        self.split, self.record = split, {"split": split, **terms}
        return split

    def _warn_of_misses(self, variables: Sequence[keras.Variable], split: str) -> None:
        paths = [name_of(variable) for variable in variables]
        if self.select is None and TABLES not in split:
            warnings.warn(
                "SplitOptimizer found no trainable table of a `tso.layers` layer, so `dense` "
                "trains every variable. Use those layers, or name the tables in `select`. The "
                f"variables are {paths}.",
                stacklevel=4,
            )
        if unmatched := [p for p in self.select or () if not any(re.search(p, x) for x in paths)]:
            warnings.warn(
                f"The patterns {unmatched} in `select` of SplitOptimizer match no trainable "
                f"variable. `dense` trains all that is not selected. The variables are {paths}.",
                stacklevel=4,
            )

    def serialize(self) -> str:
        return self.split or self._in_checkpoint

    def deserialize(self, string_value: str | bytes) -> None:
        saved = tf.compat.as_str(string_value)
        _require_same(saved, self.split)
        self._in_checkpoint = saved


def why_not_alike(saved: str, current: str) -> str:
    """Returns how two splits differ, in words. Empty if they agree, or if either is empty."""
    for name, letter in (("tables", TABLES), ("dense", DENSE)) if saved and current else ():
        places = ([i for i, x in enumerate(split) if x == letter] for split in (saved, current))
        if reason := misfit(*(Optimizer("", slots=dict.fromkeys(each, ())) for each in places)):
            return f"in `{name}`, {reason}"
    return ""


def _require_same(saved: str, current: str) -> None:
    if reason := why_not_alike(saved, current):
        raise ValueError(
            f"The checkpoint holds a SplitOptimizer that split the model in another way: {reason}."
            " To resume, make `select` match the same variables. To take only the weights, restore "
            "the model before you compile it with a new optimizer."
        )


def _checked_patterns(select: Sequence[str] | None) -> list[str] | None:
    """Checks the argument `select`, and returns it as a list or None."""
    if select is None:
        return None
    if not isinstance(select, list | tuple) or not all(isinstance(p, str) for p in select):
        raise TypeError(
            "`select` must be None or a list of strings, each a regular expression for the paths "
            f'of tables, such as ["embeddings$"]. Received: select={select!r}'
        )
    if not select:
        raise ValueError("`select` is empty. Give a pattern, or None for the tables of our layers.")
    for pattern in select:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"{pattern!r} in `select` is not a regular expression: {error}."
            ) from None
    return list(select)
