"""The one owner of what is known about a variable, which layers and optimizers both ask."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, ClassVar

from tf_sparse_opt.core import tf_private


class Table:
    """There is one for a variable and all its copies. It never keeps the variable alive."""

    _by_variable: ClassVar[dict[int, Table]] = {}

    def __init__(self) -> None:
        #: Whether anything reads or writes it by rows.
        self.sparse_access = False
        #: Whether Keras 2 has loaded it from a file since its optimizer's last step.
        self.just_loaded = False
        #: For each constraint and axis met so far: the constraint, and whether it mixes slices.
        self.constraints: dict[Hashable, tuple[Any, bool]] = {}

    @classmethod
    def of(cls, variable: Any) -> Table:
        """The table of a TensorFlow variable, or of the mirrored one of which it is a copy."""
        variable = tf_private.all_copies(variable)
        key = id(variable)
        if key not in cls._by_variable:
            cls._by_variable.setdefault(key, cls())
            weakref.finalize(variable, cls._by_variable.pop, key, None)
        return cls._by_variable[key]
