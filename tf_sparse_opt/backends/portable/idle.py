"""The closed form of idle steps on some rows, in stock ops."""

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
    """Applies to distinct rows the factors that their stamps pick, and gives them that history.

    `gate` may have an entry for each row. Unless `may_rest`, no row is marked as at rest.
    """
    if not tf.executing_eagerly():
        with as_written(not tf_private.in_xla()):  # Every copy must get the same bits.
            _catch_up(pending.snapshot(at_epoch), ids, history, gate, may_rest)
        return
    # Several eager ops could be interrupted between a row and its stamp.
    if (key := (at_epoch, may_rest)) not in pending.traces:
        any_owner = replace(pending, idle=None)

        def traced(ids: Tensor, history: Tensor, gate: Tensor) -> None:
            _catch_up(any_owner.snapshot(at_epoch), ids, history, gate, may_rest)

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
    """What the stamps of these rows have beyond their history."""
    is_at_rest = tf.reduce_all(tf.equal(m, 0), list(range(1, m.shape.rank)))
    return tf.cast(is_at_rest, tf.float32) * AT_REST


def mark_rest(snapshot: Snapshot, ids: Tensor, may_rest: bool = True) -> None:
    """Marks distinct rows as at rest or not, by their `m` as it is stored."""
    stamps, slots = _gathered(snapshot, ids, ["m"] * may_rest)
    marks = rest_marks(slots["m"]) if may_rest else 0
    _region(snapshot, "stamps", ids).write(snapshot.stamps, tf.floor(stamps) + marks)


def within_update(
    pending: Pending, rows: Region, w: Tensor, slots: Mapping[str, Tensor], gate: Gate
) -> tuple[Tensor, dict[str, Tensor], list[Write]]:
    """Rows and their slots, by name, as `catch_up` would make them; and the write of the stamps."""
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
    """What `catch_up` would make of the rows `stored` at `ids`, which have any shape.

    It writes nothing, and passes a gradient on to `stored` as if those were up to date.
    """
    any_steps = tf.minimum(snapshot.steps, 1)
    if _may_branch(snapshot, stored):
        rows = _in_branch(snapshot, ids, converters.without_bfloat16(stored), any_steps)
        return tf.cast(rows, stored.dtype)
    # While nothing is pending, the first row of each variable serves as well as any.
    change = _correction(snapshot, stored, *_gathered(snapshot, ids * any_steps, MOVING_ROLES))
    if tf_private.in_xla():  # It compiles for the shapes of now, and so drops a blank backlog.
        rows = tf.raw_ops.VariableShape(input=snapshot.stamps.handle, out_type=tf.int64)[0]
        change = tf.where(
            tf.equal(rows, integer(snapshot.table.rows)), change, tf.zeros_like(change)
        )
    return _corrected(stored, change)


def _may_branch(snapshot: Snapshot, stored: Tensor) -> bool:
    """In training, a branch would make a GPU wait for the host on every step."""
    if tf.executing_eagerly() or tf_private.in_xla() or tf_private.in_vectorized_map():
        return False
    trains_on_gpu = tf_private.under_tape() and variables.is_on_gpu(snapshot.table.variable)
    return not (trains_on_gpu or tf_private.has_tangent(stored))


def _in_branch(snapshot: Snapshot, ids: Tensor, stored: Tensor, any_steps: Tensor) -> Tensor:
    """While nothing is pending, no slot is read and the rows pass as they are."""
    with tf.control_dependencies([stored]):  # On one thread, or they would hold up the gather.
        size = tf.size(tf.identity(ids), tf.int64)
    count, row_shape = size * any_steps, snapshot.table.shape[1:]
    # Outside the branch, since TFLite cannot convert a gather from a variable inside one.
    stamps, slots = _gathered(snapshot, tf.reshape(ids, [-1])[:count], MOVING_ROLES)
    # A read runs beside its variable, whatever device is asked for. TensorFlow cannot place a
    # branch that takes it directly under the scope of another.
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
    w = tf.cast(tf.stop_gradient(stored), snapshot.table.compute_dtype)
    factors, slots = _broadcast(snapshot, stamps, slots)
    return factors.weights(w, slots) - w


def _corrected(stored: Tensor, change: Tensor) -> Tensor:
    return tf.cast(tf.cast(stored, change.dtype) + tf.stop_gradient(change), stored.dtype)


def caught_up_slot(snapshot: Snapshot, ids: Tensor, role: str) -> Tensor:
    """What `catch_up` would make of a slot's rows. Writes nothing."""
    factors, slots = _broadcast(snapshot, *_gathered(snapshot, ids, ROLES))
    w = precision.load(snapshot.table, Region(0, ids))
    return _as_stored(role, factors.slot(role, w, slots), ids)


def _as_stored(role: str, rows: Tensor, ids: Tensor) -> Tensor:
    return tf.reshape(rows, tf.shape(ids)) if role == "row_v" else rows


def _region(snapshot: Snapshot, name: str, ids: Tensor) -> Region:
    """Of a variable that is not in use, its one row stands in for each of the ids."""
    in_use = snapshot.in_use[name]
    return Region(0, ids if in_use is True else ids * in_use)


def _gathered(
    snapshot: Snapshot, ids: Tensor, roles: Iterable[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The stamps of some rows, and their slots as they are stored."""
    used = (role for role in roles if snapshot.in_use[role] is not False)
    slots = {role: _region(snapshot, role, ids).read(snapshot.slots[role]) for role in used}
    return _region(snapshot, "stamps", ids).read(snapshot.stamps), slots


def _broadcast(
    snapshot: Snapshot, stamps: Tensor, slots: Mapping[str, Tensor]
) -> tuple[Factors, dict[str, Tensor]]:
    """The rows' factors and slots, shaped to go with their weights."""
    rank = len(snapshot.table.shape)
    picked = tf.gather(snapshot.factors, tf.cast(stamps, tf.int64))
    columns = tf.split(picked, len(Factors._fields), -1)
    factors = Factors(
        *(_across_row(x, rank - 1) if rank > 1 else tf.squeeze(x, -1) for x in columns)
    )
    return factors, {r: _across_row(x, rank) if r == "row_v" else x for r, x in slots.items()}


def _across_row(numbers: Tensor, rank: int) -> Tensor:
    """Not by slicing or unstacking, whose ONNX forms need ranks that a branch does not know."""
    for _ in range(rank - 1):
        numbers = tf.expand_dims(numbers, -1)
    return numbers
