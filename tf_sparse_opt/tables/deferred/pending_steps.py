"""`PendingSteps`: which optimizer defers a table's steps, and the backlogs that record them.

docs/architecture.md draws the states that a table goes through.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.idle import Idle
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.variables import assign, copies, invalidate, move_memory, on_device_of
from tf_sparse_opt.tables.deferred.backlog import Backlog
from tf_sparse_opt.tf_compat import call_hooks, tf_private, tf_views
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable

#: Seeds the rounding of a catch-up. No variable of a step has this `Parameter.index`.
_ROUNDING_INDEX = 2**20 - 2


@dataclass(frozen=True)
class DeferringOptimizer:
    """The optimizer that defers a table's steps. A table has at most one at a time."""

    number: int
    #: The hyper-parameters that the closed form depends on. A change of them forces a flush.
    terms: Hashable
    idle: Idle = field(compare=False)
    #: For each copy of the table, the optimizer's own variables for its slots, by role.
    slots: Sequence[Mapping[str, tf.Variable]] = field(compare=False)


class PendingSteps:
    """The pending steps of a table or a shard, with one backlog for each of its copies."""

    def __init__(self, variable: tf.Variable, name: str, fused: bool | None) -> None:
        self._tables = [
            Parameter(name, tf_views.unguarded_alias(copy), index=_ROUNDING_INDEX)
            for copy in copies(variable)
        ]
        self._copies = [weakref.ref(copy) for copy in copies(variable)]
        self._backlogs: list[Backlog] = []
        self._is_retired = False
        self.lock = threading.RLock()
        self.optimizer: DeferringOptimizer | None = None
        #: The `fused` argument of the table's optimizer.
        self.fused = fused
        #: Gives each optimizer of the table a number.
        self.numbers = itertools.count(1)
        #: Whether a gradient tape has seen a dense read of the table since the last step.
        self.had_dense_read = False

    @property
    def backlogs(self) -> list[Backlog]:
        """The backlog of each copy of the table. They are created when they are first needed."""
        with self.lock:
            if not self._backlogs:
                with tf.init_scope():
                    self._backlogs = list(map(_backlog_beside, self._tables))
            return self._backlogs

    def private_variables(self) -> list[PrivateVariable]:
        return [variable for backlog in self._backlogs for variable in backlog.variables]

    def may_have_steps(self, index: int) -> bool:
        """Whether the copy at `index` has pending steps or, in a trace, may come to have."""
        if tf.executing_eagerly():
            return self.optimizer is not None and self._backlogs[index].has_steps()
        return tf_private.in_lasting_function()

    def backend(self, index: int, outside_step: bool = False) -> Backend:
        """Chooses the back end that catches up the copy at `index`.

        With `outside_step`, a function that has none of this package's ops so far gets none, since
        it may be exported.
        """
        stock_ops = outside_step and tf.inside_function() and not kernels.in_use()
        # `fused=True` is about the step. A lookup or a flush under XLA must still work.
        table, fused = self._tables[index], False if stock_ops or self.fused is False else None
        return choose(table.variable, table.name, fused=fused)

    def flush(self, index: int | None = None) -> None:
        """Catches up every row of the copy at `index`, or of all copies."""
        for i in range(len(self._tables)) if index is None else [index % len(self._tables)]:
            if self.may_have_steps(i):
                with on_device_of(self._tables[i].variable):
                    self.backlogs[i].flush(self.backend(i))

    def before_plain_step(self, index: int | None = None) -> None:
        """Flushes the copy at `index`, or all copies, for a step that does not defer.

        In a trace the flush becomes a call hook, so that the graph needs no branch. Only a function
        that also defers must flush within its graph.
        """
        if tf_private.in_lasting_function() and call_hooks.hook_of(self) is None:
            call_hooks.before_each_call(Flush(self), Flush(self))
        else:
            self.flush(index)

    def before_outside_write(self, index: int, ids: Tensor | None = None) -> None:
        """Catches up distinct rows of one copy, by default all, for a write that is no step."""
        if self.may_have_steps(index):
            backlog, backend = self.backlogs[index], self.backend(index, outside_step=True)
            backlog.declare_use()
            with on_device_of(self._tables[index].variable):
                backlog.flush(backend) if ids is None else backlog.settle(backend, ids)

    def forget_projection(self, index: int) -> None:
        """Records that rows of one copy may no longer satisfy the table's constraint."""
        if self._backlogs if tf.executing_eagerly() else tf_private.in_lasting_function():
            assign(self.backlogs[index].projection, tf.zeros([1], tf.int64))

    def retire(self) -> None:
        """Applies the pending steps and frees the backlogs, as the table moves to other memory."""
        self.set_deferring_optimizer(None)
        self._is_retired = True
        for variable in self.private_variables():
            invalidate(variable)

    def check_current(self) -> None:
        """Raises after `retire`, when only functions that were traced before it can get here."""
        if self._is_retired:
            raise ValueError(
                f"This function was traced before variable '{self._tables[0].name}' was resized or "
                "converted. Make a new `tf.function`."
            )

    def set_deferring_optimizer(self, optimizer: DeferringOptimizer | None) -> None:
        """Changes the deferring optimizer, or with None ends the deferral. It must be eager.

        The table is flushed, the old optimizer gets its slots back, and the new one's move into the
        backlogs. Wherever this is interrupted, the slots are complete in the place where they are
        looked for.
        """
        if optimizer == self.optimizer:
            return
        with self.lock, tf_private.unrecorded():
            if self.optimizer is not None:
                self.flush()
                for backlog, slots in zip(self.backlogs, self.optimizer.slots, strict=True):
                    for role, slot in slots.items():
                        move_memory(backlog.slots[role], slot)
                self.optimizer = None
                for backlog in self.backlogs:
                    backlog.close()
            if optimizer is not None:
                for copy in self._copies:
                    tf_views.view_eagerly(copy())
                for backlog, slots in zip(self.backlogs, optimizer.slots, strict=True):
                    with on_device_of(backlog.table.variable):
                        backlog.open(optimizer.number, optimizer.idle, slots)
                    for slot in slots.values():
                        tf_views.view_eagerly(slot)
                self.optimizer = optimizer
                for slot in (slot for slots in optimizer.slots for slot in slots.values()):
                    assign(slot, tf.zeros([1, *slot.shape[1:]], slot.dtype))


@dataclass(frozen=True)
class Flush:
    """The call hook of a function that needs the table to have no pending steps."""

    pending: PendingSteps

    def run(self) -> None:
        if self.pending.optimizer is not None:
            self.pending.flush()

    def nest(self) -> None:
        self.pending.before_plain_step()


def _backlog_beside(table: Parameter) -> Backlog:
    with tf.device(table.variable.device):
        return Backlog(table)
