"""The closed form of idle steps on some rows, in stock ops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import tensorflow as tf

from tf_sparse_opt.backends.protocol import CatchUp, Owed
from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.regions import Region, Write, both, gated
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.idle import MOVING_ROLES, ROLES, Factors


def catch_up(owed: Owed, ids: Tensor, stamp: Tensor, gate: Gate) -> None:
    rows = Region(0, ids)
    w, (stamps, factors, slots) = rows.read(owed.table.variable), _gathered(owed, ids, ROLES)
    rows.write(owed.table.variable, gated(gate, factors.weights(w, slots), w))
    for role, old in slots.items():
        in_use = None if owed.in_use[role] is True else owed.in_use[role] > 0
        new = gated(both(gate, in_use), factors.slot(role, w, slots), old)
        _rows(owed, role, ids).write(owed.slots[role], _as_stored(role, new, ids))
    new_stamps = gated(gate, tf.zeros_like(stamps) + stamp, stamps)
    _rows(owed, "stamps", ids).write(owed.stamps, new_stamps)


def within_update(
    catch_up: CatchUp, rows: Region, w: Tensor, slots: Mapping[str, Tensor], gate: Gate
) -> tuple[Tensor, dict[str, Tensor], list[Write]]:
    """Rows and their slots, by name, as `catch_up` would make them; and the write of the stamps."""
    stamps, factors, _ = _gathered(catch_up.owed, rows.ids, ())
    roles = catch_up.idle.roles
    by_role = {role: slots[name] for role, name in roles.items()}
    new = {name: factors.slot(role, w, by_role) for role, name in roles.items()}
    stamped = gated(gate, tf.zeros_like(stamps) + catch_up.stamp, stamps)
    return (
        factors.weights(w, by_role),
        {**slots, **new},
        [Write(rows, catch_up.owed.stamps, stamped)],
    )


def caught_up(owed: Owed, ids: Tensor, stored: Tensor) -> Tensor:
    w = tf.stop_gradient(stored)
    # Outside the branch, since TFLite cannot convert a gather from a variable inside one.
    _, factors, slots = _gathered(owed, ids, MOVING_ROLES)

    def change() -> Tensor:
        return factors.weights(w, slots) - w

    # In training, rows are nearly always owed steps, and a branch would only make a GPU wait.
    if tf.executing_eagerly() or tf_private.in_xla() or tf_private.under_tape():
        return stored + tf.stop_gradient(change())
    return stored + tf.stop_gradient(
        tf.cond(owed.in_use["stamps"] > 0, change, lambda: tf.zeros_like(w))
    )


def caught_up_slot(owed: Owed, ids: Tensor, role: str) -> Tensor:
    """What `catch_up` would make of a slot's rows. Writes nothing."""
    _, factors, slots = _gathered(owed, ids, ROLES)
    w = Region(0, ids).read(owed.table.variable)
    return _as_stored(role, factors.slot(role, w, slots), ids)


def _as_stored(role: str, rows: Tensor, ids: Tensor) -> Tensor:
    return tf.reshape(rows, tf.shape(ids)) if role == "row_v" else rows


def _rows(owed: Owed, name: str, ids: Tensor) -> Region:
    """Of a variable that is not in use, its one row stands in for each of the ids."""
    in_use = owed.in_use[name]
    return Region(0, ids if in_use is True else ids * in_use)


def _gathered(
    owed: Owed, ids: Tensor, roles: Iterable[str]
) -> tuple[Tensor, Factors, dict[str, Tensor]]:
    stamps = _rows(owed, "stamps", ids).read(owed.stamps)
    picked = tf.gather(owed.factors, tf.cast(stamps, tf.int64))
    rank = len(owed.table.shape)
    columns = tf.split(picked, len(Factors._fields), -1)
    factors = Factors(*(_across_row(tf.squeeze(x, -1), rank) for x in columns))
    used = (role for role in roles if owed.in_use[role] is not False)
    slots = {role: _rows(owed, role, ids).read(owed.slots[role]) for role in used}
    if "row_v" in slots:
        slots["row_v"] = _across_row(slots["row_v"], rank)
    return stamps, factors, slots


def _across_row(numbers: Tensor, rank: int) -> Tensor:
    """Not by slicing or unstacking, whose ONNX forms need ranks that a branch does not know."""
    for _ in range(rank - 1):
        numbers = tf.expand_dims(numbers, -1)
    return numbers
