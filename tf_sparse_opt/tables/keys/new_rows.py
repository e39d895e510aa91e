"""Writing the rows of new keys, and keeping the weights of the keys that they evict.

Those weights wait in a *stash* until the step, in case their key comes back. On GPUs each copy or
shard has a stash beside it, so that the host never waits for them. There a traced lookup sends only
four integers for each new row, from which a compiled call makes the row's values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.portable.keys import draws
from tf_sparse_opt.core.keys import Header
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage import rows, variables
from tf_sparse_opt.storage.regions import stored_rows
from tf_sparse_opt.storage.shards import Shard, own_ids, read_common, route, shards_of, workers_of
from tf_sparse_opt.storage.variables import assign, copies, on_device_of, read
from tf_sparse_opt.tf_compat import compiled_calls, late_errors, ordering, tf_private
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable

#: Writes the new rows of the copy or shard that it is given, unless it has done so before.
Writer = Callable[[tf.Variable], None]

#: The length of a new stash. XLA compiles a lookup again for each length that it grows to.
_FIRST_LENGTH = 64


class NewRows(NamedTuple):
    """The int64 vectors that describe the rows which one lookup has given to keys."""

    ids: Tensor
    #: Each key XOR the salt, on which alone its initial values depend.
    seeds: Tensor
    #: The place in the stash for the row's old weights, or 0 if no key was evicted from it.
    kept_at: Tensor
    #: The place in the stash of the key's own earlier weights, or 0 if it has none.
    found_at: Tensor


class _Part(NamedTuple):
    """A variable that is written on its own, and its stash, which it lacks if no key is evicted."""

    variable: tf.Variable
    shard: Shard | None
    stash: tf.Variable | None


class RowWriter:
    """Writes the new rows of one table. `initial` turns `Admission.draws` into their values."""

    def __init__(
        self, table: tf.Variable, evicts: bool, initial: Callable[[Tensor], Tensor]
    ) -> None:
        self._initial, pieces = initial, [piece for _, piece in _pieces(table)]
        self._handles = [piece.handle for piece in pieces]
        self._is_on_gpus = all(map(variables.is_on_gpu, pieces))
        devices = [piece.device for piece in pieces] if self._is_on_gpus else [HOST]
        self._stashes = [_stash(table, device) if evicts else None for device in devices]

    def compiles(self) -> bool:
        """Whether the rows of a lookup are written in compiled calls here."""
        return self._is_on_gpus and compiled_calls.are_possible()

    def finish_before_errors(self) -> None:
        """Called by a traced step. A bad id in its other lookups then raises after the writes."""
        if self.compiles():
            late_errors.raise_only_after(self._handles)

    def prepare(self, table: tf.Variable, new: NewRows, origins: Tensor) -> None:
        """Makes each stash large enough, and gives it the weights of the keys that come back.

        `origins` has the row from which each such key was evicted.
        """
        parts = [part for part in self._parts(table) if part.stash is not None]
        last = tf.reduce_max(tf.cast(new.kept_at, tf.int32))
        for part in parts:
            with on_device_of(part.stash):
                _make_room(part.stash, last)
        if parts and parts[0].shard and parts[0].shard.of > 1:
            back = tf.where(new.found_at)
            places, origins = tf.gather_nd(new.found_at, back), tf.gather_nd(origins, back)
            tf.cond(tf.size(back) > 0, lambda: _share(table, parts, places, origins), lambda: None)

    def write(self, table: tf.Variable, new: NewRows, drawn: Tensor) -> None:
        """Writes the rows op by op, given the `Admission.draws` of their keys."""
        values = tf.cast(self._initial(drawn), table.dtype)
        for part in self._parts(table):
            own, own_values = new, values
            if part.shard:
                ((which, ids),) = route(new.ids, part.shard.of, part.shard.number)
                own = NewRows(ids, *(tf.gather(column, which) for column in new[1:]))
                own_values = tf.gather(values, which)
            _write(part, own, own_values)

    def in_compiled_calls(self, table: tf.Variable, new: NewRows, now: bool) -> Writer | None:
        """Writes the rows `now`, or returns the writer that the lookups of every part must call."""
        (packed,) = compiled_calls.padded([tf.stack(new, 1)], [rows.NO_ROW])
        waiting = {id(part.variable.handle): part for part in self._parts(table)}

        def write(variable: tf.Variable) -> None:
            if not tf_private.in_xla() and id(variable.handle) in waiting:
                compiled_calls.call(lambda: write(variable), variable.device, "tso_new_rows")
            elif part := waiting.pop(id(variable.handle), None):
                new = NewRows(*tf.unstack(packed, len(NewRows._fields), axis=1))
                if shard := part.shard:
                    new = new._replace(ids=own_ids(new.ids, shard.of, shard.number, rows.NO_ROW))
                drawn = draws(Header(salt=integer(0)), new.seeds, variable.shape[1])
                _write(part, new, tf.cast(self._initial(drawn), variable.dtype))

        for part in list(waiting.values()) if now else ():
            write(part.variable)
        return None if now else write

    def _parts(self, table: tf.Variable) -> list[_Part]:
        pieces = _pieces(table) if self._is_on_gpus else [(None, table)]
        pairs = zip(pieces, self._stashes, strict=True)
        return [_Part(variable, shard, stash) for (shard, variable), stash in pairs]


def _pieces(table: tf.Variable) -> list[tuple[Shard | None, tf.Variable]]:
    """This worker's shards of the table, or else its copies."""
    return list(shards_of(table) or ((None, copy) for copy in copies(table)))


def _stash(table: tf.Variable, device: str) -> tf.Variable:
    """Creates a stash. Its first row takes the writes that have no place."""
    with tf.init_scope(), tf.device(device):
        return PrivateVariable(tf.zeros([_FIRST_LENGTH, table.shape[1]], table.dtype), "stash")


def _make_room(stash: tf.Variable, last: Tensor) -> None:
    """Enlarges a stash that lacks the place `last`. It at least doubles, so that this is rare.

    A GPU keeps int32 numbers on the host, so the branch waits for nothing.
    """

    def enlarge() -> None:
        assign(stash, tf.concat([read(stash), tf.zeros([more, stash.shape[1]], stash.dtype)], 0))

    # The branch must take no tensor of the host, or a part of it would be placed there.
    length, more = tf.raw_ops.VariableShape(input=stash.handle, out_type=tf.int32)[0], 2 * last
    tf.cond(length <= last, enlarge, lambda: None)


def _share(table: tf.Variable, parts: list[_Part], places: Tensor, origins: Tensor) -> None:
    """Copies some places from the stashes of the shards of the rows `origins` to all the others."""
    held, found = [], []
    for _, shard, stash in parts:
        assert shard is not None
        ((which, _),) = route(origins, shard.of, shard.number)
        held.append(tf.gather(places, which))
        with on_device_of(stash):
            found.append(tf.reshape(stored_rows(stash, held[-1]), [-1]))
    workers = workers_of(table)
    places, values = (workers.concat("stash", tf.concat(x, 0)).values for x in (held, found))
    for part in parts:
        rows.write(part.stash, places, tf.reshape(values, [-1, table.shape[1]]))


def _write(part: _Part, new: NewRows, values: Tensor) -> None:
    """Writes one part's new rows, whose initial values are given, and stashes its old ones."""
    variable, _, stash = part
    if stash is not None:
        kept_at, evicted = new.kept_at, new.ids
        if tf_private.in_xla():
            values = tf.where(new.found_at[:, None] > 0, stored_rows(stash, new.found_at), values)
        else:
            back, kept = tf.where(new.found_at), tf.where(kept_at)
            found = stored_rows(stash, tf.gather_nd(new.found_at, back))
            values = rows.replaced(values, back, found)
            kept_at, evicted = tf.gather_nd(kept_at, kept), tf.gather_nd(evicted, kept)
        rows.write(stash, kept_at, ordering.finish_read(variable, read_common(variable, evicted)))
    rows.write(variable, new.ids, values)
