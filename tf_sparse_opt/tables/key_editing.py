"""Eager operations on a key map: listing, assigning and removing keys, and resizing the map."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.backends.portable.keys import PortableKeys, add_to_header, positions
from tf_sparse_opt.core import keys as layout
from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.core.keys import BUCKET, FIRST, Header, KeyWeights, Policy
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Array, Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tables.keys.journal import Entries
from tf_sparse_opt.tables.keys.key_map import KeyMap
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_views


class NoRoomError(ValueError):
    """Raised if a key map that may not evict has more keys than its new capacity holds."""


def variables_of(values: Sequence[Any]) -> KeyWeights:
    """Creates a key map's variables with these values, on the host, whatever the strategy."""
    with tf.device(HOST):
        named = zip(values, KeyWeights._fields, strict=True)
        return KeyWeights._make(tf_views.unmirrored(value, name, False) for value, name in named)


def live_rows(weights: KeyWeights, policy: Policy) -> Tensor:
    """The ids of the rows that have a key that has not expired."""
    is_live = policy.is_live(tf.convert_to_tensor(weights.stamps), weights.read_header().step)
    return tf.where(is_live)[:, 0]


def items(key_map: KeyMap, table: Table) -> tuple[Array, Array]:
    """Returns the keys in rising order, and the values of their rows."""
    ids = live_rows(key_map.weights, key_map.policy).numpy()
    keys = tf.gather(key_map.weights.keys, ids).numpy()
    order, variable = np.argsort(keys), table.variable
    values = np.empty((len(ids), variable.shape[1]), variable.dtype.as_numpy_dtype)
    for chunk in rows.chunks(values.shape):
        values[chunk] = rows.read(variable, tf.constant(ids[order[chunk]])).numpy()
    return keys[order], values


def stats(key_map: KeyMap) -> dict[str, int]:
    header = Header(*map(int, key_map.weights.read_header()))
    keys = len(live_rows(key_map.weights, key_map.policy))
    return {
        "keys": keys,
        "capacity": key_map.weights.capacity,
        "admitted": header.admitted,
        "evicted": header.admitted - header.removed - keys,
        "removed": header.removed,
        "unknown": header.unknown,
        "turned_away": header.turned_away,
        "steps": header.step - layout.FIRST_STEP,
    }


def _whole_edit(edit: Callable[..., None]) -> Callable[..., None]:
    """Decorates an edit, so that it runs on the host and Ctrl-C cannot cut it short."""

    def on_host(key_map: KeyMap, *arguments: Any) -> None:
        key_map.loader.check_whole()
        with tf.device(HOST):
            edit(key_map, *arguments)

    return lambda *arguments: uninterrupted(functools.partial(on_host, *arguments))


@_whole_edit
def assign(key_map: KeyMap, table: Table, keys: Tensor, values: Tensor) -> None:
    """Writes the rows of distinct keys, which then count as seen in the last step."""
    weights = key_map.weights
    portable = PortableKeys(weights, key_map.policy)
    step, parts = portable.header.step, list(_parts(len(keys)))
    ids = tf.concat([keys[:0], *(portable.live_rows(keys[chunk]) for chunk in parts)], 0)
    known, is_new = Region(0, ids[ids > 0]), tf.equal(ids, 0)
    stamps, new_keys = known.read(weights.stamps), keys[is_new]
    try:
        # The known keys are stamped as new for a moment, so that none of them is evicted.
        known.write(weights.stamps, layout.with_step(stamps, step))
        new_rows = portable.choose(integer(len(new_keys)), thorough=True)
    finally:
        known.write(weights.stamps, stamps)
    if len(new_rows) < len(new_keys):
        raise ValueError(
            f"Layer '{key_map.name}' has room for {len(new_rows)} of these {len(new_keys)} new "
            f"keys. Raise its capacity of {weights.capacity} with `tso.resize`."
        )
    known.write(weights.stamps, tf.maximum(stamps, layout.with_step(stamps, step - 1)))
    was_used = new_rows < FIRST + portable.header.used
    marks = tf.cast(was_used, tf.int64) * layout.MARK
    Region(0, new_rows).write(weights.stamps, layout.with_step(marks, step - 1))
    for chunk in _parts(len(new_keys)):
        portable.forget_counts(new_keys[chunk])
        portable.replace(new_rows[chunk], new_keys[chunk])
    marked = new_rows[was_used]
    table.clear_rows(marked)
    ids = tf.tensor_scatter_nd_update(ids, tf.where(is_new), new_rows)
    for chunk in rows.chunks(values.shape):
        table.assign_rows(ids[chunk], values[chunk])
    change = Header(used=len(new_rows) - len(marked), admitted=len(new_rows))
    _note(key_map, change, marked, keys)


@_whole_edit
def remove(key_map: KeyMap, table: Table, keys: Tensor) -> None:
    portable = PortableKeys(key_map.weights, key_map.policy)
    if portable.header.stock_steps and not table.has_optimizer:
        raise ValueError(
            f"Layer '{key_map.name}' is trained by a stock optimizer, which would hand the state "
            "of a removed key on to the next one. Call `tso.convert(model)` first."
        )
    keys = tf.unique(keys).y
    removed = tf.math.count_nonzero(portable.live_rows(keys))
    marked = portable.remove(keys)
    table.clear_rows(marked)
    _note(key_map, Header(removed=removed), marked, keys)


def _note(key_map: KeyMap, change: Header, marked: Tensor, keys: Tensor) -> None:
    """Records an edit in the header and the journal.

    An edit may come between a lookup and its step. The journal then forgets what the edit has
    replaced, so that the step does not bring it back.
    """
    entries, zeros = Entries.of(key_map.journal.read()), tf.zeros_like(marked)
    entries = entries._replace(
        sources=tf.where(positions(entries.rows, marked) < 0, entries.sources, 0),
        places=tf.where(positions(entries.old_keys, keys) < 0, entries.places, 0),
    )
    add_to_header(key_map.weights, change._replace(marked=len(marked)))
    key_map.journal.write(tf.stack(entries, 1), Entries(marked, zeros, zeros, zeros, zeros))


def resized(name: str, old: KeyWeights, policy: Policy, capacity: int) -> tuple[KeyWeights, Tensor]:
    """Creates a key map of another capacity, evicting the keys that do not fit.

    Returns its variables, and the ids of the old rows that become the first rows of the new table.
    """
    header, live = old.read_header(), live_rows(old, policy)
    if len(live) > capacity:
        if policy.evict is None:
            raise NoRoomError(
                f"Layer '{name}' has {len(live)} keys and `evict=None`, so its capacity cannot be "
                f"{capacity}. Take keys out with `remove` first."
            )
        worth = policy.worth(tf.gather(old.stamps, live), header.step)
        live = tf.sort(tf.gather(live, tf.math.top_k(worth, capacity, sorted=False).indices))
    kept, spare = tf.concat([tf.range(FIRST, dtype=tf.int64), live], 0), capacity - len(live)
    stamps, shapes = tf.gather(old.stamps, kept), layout.shapes(capacity, policy.min_count)
    marked = tf.math.count_nonzero(layout.is_marked(stamps))
    new = variables_of(
        [
            tf.stack(header._replace(used=integer(len(live)), marked=marked)),
            tf.zeros(shapes.keys, tf.int64),
            tf.pad(stamps, [[0, spare]]),
            tf.zeros(shapes.buckets, tf.int32),
            _rebucketed(np.asarray(old.counters), shapes.counters[0], policy.min_count - 1),
        ]
    )
    portable, ids = PortableKeys(new, policy), FIRST + tf.range(len(live), dtype=tf.int64)
    for chunk in _parts(len(live)):
        portable.replace(ids[chunk], tf.gather(old.keys, live[chunk]), tf.zeros_like(ids[chunk]))
    return new, kept


def _rebucketed(counters: Array, buckets: int, most: int) -> Array:
    """Returns the counters in another number of buckets. A merge keeps the highest counts."""
    if buckets >= len(counters):
        return np.repeat(counters, buckets // len(counters), 0)
    merged = counters.reshape(buckets, -1)
    order = np.argsort(-(merged & (2 ** most.bit_length() - 1)), 1, kind="stable")
    return np.take_along_axis(merged, order[:, :BUCKET], 1)


def _parts(count: int) -> Iterator[slice]:
    return rows.chunks((count, 2 * BUCKET))


@contextlib.contextmanager
def restoring(variables: Iterable[tf.Variable], with_state: bool) -> Iterator[None]:
    """Wraps a block that writes these variables directly, and so may replace key maps.

    Rows that get another key have their optimizer state reset, unless `with_state` says that the
    block writes that state too.
    """
    keyed = [(table, table.keys.loader) for table in map(Table.of, variables) if table.keys]
    with contextlib.ExitStack() as blocks:
        for table, loader in () if with_state else keyed:
            blocks.enter_context(loader.replacing(table, object()))
        yield
    for _, loader in keyed:
        loader.forget_arrived()
