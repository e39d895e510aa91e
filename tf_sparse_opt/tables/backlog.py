"""The idle steps that one copy of a table is owed, as variables beside it.

A ring holds one history (see rules/idle.py) for each of the last steps. A row's stamp says which
of them is its own, and nothing else does, so a catch-up may be interrupted and run again. Every
step also catches up a small block of rows in turn, so that none falls out of the ring.

None of this is saved. To a checkpoint or an export, the table is caught up and is owed nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.portable import idle as stock_ops
from tf_sparse_opt.backends.protocol import Backend, CatchUp, Owed
from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.host_variables import stays_in_place
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.regions import Region, gated
from tf_sparse_opt.core.rows import in_parts
from tf_sparse_opt.core.scalars import identities
from tf_sparse_opt.core.tf_views import Private
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.core.variables import assign, hand_over, read
from tf_sparse_opt.rules.idle import HORIZON, MOVING_ROLES, ROLES, Factors, Idle

#: The entries of the header, which then says for the stamps and each role if it is in use.
#: `pending` counts the steps since the last flush, and `debtor` is the number of who owes them.
_CLOCK, _PENDING, _DEBTOR, _IN_USE = range(4)
#: The steps in which every row is swept once. Two histories are always those of no steps.
_PERIOD = HORIZON - 2


class Backlog:
    """It starts blank, with one row in each variable, so that lookups can be traced at once."""

    def __init__(self, table: Parameter) -> None:
        self.table = table
        row, number = tf.zeros([1, *table.shape[1:]], table.dtype), tf.zeros([1], table.dtype)
        identity = tf.tile(tf.constant([Factors()], table.dtype), [HORIZON, 1])
        self._header = Private(tf.zeros([_IN_USE + 1 + len(ROLES)], tf.int64), "header")
        # Floats, which GPUs and TFLite gather and scatter where they lie.
        self._stamps = Private(tf.zeros([1], tf.float32), "stamps")
        self._factors = Private(identity, "factors")
        self._histories = Private(tf.zeros([1, HORIZON], tf.float64), "histories")
        #: While an optimizer defers, those of its slots that idle steps touch live here.
        self.slots = {
            role: Private(number if role == "row_v" else row, role, stays_in_place(table.variable))
            for role in ROLES
        }
        #: What a traced read of the table uses.
        moving = (self.slots[role] for role in MOVING_ROLES)
        self.read_state = (self._header, self._stamps, self._factors, *moving)
        self._in_one_call: Any = None

    # Eager only: an optimizer moves in and out.

    def open(self, debtor: int, idle: Idle, slots: Mapping[str, tf.Variable]) -> None:
        """Starts afresh with the values of these slots. Nothing may be owed."""
        assign(self._header, self._header.blank)
        for role, variable in self.slots.items():
            hand_over(slots[role], variable) if role in slots else assign(variable, variable.blank)
        assign(self._stamps, tf.zeros([self.table.rows], tf.float32))
        assign(self._factors, self._factors.blank)
        assign(self._histories, tf.tile(tf.constant(idle.start, tf.float64)[:, None], [1, HORIZON]))
        in_use = [1, *(int(role in slots) for role in ROLES)]
        assign(self._header, tf.constant([0, 0, debtor, *in_use], tf.int64))

    def close(self) -> None:
        """Becomes blank again. Nothing may be owed."""
        for variable in (*self.read_state, self._histories, *self.slots.values()):
            assign(variable, variable.blank)

    def is_owed(self) -> bool:
        return bool(read(self._header)[_PENDING])

    def chunks(self) -> Iterator[Tensor]:
        """All ids, a few at a time."""
        return (ids for _, ids in in_parts(self.table.shape))

    # Reads.

    def for_reading(self) -> Owed:
        for variable in self.read_state:
            variable.declare_use()

        def in_use() -> Tensor:
            # While nothing is owed, the first row of each variable serves as well as any.
            header = self._read_header()
            return tf.unstack(header[_IN_USE:] * tf.minimum(header[_PENDING], 1))

        return Owed(self.table, self._stamps, self.slots, read(self._factors), in_use)

    def slot_rows(self, debtor: int, role: str, home: tf.Variable, ids: Tensor) -> Tensor:
        """Rows of an optimizer's slot: caught up if it has moved in, else from its `home`."""
        header = self._read_header()
        here = tf.equal(header[_DEBTOR], debtor)
        moved_in = stock_ops.caught_up_slot(self._owed(), ids, role)
        return tf.where(here, moved_in, Region(0, ids * tf.cast(~here, tf.int64)).read(home))

    # Writes.

    def flush(self, backend: Backend) -> None:
        """Catches up every row, whoever owes the steps."""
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
            assign(self._header, header * (1 - _mask(_PENDING)))

        flush() if tf_private.in_xla() else tf.cond(header[_PENDING] > 0, flush, lambda: None)

    def settle(self, backend: Backend, ids: Tensor) -> None:
        """Catches up some distinct rows, whoever owes the steps."""
        self._catch_up(backend, self._owed(), ids, _stamp(self._read_header()[_CLOCK]), None)

    def begin_step(self, backend: Backend, idle: Idle, gate: Gate) -> CatchUp:
        """Catches up this step's share of the rows. Returns what the rows that it moves need."""
        header, share = self._read_header(), -(-self.table.rows // _PERIOD)
        sizes = tf.constant([self.table.rows, share], tf.int64)
        first, now, after = _shared("plan", _plan, header, sizes)
        owed = self._owed(idle)
        self._catch_up(backend, owed, first + tf.range(share, dtype=tf.int64), now, gate)
        return CatchUp(owed, idle, after)

    def catch_up(self, backend: Backend, catch_up: CatchUp, region: Region, gate: Gate) -> None:
        ids = tf.range(self.table.rows, dtype=tf.int64) if region.ids is None else region.ids
        self._catch_up(backend, catch_up.owed, ids, catch_up.stamp, gate)

    def add_step(self, idle: Idle, coefficients: Any, transform: Transform, gate: Gate) -> None:
        """Notes that every other row has missed this step."""
        old, dtype = read(self._histories), self.table.dtype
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
            header = gated(gate, header + _mask(_CLOCK, _PENDING), header)
            return histories, tf.cast(tf.stack(factors, axis=1), dtype), header

        numbers = identities([*coefficients, transform.decay, transform.l2, gate])
        new = _shared((idle, dtype, numbers), advance, self._read_header(), old)
        for variable, value in zip(
            (self._histories, self._factors, self._header), new, strict=True
        ):
            assign(variable, value)

    def _catch_up(
        self, backend: Backend, owed: Owed, ids: Tensor, stamp: Tensor, gate: Gate
    ) -> None:
        if tf.executing_eagerly() and not backend.rank:
            # Several eager ops could be interrupted between a row and its stamp.
            if self._in_one_call is None:
                self._in_one_call = tf.function(
                    lambda *args: backend.catch_up(self._owed(), *args), autograph=False
                ).get_concrete_function(
                    tf.TensorSpec([None], tf.int64), tf.TensorSpec([]), tf.TensorSpec([], tf.bool)
                )
            self._in_one_call(ids, stamp, tf.constant(True) if gate is None else gate)
        else:
            backend.catch_up(owed, ids, stamp, gate)

    def _owed(self, idle: Idle | None = None) -> Owed:
        def in_use() -> Sequence[bool | Tensor]:
            if idle is None:
                return tf.unstack(self._read_header()[_IN_USE:])
            return [True, *(role in idle.roles for role in ROLES)]

        return Owed(self.table, self._stamps, self.slots, read(self._factors), in_use)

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
    first = tf.minimum(header[_PENDING] % _PERIOD * share, rows - share)
    return first, _stamp(header[_CLOCK]), _stamp(header[_CLOCK] + 1)


def _shared(key: Hashable, function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Calls a pure function, which is traced once for all tables of a step."""
    if tf.executing_eagerly():
        return function(*tensors)
    traced = tf_private.once_per_graph(
        key, lambda: tf.function(function, autograph=False).get_concrete_function(*tensors)
    )
    return traced(*tensors)
