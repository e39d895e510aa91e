"""Which part of a `SplitOptimizer` trains which variable."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.keras3.variables import is_table_of_layer, name_of
from tf_sparse_opt.state.description import Optimizer
from tf_sparse_opt.state.fitting import misfit

#: A split is a string with one of these for each variable. Files hold it.
TABLES, DENSE = "T", "D"


class Choice(tf.train.experimental.PythonState):
    """The rule that splits the variables, and the split that it made.

    A `tf.train.Checkpoint` matches slots by position, so it holds the split to compare with.
    """

    def __init__(self, select: Any) -> None:
        self.select = _patterns(select)
        #: Empty until the optimizer is built.
        self.split = ""
        #: For the config: the split, and the patterns and shapes that it holds for.
        self.record: dict[str, Any] | None = None
        self._in_checkpoint = ""

    def selects(self, variable: Any) -> bool:
        """Whether the rule takes the variable for a table."""
        if self.select is not None:
            return any(re.search(pattern, name_of(variable)) for pattern in self.select)
        return is_table_of_layer(variable)

    def make(self, variables: Sequence[Any]) -> str:
        """Splits the variables. Loading a model can change their paths, so a record comes first."""
        terms = {"select": self.select, "shapes": [list(variable.shape) for variable in variables]}
        if self.record and all(self.record[key] == value for key, value in terms.items()):
            split = self.record["split"]
        else:
            split = "".join(TABLES if self.selects(v) else DENSE for v in variables)
            self._warn_of_misses(variables, split)
        _require_same(self._in_checkpoint, split)
        self.split, self.record = split, {"split": split, **terms}
        return split

    def _warn_of_misses(self, variables: Sequence[Any], split: str) -> None:
        paths = [name_of(variable) for variable in variables]
        if self.select is None and TABLES not in split:
            warnings.warn(
                "SplitOptimizer found no trainable table of a `tso.layers` layer, so `dense` "
                "trains every variable. Use those layers, or name the tables in `select`. The "
                f"variables are {paths}.",
                stacklevel=4,
            )
        if idle := [p for p in self.select or () if not any(re.search(p, x) for x in paths)]:
            warnings.warn(
                f"The patterns {idle} in `select` of SplitOptimizer match no trainable variable. "
                f"`dense` trains all that is not selected. The variables are {paths}.",
                stacklevel=4,
            )

    def serialize(self) -> str:
        return self.split or self._in_checkpoint

    def deserialize(self, string_value: str | bytes) -> None:
        saved = tf.compat.as_str(string_value)
        _require_same(saved, self.split)
        self._in_checkpoint = saved


def why_not_alike(saved: str, current: str) -> str:
    """What `misfit` says of the parts of two splits. Empty if either optimizer was not built."""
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


def _patterns(select: Any) -> list[str] | None:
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
