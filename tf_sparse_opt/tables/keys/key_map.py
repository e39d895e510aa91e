"""`KeyMap`: admitting keys in the lookups of training, and finishing that work in the step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.fused import reads_may_be_fused
from tf_sparse_opt.backends.portable.keys import add_to_header, positions
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core import keys as layout
from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.core.keys import Admission, Header, KeyWeights, Policy
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import assign, copies, read
from tf_sparse_opt.tables.keys.journal import Entries, Journal
from tf_sparse_opt.tables.keys.loading import Loader
from tf_sparse_opt.tables.keys.new_rows import NewRows, RowWriter, Writer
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
        self.name, self.weights, self.policy = name, weights, policy
        self._writer = RowWriter(table, policy.evict is not None, new_rows)
        self.journal = Journal(weights.header)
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

    def admit(
        self, table: KeyedRows, keys: Tensor, may_wait: bool = False
    ) -> tuple[Tensor, Writer | None]:
        """Counts a vector of keys, admits those that are due, and returns the row id of each.

        With `may_wait`, it may leave the new rows unwritten, and also return their writer. Each
        replica must then have its lookup call that writer first.
        """
        self._refuse_xla()
        self.loader.check_whole()
        fused = table.state.fused if reads_may_be_fused() else False
        backend = choose(self.weights.header, self.name, fused=fused)
        # Outside the replicas, a lookup reads only one of the copies.
        may_wait &= len(copies(table.variable)) == 1 or tf_private.local_replica() is not None
        admit = functools.partial(_at_once, self._admit, table, backend, may_wait)
        return on_joined_batch(admit, keys)

    def _admit(
        self, table: KeyedRows, backend: Backend, may_wait: bool, keys: Tensor
    ) -> tuple[Tensor, Writer | None]:
        with tf_private.unrecorded(), ordering.unclustered(), tf.device(HOST):
            variable, policy, compiles = table.variable, self.policy, self._writer.compiles()
            header, earlier = Header(*tf.unstack(read(self.weights.header))), self.journal.read()
            exempt = Entries.of_evicted(earlier).old_keys if policy.min_count > 1 else integer([])
            width = 0 if compiles else variable.shape[1]
            done = backend.admit(self.weights, policy, keys, exempt, width)
            sources = kept_at = found_at = origins = zeros = tf.zeros_like(done.rows)
            if policy.evict is not None:
                sources, found_at, origins, last = tf.cond(
                    tf.size(earlier) > 0,
                    lambda: self._bring_back(done, Entries.of_evicted(earlier)),
                    lambda: (zeros, zeros, zeros, integer(0)),
                )
                was_live = tf.cast(policy.is_live(done.old_stamps, header.step), tf.int64)
                kept_at = (last + tf.cumsum(was_live)) * was_live
            more = Entries(done.rows, sources, kept_at, done.old_keys, done.old_stamps)
            self.journal.write(earlier, more)
            seeds = tf.bitwise.bitwise_xor(done.keys, header.salt)
            new, writer = NewRows(done.rows, seeds, kept_at, found_at), None
            self._writer.prepare(variable, new, origins)
            if compiles:
                writer = self._writer.in_compiled_calls(variable, new, now=not may_wait)
            else:
                self._writer.write(variable, new, done.draws)
            self._warn_if_full(table, done.turned_away)
            return done.ids, writer

    def _bring_back(self, done: Admission, evicted: Entries) -> tuple[Tensor, ...]:
        """Finds the new keys that an earlier lookup of this step has evicted, and corrects counts.

        For each new key it returns its `Entries.sources`, the place of its weights in the stash and
        its old row, all 0 if it was not evicted. Last comes the highest place that is in use.
        """
        found = positions(done.keys, evicted.old_keys) + 1
        origins, found_at, stamps = (
            tf.gather(tf.concat([integer([0]), column], 0), found)
            for column in (evicted.rows, evicted.places, evicted.old_stamps)
        )
        if self.policy.evict == "lfu":
            region = Region(0, done.rows)
            counted = layout.with_more_sightings(
                region.read(self.weights.stamps), layout.count_of(stamps)
            )
            region.write(self.weights.stamps, counted)
        add_to_header(self.weights, Header(admitted=-tf.math.count_nonzero(found)))
        sources = origins * tf.cast(~layout.is_marked(stamps), tf.int64)
        return sources, found_at, origins, tf.maximum(tf.reduce_max(evicted.places), 0)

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
        self._writer.finish_before_errors()
        with ordering.unclustered(), tf.device(HOST):
            vector, stamps = read(self.weights.header), self.weights.stamps
            entries = Entries.of(self.journal.read())
            is_lost = tf.not_equal(
                tf.size(entries.rows, tf.int64), Header(*tf.unstack(vector)).marked
            )
            searched = Region(0, tf.range(tf.where(is_lost, integer(stamps.shape[0]), 0))).read(
                stamps
            )
            found = tf.reshape(
                tf.where(tf.bitwise.bitwise_and(searched, integer(layout.MARK))), [-1]
            )
            moves = tf.where(entries.sources)
            targets, sources = (tf.gather_nd(x, moves) for x in (entries.rows, entries.sources))
            marked = Region(0, tf.unique(tf.concat([targets, entries.rows, found], 0)).y)
            marked.write(stamps, tf.bitwise.bitwise_and(marked.read(stamps), integer(~layout.MARK)))
            kept = Header(*[1] * len(Header()))._replace(marked=0, stock_steps=int(is_stock))
            added = Header(step=1, stock_steps=int(is_stock))
            assign(self.weights.header, vector * integer(list(kept)) + integer(list(added)))
            self.journal.clear()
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
