"""`idle_rows="defer"`: idle steps are put off, and applied in closed form when a row is needed.

A ring holds one history (see rules/idle.py) for each of the last `HORIZON` steps, and each row's
stamp says which of them is its own. Every step also catches up a small block of rows in turn, so
that no row falls further behind than the ring reaches.

None of this is saved: once flushed, the state is the same as when it was new.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.regions import Region, gated
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.core.variables import assign, read
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import HORIZON

CLOCK, STAMPS, HISTORIES, FACTORS = "clock", "stamps", "histories", "factors"

#: The elements that an eager flush handles at once, which bounds its temporaries.
_FLUSH_ELEMENTS = 1 << 22


def initial_state(parameter: Parameter, rule: Rule) -> dict[str, Tensor]:
    idle = rule.idle()
    assert idle is not None
    histories = [tf.fill([HORIZON], tf.constant(x, tf.float64)) for x in idle.start]
    return {
        CLOCK: tf.zeros([], tf.int64),
        STAMPS: tf.zeros([parameter.rows], tf.uint32),
        HISTORIES: tf.stack(histories),
        FACTORS: tf.cast(tf.stack(idle.factors(histories), axis=1), parameter.dtype),
    }


class Backlog:
    """The steps that one copy of a variable has put off, as they stand when this is created."""

    def __init__(self, parameter: Parameter, rule: Rule, backend: Backend) -> None:
        idle = rule.idle()
        assert idle is not None
        self.parameter, self.rule, self.idle = parameter, rule, idle
        self.backend = backend
        self.stamps = parameter.state[STAMPS]
        self.now, self.factors = read(parameter.state[CLOCK]), read(parameter.state[FACTORS])

    def caught_up(self, rows: Tensor, indices: Tensor) -> Tensor:
        """What the stored `rows` at `indices` would be by now. Writes nothing."""
        ids = tf.reshape(indices, [-1])
        stored = tf.reshape(tf.stop_gradient(rows), [-1, *self.parameter.shape[1:]])
        current = self.backend.caught_up(
            self.parameter, self.idle, self.stamps, self.factors, ids, stored
        )
        current = tf.stop_gradient(tf.reshape(current, tf.shape(rows)))
        current.set_shape(rows.shape)
        return _stand_in(rows, current)

    def sweep(self, gate: Gate) -> None:
        """Catches up this step's share of the rows."""
        rows, period = self.parameter.rows, HORIZON - 1
        share = -(-rows // period)
        first = tf.minimum(self.now % period * share, rows - share)
        self._catch_up(first + tf.range(share, dtype=tf.int64), self.now, gate)

    def before_write(self, region: Region, gate: Gate) -> None:
        """Catches up rows that are about to get this step in full."""
        ids = tf.range(self.parameter.rows, dtype=tf.int64) if region.ids is None else region.ids
        self._catch_up(ids, self.now + 1, gate)

    def add_step(self, coefficients: Any, transform: Transform, gate: Gate) -> None:
        """Notes that every other row has missed this step."""
        state = self.parameter.state
        old = read(state[HISTORIES])
        new = self.idle.advance(tf.unstack(old), coefficients, transform.weight, transform.l2)
        start = tf.constant(self.idle.start, tf.float64)[:, None]
        is_next = tf.equal(tf.range(HORIZON, dtype=tf.int64), (self.now + 1) % HORIZON)
        histories = gated(gate, tf.where(is_next, start, tf.stack(new)), old)
        factors = tf.stack(self.idle.factors(tf.unstack(histories)), axis=1)
        assign(state[HISTORIES], histories)
        assign(state[FACTORS], tf.cast(factors, self.parameter.dtype))
        assign(state[CLOCK], gated(gate, self.now + 1, self.now))

    def flush(self) -> None:
        """Catches up every row, and starts afresh."""

        def flush() -> None:
            rows = chunk = self.parameter.rows
            if tf.executing_eagerly():
                chunk = 1 + _FLUSH_ELEMENTS * rows // self.parameter.variable.shape.num_elements()
            for first in range(0, rows, chunk):
                ids = tf.range(first, min(first + chunk, rows), dtype=tf.int64)
                self._catch_up(ids, tf.zeros([], tf.int64), None)
            for name, value in initial_state(self.parameter, self.rule).items():
                if name != STAMPS:
                    assign(self.parameter.state[name], value)

        tf.cond(self.now > 0, flush, lambda: None)

    def _catch_up(self, ids: Tensor, step: Tensor, gate: Gate) -> None:
        stamp = tf.cast(step % HORIZON, tf.uint32)
        self.backend.catch_up(
            self.parameter, self.idle, self.stamps, self.factors, ids, stamp, gate
        )


@tf.custom_gradient
def _stand_in(stored: Tensor, current: Tensor) -> tuple[Tensor, Any]:
    """`current`, with its gradient passed on to `stored` as if that had been up to date."""
    return tf.identity(current), lambda gradient: (gradient, None)
