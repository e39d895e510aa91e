"""`KeyMap`: admitting keys in the lookups of training, and finishing that work in the step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.fused import reads_may_be_fused
from tf_sparse_opt.backends.portable.keys import positions
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core import keys as layout
from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.core.keys import Admission, Header, KeyWeights, Policy
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.shards import read_common
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tables.keys.journal import Entries, Journal
from tf_sparse_opt.tables.keys.loading import Loader
from tf_sparse_opt.tables.keys.replicas import on_joined_batch
from tf_sparse_opt.tables.keys.taped_lookups import TapedLookups
from tf_sparse_opt.tables.row_state import KeyedRows, RowState
from tf_sparse_opt.tf_compat import call_hooks, ordering, tf_private

_Result = TypeVar("_Result")


class KeyMap:
    """Assigns the rows of one table to keys.

    A lookup writes the weights of new rows, and marks them. Resetting their optimizer state is left
    to the step, since a lookup may be traced before its optimizer is built. `new_rows` turns the
    uniform numbers of `Admission.draws` into initial rows.
    """

    def __init__(
        self,
        name: str,
        table: tf.Variable,
        weights: KeyWeights,
        policy: Policy,
        new_rows: Callable[[Tensor], Tensor],
    ) -> None:
        self.name, self.weights, self.policy, self._new_rows = name, weights, policy, new_rows
        self.journal = Journal(table.shape[1], table.dtype)
        self.loader = Loader(name, weights, self.journal)
        self.lookups = TapedLookups(name)
        #: The optimizers that have stepped the table, numbered in the order of their first steps.
        self._turns: weakref.WeakKeyDictionary[RowState, int] = weakref.WeakKeyDictionary()
        self._turn = 0

    def by_rows(self) -> list[tf.Variable]:
        """The variables of the map that have an entry for each row of the table."""
        return [self.weights.keys, self.weights.stamps]

    def marked_rows(self) -> Tensor:
        """The ids of the rows whose state the next step will reset. It reads every stamp."""
        with tf.device(HOST):
            return tf.where(layout.is_marked(read(self.weights.stamps)))[:, 0]

    def admit(self, table: KeyedRows, keys: Tensor) -> Tensor:
        """Counts a vector of keys, admits those that are due, and returns the row id of each."""
        self._refuse_xla()
        self.loader.check_whole()
        fused = table.state.fused if reads_may_be_fused() else False
        backend = choose(self.weights.header, self.name, fused=fused)
        return on_joined_batch(functools.partial(_at_once, self._admit, table, backend), keys)

    def _admit(self, table: KeyedRows, backend: Backend, keys: Tensor) -> Tensor:
        with tf_private.unrecorded(), ordering.unclustered(), tf.device(HOST):
            vector, variable = read(self.weights.header), table.variable
            header, entries = Header(*tf.unstack(vector)), self.journal.read(vector)
            done = backend.admit(
                self.weights, self.policy, keys, entries.evicted[:, 0], variable.shape[1]
            )
            values, count = tf.cast(self._new_rows(done.draws), variable.dtype), _size(done.rows)
            change = Header(
                used=tf.minimum(count, integer(self.weights.capacity) - header.used),
                admitted=count,
                unknown=done.unknown,
                turned_away=done.turned_away,
                marked=count,
            )
            entries = entries.extended(marked=done.rows)
            if self.policy.evict is not None:
                values, entries, returned = self._bring_back(done, values, entries)
                change = change._replace(admitted=count - returned)
                entries = self._keep_evicted(table, done, header, entries)
            rows.write(variable, done.rows, values)
            self.add_to_header(vector, change, entries)
            self._warn_if_full(table, done.turned_away)
            return done.ids

    def _bring_back(
        self, done: Admission, values: Tensor, entries: Entries
    ) -> tuple[Tensor, Entries, Tensor]:
        """Gives their old weights to new keys that an earlier lookup of this step has evicted.

        Returns the values of the new rows, the journal's entries, and the number of such keys.
        """
        found = positions(done.keys, entries.evicted[:, 0])
        which = tf.where(found >= 0)
        found, targets = tf.gather_nd(found, which), tf.gather_nd(done.rows, which)
        _, sources, stamps = tf.unstack(tf.gather(entries.evicted, found), 3, axis=1)
        if self.policy.evict == "lfu":
            region = Region(0, targets)
            counted = layout.with_more_sightings(
                region.read(self.weights.stamps), layout.count_of(stamps)
            )
            region.write(self.weights.stamps, counted)
        has_state = tf.where(~layout.is_marked(stamps))
        moves = tf.gather_nd(tf.stack([targets, sources], 1), has_state)
        values = rows.replaced(values, which, tf.gather(entries.weights, found))
        return values, entries.extended(moves=moves), _size(found)

    def _keep_evicted(
        self, table: KeyedRows, done: Admission, header: Header, entries: Entries
    ) -> Entries:
        """Returns the journal's entries, with the keys that this lookup has evicted added."""
        was_live = tf.where(self.policy.is_live(done.old_stamps, header.step))
        evicted = tf.gather_nd(tf.stack([done.old_keys, done.rows, done.old_stamps], 1), was_live)
        return entries.extended(evicted=evicted, weights=read_common(table.variable, evicted[:, 1]))

    def add_to_header(self, vector: Tensor, change: Header, entries: Entries) -> None:
        """Writes the header as its old value `vector` plus `change`, and the journal's entries."""
        vector += tf.stack([x if tf.is_tensor(x) else integer(x) for x in change])
        assign(self.weights.header, vector)
        self.journal.write(vector, entries)

    def _warn_if_full(self, table: KeyedRows, turned_away: Tensor) -> None:
        cause = "One step has more keys than it has rows"
        if self.policy.evict is None:
            cause = "It is full, and has `evict=None`"
        message = (
            f"Layer '{self.name}' has no room for some new keys, which share the unknown row. "
            f"{cause}. Raise its capacity of {self.weights.capacity} with `tso.resize`."
        )

        def warn() -> None:
            tf.numpy_function(lambda: table.warn_once("full", message), [], [])

        if not tf.executing_eagerly():
            tf.cond(turned_away > 0, warn, lambda: None)
        elif turned_away > 0:
            table.warn_once("full", message)

    # The end of a step.

    def end_step(self, state: RowState, pads: bool = False) -> Callable[[Parameter], None]:
        """Counts the step, and returns a function that resets the marked rows in `state`.

        The step must call that function once for each copy or shard of the table, before it uses
        that one's state, and even if it is skipped. With `pads`, the function also works inside a
        compiled call on that one's device.
        """
        self._refuse_xla()
        call_hooks.run_or_schedule(self._take_turn, state)
        if tf.executing_eagerly():  # Ctrl-C must not come between the marks and the resets.
            uninterrupted(lambda: state.renew_rows(*self._next_step(is_stock=False)))
            return lambda copy: None
        with ordering.unclustered(), tf.device(HOST):
            return state.renewal(*self._next_step(is_stock=False), pads)

    def end_stock_step(self) -> None:
        """Counts a stock optimizer's step. With such an optimizer no row passes to another key."""
        if not tf_private.local_replica():
            _at_once(lambda: self._next_step(is_stock=True))

    def _next_step(self, is_stock: bool) -> tuple[Tensor, Tensor]:
        """Clears the marks and counts the step. Returns the arguments for `renew_rows`."""
        with ordering.unclustered(), tf.device(HOST):
            vector, stamps = read(self.weights.header), self.weights.stamps
            header, entries = Header(*tf.unstack(vector)), self.journal.read(vector)
            is_lost = tf.cast(tf.not_equal(_size(entries.marked), header.marked), tf.int64)
            searched = Region(0, tf.range(integer(stamps.shape[0]) * is_lost)).read(stamps)
            found = tf.reshape(tf.where(layout.is_marked(searched)), [-1])
            targets, sources = tf.unstack(entries.moves, 2, axis=1)
            marked = Region(0, tf.unique(tf.concat([targets, entries.marked, found], 0)).y)
            marked.write(stamps, tf.bitwise.bitwise_and(marked.read(stamps), integer(~layout.MARK)))
            stock_steps = 1 if is_stock else -header.stock_steps
            change = Header(step=1, marked=-header.marked, stock_steps=stock_steps)
            self.add_to_header(vector, change, self.journal.blank)
            return marked.ids, sources

    def _take_turn(self, state: RowState) -> None:
        """Raises if another optimizer has stepped since this one did, and rows may be reused.

        Only the optimizer that steps learns which rows have passed to new keys.
        """
        self.loader.check_whole()
        if not self.policy.takes_rows_back:
            return
        if state not in self._turns:
            self._turns[state] = self._turn = self._turn + 1
        if self._turns[state] != self._turn:
            raise ValueError(
                f"Layer '{self.name}' evicts keys, and another optimizer has trained it since this "
                "one did, whose state may therefore belong to keys that are gone. Train it with "
                "one optimizer at a time, or give it `evict=None` and no `max_idle_steps`."
            )

    def _refuse_xla(self) -> None:
        if tf_private.in_xla():
            raise ValueError(
                f"XLA cannot train layer '{self.name}', whose number of new keys varies. Compile "
                "with `jit_compile=False`, or compile only the part of the model after the lookups."
            )


def _at_once(write: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls `write` so that Ctrl-C cannot stop it halfway. A traced function is safe anyway."""
    action = functools.partial(write, *arguments)
    return uninterrupted(action) if tf.executing_eagerly() else action()


def _size(vector: Tensor) -> Tensor:
    return tf.size(vector, tf.int64)
