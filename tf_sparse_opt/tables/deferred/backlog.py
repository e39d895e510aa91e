"""`Backlog`: the variables that record the pending steps of one copy of a table.

A row's stamp says which idle history the row still lacks (see core/stamps.py). Nothing else does,
so a catch-up may be interrupted and run again.

None of this is saved. Checkpoints and exports get the table with its pending steps applied.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np
import tensorflow as tf

from tf_sparse_opt.backends.pending import DEFERRING_OPTIMIZER, HEADER_SIZE, STEPS, Pending
from tf_sparse_opt.backends.portable import idle as stock_ops
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.idle import MOVING_ROLES, ROLES, Factors, Idle
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.rows import chunks, in_chunks
from tf_sparse_opt.storage.variables import assign, move_memory, read
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.host_variables import stays_in_place
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable


class Watcher(Protocol):
    """A tracker of changed rows, which is told of a flush so as not to count it as a change."""

    def around_flush(self) -> contextlib.AbstractContextManager[None]: ...


class Backlog:
    """The stamps, idle histories and slots with which the rows of one copy are caught up.

    A backlog starts blank, with a single row in each variable, so that lookups can be traced before
    any optimizer exists.
    """

    def __init__(self, table: Parameter) -> None:
        self.table = table
        dtype = table.compute_dtype
        row, number = tf.zeros([1, *table.shape[1:]], dtype), tf.zeros([1], dtype)
        nothing = tf.constant([Factors()], dtype)
        self._header = PrivateVariable(tf.zeros([HEADER_SIZE], tf.int64), "header")
        # Floats, which GPUs and TFLite gather and scatter where they lie.
        self._stamps = PrivateVariable(tf.zeros([1], tf.float32), "stamps")
        self._histories = PrivateVariable(tf.zeros([1, 1], tf.float64), "histories", free_axes=2)
        self._factors = (
            PrivateVariable(nothing, "factors"),
            PrivateVariable(nothing, "epoch_factors"),
        )
        #: The deferring optimizer's slots that idle steps touch, by their role.
        self.slots = {
            role: PrivateVariable(
                number if role == "row_v" else row, role, stays_in_place(table.variable)
            )
            for role in ROLES
        }
        #: The `Parameter.projection` that every row is known to satisfy; 0 after an outside write.
        self.projection = PrivateVariable(tf.zeros([1], tf.int64), "projection")
        ring = self._header, self._stamps, self._histories, *self._factors
        self._pending = Pending(table, *ring, self.slots)
        self.variables = (*ring, self.projection, *self.slots.values())
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()

    # An optimizer begins or ends deferring. Both methods are eager.

    def open(self, optimizer: int, idle: Idle, slots: Mapping[str, tf.Variable]) -> None:
        """Takes over the memory of an optimizer's slots. No steps may be pending."""
        assign(self._header, self._header.blank)
        for role, variable in self.slots.items():
            move_memory(slots[role], variable) if role in slots else assign(
                variable, variable.blank
            )
        if "m" in slots:
            m = read(self.slots["m"])
            marks = tf.concat([stock_ops.rest_marks(m[p]) for p in chunks(self.table.shape)], 0)
        else:
            marks = tf.fill([self.table.rows], stamps.AT_REST)
        assign(self._stamps, marks)
        for factors in self._factors:
            assign(factors, tf.tile(factors.blank, [stamps.histories(), 1]))
        assign(self._histories, np.tile(np.array(idle.start)[:, None], stamps.histories()))
        in_use = [1, *(int(role in slots) for role in ROLES)]
        assign(self._header, tf.constant([0, 0, optimizer, *in_use], tf.int64))

    def close(self) -> None:
        """Makes the backlog blank again. No steps may be pending."""
        for variable in self.variables:
            assign(variable, variable.blank)

    def has_steps(self) -> bool:
        return bool(read(self._header).numpy()[STEPS])

    def chunks(self) -> Iterator[Tensor]:
        """Yields the ids of all rows, in chunks."""
        return (ids for _, ids in in_chunks(self.table.shape))

    # Reads.

    def for_reading(self) -> Pending:
        """Returns the variables for a lookup, and declares that the function uses them."""
        moving = (self.slots[role] for role in MOVING_ROLES)
        for variable in (self._header, self._stamps, self._factors[0], *moving):
            variable.declare_use()
        return self._pending

    def for_step(self, idle: Idle) -> Pending:
        """Returns the variables for a step that defers by the closed form `idle`."""
        return replace(self._pending, idle=idle)

    def declare_use(self) -> None:
        """Declares that the function being traced uses all the variables, outside a step."""
        for variable in self.variables:
            variable.declare_use()

    def holds_slots_of(self, optimizer: int) -> Tensor:
        """Whether, at run time, the backlog holds the slots of the optimizer with that number."""
        return tf.equal(self._pending.read_header()[DEFERRING_OPTIMIZER], optimizer)

    def slot_rows(self, backend: Backend, role: str, ids: Tensor) -> Tensor:
        """Returns rows of the deferring optimizer's slot, with their pending steps applied."""
        return backend.gather_slot(self._pending, ids, role)

    # Writes.

    def flush(self, backend: Backend) -> None:
        """Catches up every row, whichever optimizer has deferred its steps."""
        # TensorFlow assigns the first value in a function that only seems to be under XLA.
        if tf_private.in_xla() and not tf_private.has_value(self.table.variable):
            return
        header = self._pending.read_header()

        def flush() -> None:
            for ids in self.chunks() if tf.executing_eagerly() else [self._stamped_ids()]:
                self.settle(backend, ids)
            # Everything starts over, as in a run that is resumed from this state. Every history is
            # emptied before any stamp changes, so that an interruption cannot apply a step twice.
            start = tf.gather(read(self._histories), [stamps.of_now(header[STEPS])], axis=1)
            # Only XLA also flushes a blank backlog, which has one history.
            count = _shape_of(self._histories)[1] if tf_private.in_xla() else stamps.histories()
            assign(self._histories, tf.tile(start, [1, count]))
            for factors in self._factors:
                assign(factors, tf.broadcast_to(factors.blank, _shape_of(factors)))
            assign(self._stamps, read(self._stamps) % 1)
            assign(self._header, header * (np.arange(HEADER_SIZE) != STEPS).astype(np.int64))

        with contextlib.ExitStack() as watching:
            for watcher in list(self.watchers) if tf.executing_eagerly() and header[STEPS] else ():
                watching.enter_context(watcher.around_flush())
            flush() if tf_private.in_xla() else tf.cond(header[STEPS] > 0, flush, lambda: None)

    def settle(self, backend: Backend, ids: Tensor) -> None:
        """Catches up some distinct rows, whichever optimizer has deferred their steps."""
        backend.settle(self._pending, ids)

    def mark_rest(self, ids: Tensor | None = None, may_rest: bool = True) -> None:
        """Records whether distinct rows, by default all, are at rest. Call it after writing `m`.

        With `may_rest=False` the rows are recorded as moving, which is safe before such a write.
        """
        ids = self._stamped_ids() if ids is None else ids
        stock_ops.mark_rest(self._pending.snapshot(), ids, may_rest)

    def _stamped_ids(self) -> Tensor:
        """The ids that have stamps. A blank backlog has one, so a pass over it costs nothing."""
        return tf.range(_shape_of(self._stamps)[0])


def _shape_of(variable: tf.Variable) -> Tensor:
    return tf.raw_ops.VariableShape(input=variable.handle, out_type=tf.int64)
