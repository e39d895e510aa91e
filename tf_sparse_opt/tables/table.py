"""The one owner of what is known about a variable, which layers and optimizers both ask."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Hashable
from typing import Any, ClassVar

import tensorflow as tf

from tf_sparse_opt.core import rows, tf_private
from tf_sparse_opt.core.origin import open_control_flow
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.core.variables import HOST
from tf_sparse_opt.tables.ledger import Ledger


class Table:
    """There is one for a variable and all its copies. It never keeps the variable alive."""

    _by_variable: ClassVar[dict[int, Table]] = {}
    _lock = threading.Lock()
    #: The `fused` of the optimizers that were constructed since one was last given its variables.
    upcoming_wishes: ClassVar[set[bool | None]] = set()

    def __init__(self) -> None:
        #: Whether anything reads or writes it by rows.
        self.sparse_access = False
        #: The names of the traced branches and loop bodies that look it up, and hold no step.
        self.control_flow: set[str] = set()
        #: Whether its user was told what a lookup in one of them costs.
        self.warned_of_padding = False
        #: Whether a Keras 3 layer of this package owns it as its table.
        self.owned_by_layer = False
        #: The devices that share out its rows, by its layer's `placement`. Empty if it has none.
        self.devices: tuple[str, ...] = ()
        #: The `l2` that took the place of its regularizer.
        self.l2 = 0.0
        #: Whether Keras 2 has loaded it from a file since its optimizer's last step.
        self.just_loaded = False
        #: For each constraint and axis met so far: the constraint, and whether it mixes slices.
        self.constraints: dict[Hashable, tuple[Any, bool]] = {}
        #: Its deferred steps; None unless it is a variable of Keras 3 that could have any.
        self.ledger: Ledger | None = None
        #: The moving averages that optimizers keep of it, by their `id`.
        self._averages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._traced_without_ledger = False
        self._wishes: set[bool | None] = set()

    @classmethod
    def of(cls, variable: Any) -> Table:
        """The table of a TensorFlow variable, or of the mirrored one of which it is a copy."""
        variable = tf_private.all_copies(variable)
        key = id(variable)
        if key not in cls._by_variable:
            cls._by_variable.setdefault(key, cls())
            weakref.finalize(variable, cls._by_variable.pop, key, None)
        return cls._by_variable[key]

    def reading(self) -> contextlib.AbstractContextManager[Any]:
        """The scope of a lookup's ops. A table on the host is read there, whoever asks."""
        on_host = self.devices == (HOST,) and not tf_private.in_saved_model()
        return tf.device(HOST) if on_host else contextlib.nullcontext()

    def note_lookup(self) -> None:
        self.note_use(by_rows=True)
        self.control_flow |= open_control_flow()

    def note_optimizer(self, fused: bool | None) -> None:
        self._wishes = {fused}
        self.upcoming_wishes.clear()

    def note_average(self, average: tf.Variable) -> None:
        self._averages[id(average)] = average

    @classmethod
    def replace_rows(cls, variable: tf.Variable, ids: Tensor, values: Tensor) -> None:
        """Eagerly writes distinct rows, and their averages, which would bring the old ones back."""
        stored = tf.cast(values, variable.dtype)
        for target in (variable, *cls.of(variable)._averages.values()):
            rows.write(target, ids, stored)

    def fused_reads(self) -> bool | None:
        """The `fused` of its optimizer. False only if each that may become its next has it too."""
        if self._wishes == {True}:
            return True
        return False if self._wishes | self.upcoming_wishes == {False} else None

    def note_use(self, by_rows: bool) -> None:
        """A lookup or a step is about to use the variable."""
        if self.devices and tf_private.in_xla() and not tf_private.in_saved_model():
            raise ValueError(
                'XLA cannot reach a table with `placement="host"` or `"sharded"`. Compile with '
                "`jit_compile=False`, or compile only the part of the model after the lookups."
            )
        self.sparse_access |= by_rows
        self._traced_without_ledger |= self.ledger is None and tf_private.in_lasting_function()

    @classmethod
    def watch(cls, variable: Any, name: str) -> Ledger | None:
        """The variable's ledger, which is started if it can have one."""
        table = cls.of(variable)
        with cls._lock:
            if table.ledger is None and Ledger.can_keep(variable):
                table.ledger = Ledger(variable, name, table._traced_without_ledger)
        return table.ledger
