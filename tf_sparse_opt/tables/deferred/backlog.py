"""The pending steps of one copy of a table, as variables beside it.

A ring holds one history (see rules/idle.py) for each of the last steps. A row's stamp says which
of them is its own, and nothing else does, so a catch-up may be interrupted and run again. Every
step also catches up a small block of rows in turn, so that none falls out of the ring.

None of this is saved. To a checkpoint or an export, the table is caught up.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.portable import idle as stock_ops
from tf_sparse_opt.backends.protocol import Backend, CatchUp, Pending
from tf_sparse_opt.core.scalars import identities
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.idle import HORIZON, MOVING_ROLES, ROLES, Factors, Idle
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region, gated
from tf_sparse_opt.storage.rows import in_parts
from tf_sparse_opt.storage.variables import assign, hand_over, read
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.host_variables import stays_in_place
from tf_sparse_opt.tf_compat.private_variables import Private

#: The entries of the header, which then says for the stamps and each role if it is in use: the
#: steps since the owner came, those since the last flush, the owner's number, and its own count at
#: the last step.
_CLOCK, _STEPS, _OWNER, _LAST_STEP, _IN_USE = range(5)
#: The steps in which every row is swept once. Two histories are always those of no steps.
_PERIOD = HORIZON - 2


class Backlog:
    """It starts blank, with one row in each variable, so that lookups can be traced at once."""

    def __init__(self, table: Parameter) -> None:
        self.table = table
        dtype = table.compute_dtype
        row, number = tf.zeros([1, *table.shape[1:]], dtype), tf.zeros([1], dtype)
        self._header = Private(tf.zeros([_IN_USE + 1 + len(ROLES)], tf.int64), "header")
        # Floats, which GPUs and TFLite gather and scatter where they lie.
        self._stamps = Private(tf.zeros([1], tf.float32), "stamps")
        self._factors = Private(tf.constant([Factors()], dtype), "factors")
        self._histories = Private(tf.zeros([0, HORIZON], tf.float64), "histories")
        #: The owner's slots that idle steps touch, by role.
        self.slots = {
            role: Private(number if role == "row_v" else row, role, stays_in_place(table.variable))
            for role in ROLES
        }
        #: The `Parameter.projection` that every row is known to satisfy; 0 after an outside write.
        self.projection = Private(tf.zeros([1], tf.int64), "projection")
        self._ring = (self._header, self._stamps, self._factors)
        self.variables = (*self._ring, self._histories, self.projection, *self.slots.values())
        self._in_one_call: Any = None

    # Eager only: an optimizer moves in and out.

    def open(self, owner: int, idle: Idle, slots: Mapping[str, tf.Variable]) -> None:
        """Starts afresh with the values of these slots. Nothing may be pending."""
        assign(self._header, self._header.blank)
        for role, variable in self.slots.items():
            hand_over(slots[role], variable) if role in slots else assign(variable, variable.blank)
        assign(self._stamps, tf.zeros([self.table.rows], tf.float32))
        assign(self._factors, tf.tile(self._factors.blank, [HORIZON, 1]))
        assign(self._histories, tf.tile(tf.constant(idle.start, tf.float64)[:, None], [1, HORIZON]))
        in_use = [1, *(int(role in slots) for role in ROLES)]
        assign(self._header, tf.constant([0, 0, owner, 0, *in_use], tf.int64))

    def close(self) -> None:
        """Becomes blank again. Nothing may be pending."""
        for variable in self.variables:
            assign(variable, variable.blank)

    def has_steps(self) -> bool:
        return bool(read(self._header)[_STEPS])

    def chunks(self) -> Iterator[Tensor]:
        """All ids, a few at a time."""
        return (ids for _, ids in in_parts(self.table.shape))

    # Reads.

    def for_reading(self) -> Pending:
        for variable in (*self._ring, *(self.slots[role] for role in MOVING_ROLES)):
            variable.declare_use()
        return self._pending(self._read_header())

    def declare_use(self) -> None:
        """Someone other than a step is about to use all the variables."""
        for variable in (*self._ring, self.projection, *self.slots.values()):
            variable.declare_use()

    def is_owned_by(self, owner: int) -> Tensor:
        return tf.equal(self._read_header()[_OWNER], owner)

    def slot_rows(self, role: str, ids: Tensor) -> Tensor:
        """Rows of the owner's slot, as they would be by now."""
        return stock_ops.caught_up_slot(self._pending(self._read_header()), ids, role)

    # Writes.

    def flush(self, backend: Backend) -> None:
        """Catches up every row, whoever the owner is."""
        header = self._read_header()

        def flush() -> None:
            if tf.executing_eagerly():
                chunks = self.chunks()
            else:  # Under XLA, where this cannot be skipped, a blank backlog costs one row.
                shape = tf.raw_ops.VariableShape(input=self._stamps.handle, out_type=tf.int64)
                chunks = iter([tf.range(shape[0])])
            for ids in chunks:
                self.settle(backend, ids)
            # The sweeps start over, as they do in a run that is resumed from this state.
            assign(self._header, header * (1 - _mask(_STEPS)))

        flush() if tf_private.in_xla() else tf.cond(header[_STEPS] > 0, flush, lambda: None)

    def settle(self, backend: Backend, ids: Tensor) -> None:
        """Catches up some distinct rows, whoever the owner is."""
        header = self._read_header()
        self._catch_up(backend, self._pending(header), ids, _stamp(header[_CLOCK]), None)

    def begin_step(self, backend: Backend, idle: Idle, gate: Gate) -> CatchUp:
        """Catches up this step's share of the rows. Returns what the rows that it moves need."""
        header, share = self._read_header(), -(-self.table.rows // _PERIOD)
        sizes = tf.constant([self.table.rows, share], tf.int64)
        first, now, after = _shared("plan", _plan, header, sizes)
        pending = self._pending(header, idle)
        self._catch_up(backend, pending, first + tf.range(share, dtype=tf.int64), now, gate)
        return CatchUp(pending, idle, after)

    def catch_up(self, backend: Backend, catch_up: CatchUp, region: Region, gate: Gate) -> None:
        ids = tf.range(self.table.rows, dtype=tf.int64) if region.ids is None else region.ids
        self._catch_up(backend, catch_up.pending, ids, catch_up.stamp, gate)

    def add_step(
        self, idle: Idle, coefficients: Any, transform: Transform, calls: Tensor, gate: Gate
    ) -> None:
        """Notes that every other row has missed this step."""
        old, dtype = read(self._histories), self.table.compute_dtype
        old.set_shape([len(idle.start), HORIZON])

        def advance(header: Tensor, old: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            new = idle.advance(tf.unstack(old), coefficients, transform.weight, transform.l2)
            start = tf.constant(idle.start, tf.float64)[:, None]
            is_ahead = (tf.range(HORIZON, dtype=tf.int64) - header[_CLOCK] - 1) % HORIZON < 2
            histories = gated(gate, tf.where(is_ahead, start, tf.stack(new)), old)
            factors = [
                tf.constant(x, tf.float64, [HORIZON]) if isinstance(x, float) else x
                for x in idle.factors(tf.unstack(histories))
            ]
            counted = tf.where(_mask(_LAST_STEP) > 0, calls, header + _mask(_CLOCK, _STEPS))
            header = gated(gate, counted, header)
            return histories, tf.cast(tf.stack(factors, axis=1), dtype), header

        numbers = identities([*coefficients, transform.decay, transform.l2, calls, gate])
        new = _shared((idle, dtype, numbers), advance, self._read_header(), old)
        for variable, value in zip(
            (self._histories, self._factors, self._header), new, strict=True
        ):
            assign(variable, value)

    def _catch_up(
        self, backend: Backend, pending: Pending, ids: Tensor, stamp: Tensor, gate: Gate
    ) -> None:
        if tf.executing_eagerly() and not backend.rank:
            # Several eager ops could be interrupted between a row and its stamp.
            if self._in_one_call is None:
                self._in_one_call = tf.function(
                    lambda *args: backend.catch_up(self._pending(self._read_header()), *args),
                    autograph=False,
                ).get_concrete_function(
                    tf.TensorSpec([None], tf.int64), tf.TensorSpec([]), tf.TensorSpec([], tf.bool)
                )
            self._in_one_call(ids, stamp, tf.constant(True) if gate is None else gate)
        else:
            backend.catch_up(pending, ids, stamp, gate)

    def _pending(self, header: Tensor, idle: Idle | None = None) -> Pending:
        """With the owner's `idle`, it is known which variables are in use."""
        entries = tf.unstack(header)
        flags = entries[_IN_USE:] if idle is None else [True, *(r in idle.roles for r in ROLES)]
        in_use = dict(zip(("stamps", *ROLES), flags, strict=True))
        state = self._stamps, self.slots, read(self._factors)
        return Pending(self.table, *state, in_use, entries[_STEPS], entries[_LAST_STEP])

    def _read_header(self) -> Tensor:
        header = read(self._header)
        header.set_shape(self._header.blank.shape)
        return header


def _mask(*entries: int) -> Tensor:
    return tf.constant([int(i in entries) for i in range(_IN_USE + 1 + len(ROLES))], tf.int64)


def _stamp(clock: Tensor) -> Tensor:
    return tf.cast(clock % HORIZON, tf.float32)


def _plan(header: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first row to sweep, and the stamps of now and of after this step."""
    rows, share = tf.unstack(sizes)
    first = tf.minimum(header[_STEPS] % _PERIOD * share, rows - share)
    return first, _stamp(header[_CLOCK]), _stamp(header[_CLOCK] + 1)


def _shared(key: Hashable, function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Calls a pure function, which is traced once for all tables of a step."""
    if tf.executing_eagerly():
        return function(*tensors)
    traced = tf_private.once_per_graph(
        key, lambda: tf.function(function, autograph=False).get_concrete_function(*tensors)
    )
    return traced(*tensors)
