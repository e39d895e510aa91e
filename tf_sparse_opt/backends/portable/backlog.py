"""What a deferring step does besides updating its touched rows, in stock ops.

It sweeps some rows, and adds itself to every idle history. See core/stamps.py.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.pending import HEADER_SIZE, LAST_STEP, STEPS, Pending
from tf_sparse_opt.backends.protocol import Job
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.scalars import identities, integer
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.idle import Factors
from tf_sparse_opt.storage.regions import Region, both_gates, gated
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tf_compat import tf_private


class Sweep(NamedTuple):
    """The rows that one step's sweep visits, and what it does with them."""

    ids: Tensor
    #: For each of the ids, whether the row is to be caught up to the start of the sweep epoch.
    is_due: Tensor
    #: The index of the idle history that those rows then get.
    history: Tensor


def plan_sweep(pending: Pending, gate: Gate) -> Sweep:
    """Returns the rows that this step's sweep visits, and which of them it must catch up.

    If `gate` is false, the step is skipped, and no row is to be caught up.
    """
    assert pending.idle is not None
    rows, is_exact = pending.table.rows, pending.idle.is_exact
    per_step = -(-rows // stamps.EPOCH)

    def plan(header: Tensor, sizes: Tensor, factors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (rows, per_step), epoch = tf.unstack(sizes), header[STEPS] // stamps.EPOCH
        first = tf.minimum(header[STEPS] % stamps.EPOCH * per_step, rows - per_step)
        return first, _due_stamps(epoch, factors, is_exact), stamps.of_epoch(epoch)

    inputs = pending.read_header(), integer([rows, per_step]), _read_factors(pending.epoch_factors)
    first, due, history = _call_shared(("sweep", is_exact, inputs[-1].dtype), plan, *inputs)
    ids = first + tf.range(per_step, dtype=tf.int64)
    places = tf.cast(Region(0, ids).read(pending.stamps) * 2, tf.int64)
    return Sweep(ids, both_gates(tf.gather(due, places), gate), history)


def _due_stamps(epoch: Tensor, epoch_factors: Tensor, is_exact: bool) -> Tensor:
    """Returns a mask of the stamps whose rows the sweep catches up in this sweep epoch.

    The mask is indexed by twice the stamp. So each history has two entries: one for its rows that
    are still moving, and one for its rows at rest.
    """
    places = tf.range(stamps.histories(), dtype=tf.int64)
    is_recent = (places > 0) & (places <= stamps.recent())
    of_last_epoch = (places - 1 - (epoch - 1) * stamps.EPOCH) % stamps.recent() < stamps.EPOCH
    expires = tf.where(is_recent, of_last_epoch, tf.equal(places, stamps.of_epoch(epoch + 1)))
    moves_on = ~is_recent & tf.not_equal(places, stamps.of_epoch(epoch))
    # With an exact closed form, a moving row needs rewriting only once its momentum has died out.
    if is_exact:
        factors = Factors(*tf.unstack(epoch_factors, axis=1))
        moves_on &= tf.equal(factors.m_kept, 0) & tf.equal(factors.m_from_w, 0)
    return tf.reshape(tf.stack([expires | moves_on, expires], axis=1), [-1]) & (epoch > 0)


def advance(pending: Pending, job: Job) -> None:
    """Adds the job's step to every idle history, and updates the factors and the header."""
    assert pending.idle is not None
    idle, transform, gate = pending.idle, job.transform, job.gate

    def advanced(header: Tensor, old: Tensor, epoch_factors: Tensor) -> tuple[Tensor, ...]:
        new = idle.advance(tf.unstack(old), job.coefficients, transform.weight, transform.l2)
        steps = header[STEPS] + 1
        ends_epoch = tf.equal(steps % stamps.EPOCH, 0)
        of_epoch = tf.where(ends_epoch, stamps.of_epoch(steps // stamps.EPOCH), integer(-1))
        begin = tf.stack([stamps.of_step(steps), stamps.of_step(steps + 1), of_epoch])
        places = tf.range(stamps.histories(), dtype=tf.int64)
        begins = tf.reduce_any(tf.equal(places, begin[:, None]), axis=0)
        blank = tf.constant([[number] for number in idle.start], tf.float64)
        histories = gated(gate, tf.where(begins, blank, tf.stack(new)), old)
        factors = idle.rounded_factors(tf.unstack(histories), epoch_factors.dtype)
        epoch_factors = tf.where(both_gates(gate, ends_epoch), factors, epoch_factors)
        entries = tf.range(HEADER_SIZE)
        counted = tf.where(tf.equal(entries, STEPS), steps, header)
        counted = tf.where(tf.equal(entries, LAST_STEP), job.calls, counted)
        return histories, factors, epoch_factors, gated(gate, counted, header)

    old = read(pending.histories)
    old.set_shape([len(idle.start), stamps.histories()])
    inputs = pending.read_header(), old, _read_factors(pending.epoch_factors)
    numbers = identities([*job.coefficients, transform.decay, transform.l2, job.calls, gate])
    new = _call_shared((idle, inputs[-1].dtype, numbers), advanced, *inputs)
    changed = pending.histories, pending.factors, pending.epoch_factors, pending.header
    for variable, value in zip(changed, new, strict=True):
        assign(variable, value)


def _read_factors(variable: tf.Variable) -> Tensor:
    factors = read(variable)
    factors.set_shape([stamps.histories(), len(Factors._fields)])
    return factors


def _call_shared(key: Hashable, function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Calls a pure function on the tensors. In a graph, calls with the same `key` share a trace."""
    if tf.executing_eagerly():
        return function(*tensors)
    traced = tf_private.once_per_graph(
        key, lambda: tf.function(function, autograph=False).get_concrete_function(*tensors)
    )
    return traced(*tensors)
