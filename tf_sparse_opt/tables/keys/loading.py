"""Replacing a whole key map, as `set_weights` and the loading of a file do.

Each row that thereby passes to another key gets fresh optimizer state, unless the optimizer's state
comes from the same source as the map. A *source* is any value that identifies one reading of one
file; None stands for `set_weights`. The map and the state may arrive in either order.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core import keys as layout
from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.core.keys import Header, KeyWeights
from tf_sparse_opt.core.types import HOST, Array, Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.variables import assign
from tf_sparse_opt.tables.keys.journal import Journal
from tf_sparse_opt.tables.row_state import KeyedRows, RowState

#: The variables of a key map that must be replaced together. The counters suit any map.
LINKED = ("header", "keys", "stamps", "buckets")


class Loader:
    """Receives the variables of a key map, and keeps the optimizers' state in line with them."""

    def __init__(self, name: str, weights: KeyWeights, journal: Journal) -> None:
        self._name, self._weights, self._journal = name, weights, journal
        #: The values of `LINKED` variables that wait for the rest, and their source.
        self._arrived: dict[str, Tensor] = {}
        self._source: Hashable = None
        #: A map that came without optimizer state, and the states that came without a map. Each has
        #: its source, and the header after it came, which any step or edit changes.
        self._lone_map: tuple[Hashable, Header] | None = None
        self._lone_states: weakref.WeakKeyDictionary[RowState, tuple[Hashable, Header]]
        self._lone_states = weakref.WeakKeyDictionary()
        #: The number of loads so far; the number of each source's load; and for each row, the
        #: number of the last load that changed its key. An optimizer that is not built yet takes
        #: its state later, and must then reset the rows that have changed since its source was
        #: read.
        self._count = 0
        self._numbers: dict[Hashable, int] = {}
        self._changed_by: Array | None = None

    def receive(self, table: KeyedRows, name: str, value: Tensor, source: Hashable) -> None:
        """Takes the value of one `LINKED` variable. When the last arrives, all are written."""
        earlier = self._arrived if source == self._source and name not in self._arrived else {}
        self._arrived, self._source = earlier | {name: value}, source
        if len(self._arrived) == len(LINKED):
            uninterrupted(lambda: self.replace(table, self._arrived, source))

    def check_whole(self) -> None:
        """Raises if only some of the `LINKED` variables have arrived."""
        if self._arrived:
            raise ValueError(
                f"Layer '{self._name}' was given only some of its weights, as when `set_weights` "
                "is cut short, so its rows may not be those of its keys. Set all of them again."
            )

    def forget_arrived(self) -> None:
        """Drops the values that were waiting, because the whole map has been written."""
        self._arrived = {}

    def replace(self, table: KeyedRows, values: dict[str, Tensor], source: Hashable) -> None:
        """Writes the variables of the map that `values` names."""
        with self.replacing(table, source):
            for name, value in values.items():
                assign(getattr(self._weights, name), value)
            self.forget_arrived()

    @contextlib.contextmanager
    def replacing(self, table: KeyedRows, source: Hashable) -> Iterator[None]:
        """Wraps a block that writes another map, and then resets the rows whose keys changed."""
        header, (keys, had_key, was_marked) = self._header(), self._keys_of_rows()
        try:
            yield
        finally:
            new_keys, has_key, is_marked = self._keys_of_rows()
            is_changed = (keys != new_keys) | (had_key != has_key) | (was_marked & ~is_marked)
            # No optimizer has state for the keys of a map that has never been stepped.
            is_changed &= header.step > layout.FIRST_STEP
            self._renew(table, np.flatnonzero(is_changed), source, header)
        if header.stock_steps and source is None and (is_changed & had_key).any():
            self._warn_of_stock_state(table)

    def note_state(self, state: RowState, source: Hashable) -> None:
        """Records that an optimizer has just loaded its state for the table from `source`."""
        if source in self._numbers and self._changed_by is not None:
            _renew_rows([state], np.flatnonzero(self._changed_by > self._numbers[source]))
        if self._lone_map == (arrival := (source, self._header())):
            self._lone_map = None
        else:
            self._lone_states[state] = arrival

    def _renew(self, table: KeyedRows, changed: Array, source: Hashable, before: Header) -> None:
        came_first = [s for s, arrival in self._lone_states.items() if arrival == (source, before)]
        self._lone_states.clear()
        self._lone_map = None if came_first else (source, self._header())
        self._count += 1
        if source is not None:
            self._numbers[source] = self._count
        if len(changed):
            if self._changed_by is None:
                self._changed_by = np.zeros(self._weights.keys.shape, np.int32)
            self._changed_by[changed] = self._count
            self._journal.clear()
            _renew_rows((state for state in table.row_states() if state not in came_first), changed)

    def _header(self) -> Header:
        with tf.device(HOST):
            return Header(*self._weights.header.numpy().tolist())

    def _keys_of_rows(self) -> tuple[Array, Array, Array]:
        """For each row: its key, whether it has one, and whether it is marked."""
        with tf.device(HOST):
            keys, stamps = self._weights.keys.numpy(), tf.convert_to_tensor(self._weights.stamps)
            return keys, (layout.step_of(stamps) > 0).numpy(), layout.is_marked(stamps).numpy()

    def _warn_of_stock_state(self, table: KeyedRows) -> None:
        if not table.row_states():
            table.warn_once(
                "stock state",
                f"Layer '{self._name}' has lost some keys, whose state a stock optimizer would "
                "hand on to the next ones. Before you train it further, give the optimizer the "
                "state that goes with these weights, or compile with a new one. This package's "
                "optimizers, such as `tso.Adam`, need neither.",
            )


def _renew_rows(states: Iterable[RowState], ids: Array) -> None:
    for state in states:
        widest = max((tuple(variable.shape[1:]) for variable in state.by_rows()), default=())
        with tf.device(HOST):
            for chunk in rows.chunks((len(ids), *widest)):
                state.renew_rows(tf.constant(ids[chunk], tf.int64))
