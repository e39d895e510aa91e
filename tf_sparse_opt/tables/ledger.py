"""Who owes a table idle steps, and what any use of the table must therefore do.

Every use of the variable goes through a view, from the moment that this package first sees it:

- A read returns the rows as they would be by now, and never writes.
- A write first catches up every row.
- A traced function does both by the backlog's variables, so it is right whenever it runs. If it is
  traced while no optimizer could defer the table, it does neither, and the table is never deferred.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.protocol import Backend, Owed
from tf_sparse_opt.core import tf_private, tf_views
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.regions import Region
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.core.variables import assign, beside, copies, hand_over
from tf_sparse_opt.rules.idle import Idle
from tf_sparse_opt.tables.backlog import Backlog

_TRACED_EARLY = (
    "a function that uses it was traced before the optimizer was constructed, as by an earlier "
    "`predict` or `fit`. Construct the optimizer first, or go on with a reloaded copy of the model"
)

#: The name scope of the ops that bring a read up to date.
CORRECTION = "tso_correction"

#: The `fused` of each deferring optimizer that is not built yet, and so may defer any table.
expected: dict[Hashable, bool | None] = {}


@dataclass(frozen=True)
class Seat:
    """An optimizer's right to defer a table's steps. One at a time has it."""

    debtor: int
    #: The hyper-parameters under which the steps are put off.
    terms: Hashable
    idle: Idle = field(compare=False)
    #: For each copy of the table, the optimizer's own variables for its slots, by role.
    homes: Sequence[Mapping[str, tf.Variable]] = field(compare=False)


class Ledger:
    def __init__(self, variable: tf.Variable, name: str, was_traced: bool) -> None:
        self._tables = [Parameter(name, tf_views.bare(copy)) for copy in copies(variable)]
        self._copies = [weakref.ref(copy) for copy in copies(variable)]
        self.lock = threading.RLock()
        #: One for each copy, from the first time that one may be needed.
        self.backlogs: list[Backlog] = []
        self.seat: Seat | None = None
        self._replaced = False
        if tf_private.in_lasting_function():
            was_traced |= any(map(tf_private.is_captured, copies(variable)))
        #: Why the table can never be deferred, if so.
        self.obstacle = _TRACED_EARLY if was_traced else None
        #: Whether it is read through `gather`, or belongs to a layer that will do so.
        self.looked_up = False
        #: Whether it was so before its model was saved, and `convert` may make it so again.
        self.convertible = False
        #: Whether a deferring optimizer has been built for it, and that one's `fused`.
        self.has_debtor = False
        self.fused: bool | None = None
        #: Whether a gradient tape has seen all of it read since the last step.
        self.read_whole = False
        #: Who took the last step since then: a debtor's number, or 0 for any other optimizer.
        self.last_stepper: int | None = None
        for index, copy in enumerate(copies(variable)):
            tf_views.view(copy, _TableGuard(self, index))

    @staticmethod
    def can_keep(variable: tf.Variable) -> bool:
        is_table = variable.dtype in (tf.float32, tf.float64) and all(variable.shape or [0])
        return is_table and all(map(tf_views.can_view, copies(variable)))

    def may_be_owed(self, index: int) -> bool:
        """Whether a use of this copy, now or in the function being traced, needs its backlog."""
        if tf.executing_eagerly():
            return self.seat is not None and self.backlogs[index].is_owed()
        return tf_private.in_lasting_function() and self.prepare()

    def owed_to(self, copy: tf.Variable) -> Owed | None:
        """What a read of that copy must take into account, if it bypasses the view."""
        index = next(i for i, each in enumerate(self._copies) if each() is copy)
        return self.backlogs[index].for_reading() if self.may_be_owed(index) else None

    def prepare(self) -> bool:
        """Creates the backlogs. If no optimizer could need them, rules out that one ever will."""
        with self.lock:
            if not self.backlogs and not self.obstacle:
                if (self.looked_up or self.convertible) and (self.has_debtor or expected):
                    with tf.init_scope():
                        self.backlogs = [_backlog_beside(table) for table in self._tables]
                else:
                    self.obstacle = _TRACED_EARLY
            return bool(self.backlogs)

    def backend(self, index: int) -> Backend:
        # `fused=True` is about the step. A lookup or a flush under XLA must still work.
        wish = self.fused if self.has_debtor else next(reversed(expected.values()), None)
        table = self._tables[index]
        return choose(table.variable, table.name, fused=False if wish is False else None)

    def flush(self, index: int | None = None) -> None:
        """Catches up every row of one copy, or of all."""
        for i in range(len(self._tables)) if index is None else [index % len(self._tables)]:
            if self.may_be_owed(i):
                with beside(self._tables[i].variable):
                    self.backlogs[i].flush(self.backend(i))

    def settle(self, index: int, ids: Tensor) -> None:
        """Eagerly catches up some distinct rows of one copy."""
        if self.may_be_owed(index):
            self.backlogs[index].settle(self.backend(index), ids)

    def retire(self) -> None:
        """Another variable is about to take the table's place."""
        self.give_seat(None)
        self._replaced = True

    def give_seat(self, seat: Seat | None) -> None:
        """Eagerly moves one optimizer's slots out of the backlogs, and another's in.

        At every point, the slots are whole in the place that `self.seat` names.
        """
        if self._replaced:
            raise ValueError(
                f"This function was traced before variable '{self._tables[0].name}' was resized. "
                "Make a new `tf.function`."
            )
        if seat == self.seat:
            return
        with self.lock, tf_private.unrecorded():
            if self.seat is not None:
                self.flush()
                for backlog, homes in zip(self.backlogs, self.seat.homes, strict=True):
                    for role, home in homes.items():
                        hand_over(backlog.slots[role], home)
                self.seat = None
                for backlog in self.backlogs:
                    backlog.close()
            if seat is not None:
                for copy in self._copies:
                    tf_views.view_eagerly(copy())
                for backlog, homes in zip(self.backlogs, seat.homes, strict=True):
                    with beside(backlog.table.variable):
                        backlog.open(seat.debtor, seat.idle, homes)
                    for home in homes.values():
                        tf_views.view_eagerly(home)
                self.seat = seat
                for home in (home for homes in seat.homes for home in homes.values()):
                    assign(home, tf.zeros([1, *home.shape[1:]], home.dtype))


def _backlog_beside(table: Parameter) -> Backlog:
    with tf.device(table.variable.device):
        return Backlog(table)


@dataclass(frozen=True, eq=False)
class _TableGuard:
    ledger: Ledger
    index: int

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        return self._current(stored(ids), lambda: tf.cast(ids, tf.int64))

    def whole(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        ledger = self.ledger
        ledger.read_whole |= tf_private.under_tape() and not tf_private.in_scratch_graph()
        # In chunks there are no large temporaries, but forward mode has no derivative for them.
        in_chunks = tf.executing_eagerly() and ledger.may_be_owed(self.index)
        if in_chunks and not tf_private.has_tangent(ledger._tables[self.index].variable):
            return tf.concat([rows(ids) for ids in ledger.backlogs[self.index].chunks()], 0)
        value = stored()
        return self._current(value, lambda: tf.range(value.shape[0], dtype=tf.int64))

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        self.ledger.settle(self.index, ids)
        Region(0, ids).write(self.ledger._tables[self.index].variable, values)

    def before_write(self) -> None:
        self.ledger.flush(self.index)

    def after_write(self) -> None:
        pass

    def may_ever_differ(self) -> bool:
        return self.ledger.prepare()

    def _current(self, stored: Tensor, ids: Callable[[], Tensor]) -> Tensor:
        ledger, index = self.ledger, self.index
        if not ledger.may_be_owed(index):
            return stored
        with tf.name_scope(CORRECTION):
            owed = ledger.backlogs[index].for_reading()
            return ledger.backend(index).caught_up(owed, ids(), stored)
