"""Catching up rows in stock ops: applying the closed form of idle steps (see rules/idle.py)."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace

import tensorflow as tf

from tf_sparse_opt.backends.pending import Pending, Snapshot
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.stamps import AT_REST, of_step
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.idle import MOVING_ROLES, ROLES, Factors
from tf_sparse_opt.storage import precision, variables
from tf_sparse_opt.storage.regions import Region, Write, along, both_gates, gated, store
from tf_sparse_opt.tf_compat import converters, tf_private
from tf_sparse_opt.tf_compat.rewrites import as_written


def catch_up(
    pending: Pending,
    ids: Tensor,
    history: Tensor,
    gate: Gate = None,
    at_epoch: bool = False,
    may_rest: bool = True,
) -> None:
    """Applies the pending steps of distinct rows to their weights and slots, and restamps them.

    Args:
        history: The index of the idle history that the rows get.
        gate: Whether to write: one bool, one for each row, or None for always.
        at_epoch: Whether to catch up only to the start of the sweep epoch, and not to now.
        may_rest: Whether the stamp of a row whose momentum is zero says that it is at rest.
    """
    if not tf.executing_eagerly():
        with as_written(not tf_private.in_xla()):  # Every copy must get the same bits.
            _catch_up(pending.snapshot(at_epoch), ids, history, gate, may_rest)
        return
    # One traced function does it all, or Ctrl-C could come between writing a row and its stamp.
    if (key := (at_epoch, may_rest)) not in pending.traces:
        any_optimizer = replace(pending, idle=None)

        def traced(ids: Tensor, history: Tensor, gate: Tensor) -> None:
            _catch_up(any_optimizer.snapshot(at_epoch), ids, history, gate, may_rest)

        specs = tf.TensorSpec([None], tf.int64), history, tf.TensorSpec([None], tf.bool)
        pending.traces[key] = tf.function(traced, autograph=False).get_concrete_function(*specs)
    pending.traces[key](ids, history, tf.reshape(True if gate is None else gate, [-1]))


def _catch_up(snapshot: Snapshot, ids: Tensor, history: Tensor, gate: Gate, may_rest: bool) -> None:
    rows, rank = Region(0, ids), len(snapshot.table.shape)
    across = None if gate is None else along(gate, 0, rank)
    w = precision.load(snapshot.table, rows)
    stamps, slots = _gathered(snapshot, ids, ROLES)
    factors, slots = _broadcast(snapshot, stamps, slots)
    new_w, key = factors.weights(w, slots), snapshot.rounding_key()
    store(precision.writes(snapshot.table, rows, new_w, w, across, key))
    new = {role: factors.slot(role, w, slots) for role in slots}
    for role, old in slots.items():
        in_use = None if snapshot.in_use[role] is True else snapshot.in_use[role] > 0
        new[role] = gated(both_gates(across, in_use), new[role], old)
        _region(snapshot, role, ids).write(snapshot.slots[role], _as_stored(role, new[role], ids))
    stamp = tf.zeros_like(stamps) + tf.cast(history, tf.float32)
    if may_rest:
        stamp += rest_marks(new["m"]) if "m" in new else AT_REST
    _region(snapshot, "stamps", ids).write(snapshot.stamps, gated(gate, stamp, stamps))


def rest_marks(m: Tensor) -> Tensor:
    """Returns what to add to each row's stamp: `AT_REST` if its momentum `m` is zero, else 0."""
    is_at_rest = tf.reduce_all(tf.equal(m, 0), list(range(1, m.shape.rank)))
    return tf.cast(is_at_rest, tf.float32) * AT_REST


def mark_rest(snapshot: Snapshot, ids: Tensor, may_rest: bool = True) -> None:
    """Records in the stamps of distinct rows whether they are at rest, by their stored momentum.

    With `may_rest=False`, it records that none of them is at rest.
    """
    stamps, slots = _gathered(snapshot, ids, ["m"] * may_rest)
    marks = rest_marks(slots["m"]) if may_rest else 0
    _region(snapshot, "stamps", ids).write(snapshot.stamps, tf.floor(stamps) + marks)


def within_update(
    pending: Pending, rows: Region, w: Tensor, slots: Mapping[str, Tensor], gate: Gate
) -> tuple[Tensor, dict[str, Tensor], list[Write]]:
    """Catches up rows for a step that is about to update them, and writes nothing.

    Returns the caught-up weights, the caught-up slots by name, and the write that gives the rows
    the stamp of this step.
    """
    assert pending.idle is not None
    snapshot, roles = pending.snapshot(), pending.idle.roles
    stamps, _ = _gathered(snapshot, rows.ids, ())
    factors, _ = _broadcast(snapshot, stamps, {})
    by_role = {role: slots[name] for role, name in roles.items()}
    new = {name: factors.slot(role, w, by_role) for role, name in roles.items()}
    stamp = tf.cast(of_step(snapshot.steps + 1), tf.float32)
    stamped = Write(rows, pending.stamps, gated(gate, tf.zeros_like(stamps) + stamp, stamps))
    return factors.weights(w, by_role), {**slots, **new}, [stamped]


def caught_up(snapshot: Snapshot, ids: Tensor, stored: Tensor) -> Tensor:
    """Returns the rows `stored`, which were read at `ids`, with their pending steps applied.

    `ids` may have any shape. Nothing is written, and a gradient passes on to `stored` as if those
    rows were up to date.
    """
    any_steps = tf.minimum(snapshot.steps, 1)
    if _may_branch(snapshot, stored):
        rows = _in_branch(snapshot, ids, converters.without_bfloat16(stored), any_steps)
        return tf.cast(rows, stored.dtype)
    # While nothing is pending, reading row 0 for every id gives the same result, and is cheaper.
    change = _correction(snapshot, stored, *_gathered(snapshot, ids * any_steps, MOVING_ROLES))
    if tf_private.in_xla():
        # XLA compiles for the variables' current shapes, so for a blank backlog it drops all this.
        rows = tf.raw_ops.VariableShape(input=snapshot.stamps.handle, out_type=tf.int64)[0]
        change = tf.where(
            tf.equal(rows, integer(snapshot.table.rows)), change, tf.zeros_like(change)
        )
    return _corrected(stored, change)


def _may_branch(snapshot: Snapshot, stored: Tensor) -> bool:
    """Whether a lookup can use a `tf.cond` to skip the catching up while nothing is pending.

    In training on a GPU it must not, since a branch makes the GPU wait for the host in every step.
    """
    if tf.executing_eagerly() or tf_private.in_xla() or tf_private.in_vectorized_map():
        return False
    trains_on_gpu = tf_private.under_tape() and variables.is_on_gpu(snapshot.table.variable)
    return not (trains_on_gpu or tf_private.has_tangent(stored))


def _in_branch(snapshot: Snapshot, ids: Tensor, stored: Tensor, any_steps: Tensor) -> Tensor:
    """Computes `caught_up` with a `tf.cond`, which reads no slot while nothing is pending.

    `stored` holds the rows at `ids` as they lie in memory. `any_steps` is 1 if steps are pending,
    and otherwise 0.
    """
    # These small ops wait for the gather of `stored`. Run beside it, they would hold it up.
    with tf.control_dependencies([stored]):
        size = tf.size(tf.identity(ids), tf.int64)
    count, row_shape = size * any_steps, snapshot.table.shape[1:]
    # Outside the branch, since TFLite cannot convert a gather from a variable inside one.
    stamps, slots = _gathered(snapshot, tf.reshape(ids, [-1])[:count], MOVING_ROLES)
    # A read is placed on its variable's device, whatever device is asked for. TensorFlow cannot
    # place a branch on another device if it takes such a read directly, so identities come between.
    reads = stored, stamps, slots, snapshot.factors
    stored, stamps, slots, factors = tf.nest.map_structure(tf.identity, reads)
    snapshot = replace(snapshot, factors=factors)

    def changed() -> Tensor:
        # TFLite checks the shapes in a branch that does not run, and there `count` is 0.
        w = tf.reshape(stored, [size, *row_shape])[:count]
        rest = [[integer(0), size - count], *[integer([0, 0])] * len(row_shape)]
        change = tf.pad(_correction(snapshot, w, stamps, slots), rest)
        return _corrected(stored, tf.reshape(change, tf.shape(stored, tf.int64)))

    def in_branch() -> Tensor:
        rows = tf.cond(any_steps > 0, changed, lambda: stored)
        if not variables.is_on_gpu(snapshot.table.variable):
            tf_private.keep_as_one_op(rows)
        return rows

    if tf_private.in_loop():  # The conversion to ONNX loses the shapes of a loop with a branch.
        used = tf.nest.flatten([any_steps, size, count, stored, stamps, slots, factors])
        rows = converters.with_convertible_form(uuid.uuid4().hex, in_branch, changed, used)
    else:
        rows = in_branch()
    rows.set_shape(stored.shape)
    return rows


def _correction(
    snapshot: Snapshot, stored: Tensor, stamps: Tensor, slots: Mapping[str, Tensor]
) -> Tensor:
    """Returns what the pending steps add to the stored rows, in the compute dtype."""
    w = tf.cast(tf.stop_gradient(stored), snapshot.table.compute_dtype)
    factors, slots = _broadcast(snapshot, stamps, slots)
    return factors.weights(w, slots) - w


def _corrected(stored: Tensor, change: Tensor) -> Tensor:
    """Returns `stored + change` in the dtype of `stored`, with no gradient for `change`."""
    return tf.cast(tf.cast(stored, change.dtype) + tf.stop_gradient(change), stored.dtype)


def caught_up_slot(snapshot: Snapshot, ids: Tensor, role: str) -> Tensor:
    """Returns rows of the slot in `role` with their pending steps applied. It writes nothing."""
    factors, slots = _broadcast(snapshot, *_gathered(snapshot, ids, ROLES))
    w = precision.load(snapshot.table, Region(0, ids))
    return _as_stored(role, factors.slot(role, w, slots), ids)


def _as_stored(role: str, rows: Tensor, ids: Tensor) -> Tensor:
    """Undoes `_broadcast` for a per-row slot, which is stored as a vector."""
    return tf.reshape(rows, tf.shape(ids)) if role == "row_v" else rows


def _region(snapshot: Snapshot, name: str, ids: Tensor) -> Region:
    """Returns the region at `ids` of the stamps, or of the slot in the role `name`.

    A variable that is not in use has only one row, so then every id becomes 0.
    """
    in_use = snapshot.in_use[name]
    return Region(0, ids if in_use is True else ids * in_use)


def _gathered(
    snapshot: Snapshot, ids: Tensor, roles: Iterable[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the stamps of some rows, and their stored slots in those `roles` that may be used."""
    used = (role for role in roles if snapshot.in_use[role] is not False)
    slots = {role: _region(snapshot, role, ids).read(snapshot.slots[role]) for role in used}
    return _region(snapshot, "stamps", ids).read(snapshot.stamps), slots


def _broadcast(
    snapshot: Snapshot, stamps: Tensor, slots: Mapping[str, Tensor]
) -> tuple[Factors, dict[str, Tensor]]:
    """Returns each row's factors and its slots, shaped to broadcast against the weights."""
    rank = len(snapshot.table.shape)
    picked = tf.gather(snapshot.factors, tf.cast(stamps, tf.int64))
    columns = tf.split(picked, len(Factors._fields), -1)
    factors = Factors(
        *(_across_row(x, rank - 1) if rank > 1 else tf.squeeze(x, -1) for x in columns)
    )
    return factors, {r: _across_row(x, rank) if r == "row_v" else x for r, x in slots.items()}


def _across_row(numbers: Tensor, rank: int) -> Tensor:
    """Appends `rank - 1` axes of size 1.

    It avoids slicing and unstacking, whose ONNX forms need ranks that are unknown inside a branch.
    """
    for _ in range(rank - 1):
        numbers = tf.expand_dims(numbers, -1)
    return numbers
