"""A table's pending steps: who deferred them, and what any use of the table must therefore do.

Every use of the variable goes through a view, whether or not an optimizer defers yet:

- A read returns the rows as they would be by now, and never writes.
- A write first catches up the rows that it may change.
- A traced function does both by the backlog's variables, so it is right whenever it runs.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.portable.idle import caught_up
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.idle import Idle
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import assign, copies, invalidate, move_memory, on_device_of
from tf_sparse_opt.storage.whole_values import move_in_parts
from tf_sparse_opt.tables.deferred.backlog import Backlog
from tf_sparse_opt.tf_compat import call_hooks, tf_private, tf_views
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable

#: The name scope of the ops that bring a read up to date.
CORRECTION = "tso_correction"
#: Seeds the rounding of a catch-up. No variable of a step has this `Parameter.index`.
_ROUNDING_INDEX = 2**20 - 2


@dataclass(frozen=True)
class Owner:
    """The optimizer that defers a table's steps. There is at most one at a time."""

    number: int
    #: The hyper-parameters under which the steps are put off.
    terms: Hashable
    idle: Idle = field(compare=False)
    #: For each copy of the table, the optimizer's own variables for its slots, by role.
    slots: Sequence[Mapping[str, tf.Variable]] = field(compare=False)


class PendingSteps:
    def __init__(self, variable: tf.Variable, name: str, fused: bool | None) -> None:
        self._tables = [
            Parameter(name, tf_views.unguarded_alias(copy), index=_ROUNDING_INDEX)
            for copy in copies(variable)
        ]
        self._copies = [weakref.ref(copy) for copy in copies(variable)]
        self._backlogs: list[Backlog] = []
        self._is_retired = False
        self.lock = threading.RLock()
        self.owner: Owner | None = None
        #: The `fused` of the table's optimizer.
        self.fused = fused
        #: Gives each optimizer of the table a number.
        self.numbers = itertools.count(1)
        #: Whether a gradient tape has seen a dense read of the table since the last step.
        self.had_dense_read = False
        for index, copy in enumerate(copies(variable)):
            tf_views.view(copy, TableGuard(self, index))
        move_in_parts(variable)

    @staticmethod
    def can_hold(variable: tf.Variable) -> bool:
        """Whether the variable is one whose steps could be deferred."""
        is_table = variable.dtype.is_floating and variable.dtype.size > 1
        is_table &= all(variable.shape or [0])
        return is_table and all(
            isinstance(guard, TableGuard)
            if (guard := tf_views.guard_of(c))
            else tf_views.can_view(c)
            for c in copies(variable)
        )

    @property
    def backlogs(self) -> list[Backlog]:
        """One for each copy. They are made when they are first needed."""
        with self.lock:
            if not self._backlogs:
                with tf.init_scope():
                    self._backlogs = list(map(_backlog_beside, self._tables))
            return self._backlogs

    def private_variables(self) -> list[PrivateVariable]:
        return [variable for backlog in self._backlogs for variable in backlog.variables]

    def may_have_steps(self, index: int) -> bool:
        """Whether a use of this copy, now or in the function being traced, needs its backlog."""
        if tf.executing_eagerly():
            return self.owner is not None and self._backlogs[index].has_steps()
        return tf_private.in_lasting_function()

    def backend(self, index: int, outside_step: bool = False) -> Backend:
        """Outside a step, a function gets no first kernel of this package: it may be exported."""
        stock_ops = outside_step and tf.inside_function() and not kernels.in_use()
        # `fused=True` is about the step. A lookup or a flush under XLA must still work.
        table, fused = self._tables[index], False if stock_ops or self.fused is False else None
        return choose(table.variable, table.name, fused=fused)

    def flush(self, index: int | None = None) -> None:
        """Catches up every row of one copy, or of all."""
        for i in range(len(self._tables)) if index is None else [index % len(self._tables)]:
            if self.may_have_steps(i):
                with on_device_of(self._tables[i].variable):
                    self.backlogs[i].flush(self.backend(i))

    def before_plain_step(self, index: int | None = None) -> None:
        """A step that does not defer needs every row of that copy, or of all, caught up.

        Unless its function also defers, that is done before each call, and the graph has no branch.
        """
        if tf_private.in_lasting_function() and call_hooks.hook_of(self) is None:
            call_hooks.before_each_call(Flush(self), Flush(self))
        else:
            self.flush(index)

    def before_outside_write(self, index: int, ids: Tensor | None = None) -> None:
        """Catches up some distinct rows of one copy, or all rows."""
        if self.may_have_steps(index):
            backlog, backend = self.backlogs[index], self.backend(index, outside_step=True)
            backlog.declare_use()
            with on_device_of(self._tables[index].variable):
                backlog.flush(backend) if ids is None else backlog.settle(backend, ids)

    def forget_projection(self, index: int) -> None:
        """Rows of that copy are about to get values that may not satisfy its constraint."""
        if self._backlogs if tf.executing_eagerly() else tf_private.in_lasting_function():
            assign(self.backlogs[index].projection, tf.zeros([1], tf.int64))

    def retire(self) -> None:
        """The table is about to move to other memory."""
        self.set_owner(None)
        self._is_retired = True
        for variable in self.private_variables():
            invalidate(variable)

    def check_current(self) -> None:
        if self._is_retired:
            raise ValueError(
                f"This function was traced before variable '{self._tables[0].name}' was resized or "
                "converted. Make a new `tf.function`."
            )

    def set_owner(self, owner: Owner | None) -> None:
        """Eagerly moves one optimizer's slots out of the backlogs, and another's in.

        At every point, the slots are complete in the place that `self.owner` names.
        """
        if owner == self.owner:
            return
        with self.lock, tf_private.unrecorded():
            if self.owner is not None:
                self.flush()
                for backlog, slots in zip(self.backlogs, self.owner.slots, strict=True):
                    for role, slot in slots.items():
                        move_memory(backlog.slots[role], slot)
                self.owner = None
                for backlog in self.backlogs:
                    backlog.close()
            if owner is not None:
                for copy in self._copies:
                    tf_views.view_eagerly(copy())
                for backlog, slots in zip(self.backlogs, owner.slots, strict=True):
                    with on_device_of(backlog.table.variable):
                        backlog.open(owner.number, owner.idle, slots)
                    for slot in slots.values():
                        tf_views.view_eagerly(slot)
                self.owner = owner
                for slot in (slot for slots in owner.slots for slot in slots.values()):
                    assign(slot, tf.zeros([1, *slot.shape[1:]], slot.dtype))


@dataclass(frozen=True)
class Flush:
    """The hook, and its key, of a function that relies on there being no pending steps."""

    pending: PendingSteps

    def run(self) -> None:
        if self.pending.owner is not None:
            self.pending.flush()

    def nest(self) -> None:
        self.pending.before_plain_step()


def _backlog_beside(table: Parameter) -> Backlog:
    with tf.device(table.variable.device):
        return Backlog(table)


@dataclass(frozen=True, eq=False)
class TableGuard:
    """Stands between one copy of a table and everyone but the step."""

    pending: PendingSteps
    index: int

    def for_reading(self) -> Pending | None:
        """What a read that bypasses the view must take into account."""
        if not self.pending.may_have_steps(self.index):
            return None
        return self.pending.backlogs[self.index].for_reading()

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        if not self.pending.may_have_steps(self.index):
            return stored(ids)
        backend, ids = self.pending.backend(self.index), tf.convert_to_tensor(ids)
        if ids.dtype.is_integer and backend.can_gather(self._variable):
            table = self.pending._tables[self.index]
            return backend.gather(table, tf.cast(ids, tf.int64), self.for_reading())
        return self._current(stored(ids), lambda: tf.cast(ids, tf.int64))

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        pending = self.pending
        pending.had_dense_read |= tf_private.under_tape() and not tf_private.in_dry_run()
        # In chunks there are no large temporaries, but forward mode has no derivative for them.
        in_chunks = tf.executing_eagerly() and pending.may_have_steps(self.index)
        if in_chunks and not tf_private.has_tangent(self._variable):
            return tf.concat([rows(ids) for ids in pending.backlogs[self.index].chunks()], 0)
        value = stored()
        return self._current(value, lambda: tf.range(value.shape[0], dtype=tf.int64))

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        self.pending.before_outside_write(self.index, ids)
        self.pending.forget_projection(self.index)
        Region(0, ids).write(self._variable, values)

    def before_write(self) -> None:
        self.pending.before_outside_write(self.index)
        self.pending.forget_projection(self.index)

    def after_write(self) -> None:
        pass

    @property
    def _variable(self) -> tf.Variable:
        return self.pending._tables[self.index].variable

    def _current(self, stored: Tensor, ids: Callable[[], Tensor]) -> Tensor:
        with tf.name_scope(CORRECTION):
            if (pending := self.for_reading()) is None:
                return stored
            return caught_up(pending.snapshot(), ids(), stored)
