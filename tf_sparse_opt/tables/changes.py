"""Finding the rows that have changed since some moment, by a checksum of what each row stores.

Checksums cost a training step nothing, and are right whoever wrote the row. Pending steps change a
row without writing it, but for all rows at rest that change is one common factor. The pass that
takes the checksums also finds values that are not finite.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Array, Tensor
from tf_sparse_opt.rules.idle import Factors
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.regions import stored_rows
from tf_sparse_opt.storage.shards import parts_of, share_shape, spans_workers
from tf_sparse_opt.storage.variables import copies, on_device_of
from tf_sparse_opt.tables.deferred.drift import WEIGHTS, Drift
from tf_sparse_opt.tables.deferred.pending_steps import PendingSteps
from tf_sparse_opt.tables.deferred.slots import SlotGuard
from tf_sparse_opt.tables.stores.sharded import read_share
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_views

#: A variable of fewer elements always counts as changed.
SMALL = 1 << 10
_MOST_THREADS = 8
#: If fewer than one row in this many has changed, only those rows are checked for NaN.
_FEW = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Change(NamedTuple):
    """How this worker's share of a variable has changed. By default, every row has."""

    #: The rows that have changed individually, in rising order. None stands for all rows.
    ids: Array | None = None
    #: The factor by which all other rows have been multiplied.
    factor: float = 1.0

    def shape(self, variable: tf.Variable) -> tuple[int, ...]:
        """The shape of the changed rows, stacked."""
        return share_shape(variable) if self.ids is None else (len(self.ids), *variable.shape[1:])

    def values(self, variable: tf.Variable) -> Iterator[Tensor]:
        """Yields the current values of the changed rows, in chunks."""
        if not is_tracked(variable):
            yield tf.convert_to_tensor(variable)
            return
        shape = self.shape(variable)
        if self.ids is None:
            yield from (read_share(variable, ids) for _, ids in rows.in_chunks(shape))
        else:
            yield from (read_share(variable, tf.constant(self.ids[p])) for p in rows.chunks(shape))


def is_tracked(variable: tf.Variable) -> bool:
    """Whether changes of the variable are found row by row. Otherwise it counts as all changed."""
    return math.prod(variable.shape) >= SMALL or spans_workers(variable)


def not_finite_message(name: str, undone: str) -> str:
    """The error for a variable that is not finite. `undone` completes "nothing was ..."."""
    return (
        f"Variable '{name}' holds a NaN or an infinity, so nothing was {undone}. Look for such "
        "values in the data and the loss, or lower the learning rate. Then go back to good "
        "weights, for example with `CheckpointManager.restore`."
    )


class Changes:
    """Tracks which rows of some variables change from now on.

    It takes 9 bytes for each row of a table, which covers that row's optimizer state too.
    """

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._variables = list(variables)
        self._groups = [
            (group, [_Rows(part) for part in zip(*map(parts_of, group), strict=True)])
            for group in _grouped(self._variables)
        ]

    def follows(self, variables: Sequence[tf.Variable]) -> bool:
        """Whether it tracks exactly these variables, in this order."""
        return list(map(id, variables)) == list(map(id, self._variables))

    def find(self) -> list[Change]:
        """Returns each variable's change since the tracking began, or since `forget`."""
        found = {}
        for group, shards in self._groups:
            is_changed = np.empty(share_shape(group[0])[0], bool)
            for number, shard in enumerate(shards):
                shard.compare()
                agrees = np.allclose(shard.factors, shards[0].factors, 1e-10, 0)
                is_changed[number :: len(shards)] = shard.is_changed if agrees else True
            if not is_changed.all():
                ids = np.flatnonzero(is_changed)
                for variable, factor in zip(group, shards[0].factors, strict=True):
                    found[id(variable)] = Change(ids, float(factor))
        return [found.get(id(variable), Change()) for variable in self._variables]

    def not_finite(self) -> list[tf.Variable]:
        """Returns the variables that have a NaN or an infinity in this worker's share.

        It relies on the latest pass over the rows, so call it right after the constructor or
        `find`. Pending steps count as applied.
        """
        found = {
            id(group[place])
            for group, shards in self._groups
            for shard in shards
            for place in shard.not_finite()
        }
        small = (v for v in self._variables if not (is_tracked(v) or v.dtype.is_integer))
        found |= {id(v) for v in small if not _is_finite(tf.convert_to_tensor(v))}
        return [variable for variable in self._variables if id(variable) in found]

    def forget(self) -> None:
        """Forgets the changes that `find` has just returned, once they are safely stored."""
        for _, shards in self._groups:
            for shard in shards:
                shard.is_changed[:], shard.factors[:] = False, 1


def _grouped(variables: Sequence[tf.Variable]) -> list[list[tf.Variable]]:
    """Groups each table with the variables that have an entry for each of its rows."""
    waiting = {id(variable): variable for variable in variables if is_tracked(variable)}
    groups = []
    while waiting:
        table = waiting.pop(next(iter(waiting)))
        others = (v for v in Table.of(table).by_rows() if _lengths(v) == _lengths(table))
        groups.append([table, *(waiting.pop(id(v)) for v in others if id(v) in waiting)])
    return groups


def _lengths(variable: tf.Variable) -> list[int]:
    return [part.shape[0] for part in parts_of(variable)]


class _Rows:
    """The checksums of one shard of a group of variables.

    If a method is interrupted, more rows count as changed, but never fewer.
    """

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._variables, size = variables, variables[0].shape[0]
        self.is_changed, self.factors = np.zeros(size, bool), np.ones(len(variables))
        self._checksums, self._drift = np.zeros(size, np.uint64), Drift.of(self._pending())
        #: The chunks whose stored values are not finite: each one's first row, and its variable's
        #: place.
        self._bad_parts: set[tuple[int, int]] = set()
        self._visit(self._note)

    def compare(self) -> None:
        """Adds the changes since the last call to `is_changed` and `factors`."""
        drift, roles = Drift.of(self._pending()), [role for _, role in self._sources()]
        with np.errstate(all="ignore"):  # The factors of a run that has diverged are not finite.
            factors, holds = drift.since(self._drift, roles)

        def compare(chunk: slice, checksums: Array, stamps: Array) -> None:
            self.is_changed[chunk] |= (checksums != self._checksums[chunk]) | ~holds.ravel()[stamps]
            self._checksums[chunk] = checksums

        self._visit(compare)
        self._drift, self.factors = drift, self.factors * factors

    def not_finite(self) -> set[int]:
        """Returns the places of the variables that are not finite, now or once caught up.

        The last pass has seen the stored values. Pending steps can spoil only the weights of rows
        that still move, unless their factors are unsafe. So only those rows are read again.
        """
        found, pending = {place for _, place in self._bad_parts}, self._pending()
        if pending is None or pending.optimizer is None or not pending.may_have_steps(0):
            return found
        roles = {place: role for place, (_, role) in enumerate(self._sources()) if role}
        # A slot that is not finite may spoil any variable of its row.
        is_unsafe = ~_are_safe(Factors(*self._drift.rounded.T)) | bool(found)
        # Twice a stamp is even for a row that moves, and odd for a row at rest.
        for_slots = np.repeat(is_unsafe, 2)
        for_weights = for_slots | (np.arange(len(for_slots)) % 2 == 0)
        stamped = pending.backlogs[0].for_reading().stamps
        with on_device_of(copies(self._variables[0])[0]):
            for chunk, ids in rows.in_chunks(self.is_changed.shape):
                stamps = (2 * stored_rows(stamped, ids).numpy()).astype(np.int32)
                for place in roles.keys() - found:
                    is_suspect = for_weights if roles[place] == WEIGHTS else for_slots
                    if is_suspect.any():
                        suspects = chunk.start + np.flatnonzero(is_suspect.take(stamps))
                        if not _reads_finite(self._variables[place], suspects):
                            found.add(place)
        return found

    @contextlib.contextmanager
    def around_flush(self) -> Iterator[None]:
        """Keeps a flush, which rewrites every row, from making all rows count as changed.

        A 16-bit table under weight decay is the exception, since the flush rounds its rows at
        random.
        """
        self.compare()
        decays = self._drift.exact.w_kept != 1
        self.is_changed |= self._variables[0].dtype.size == 2 and np.any(decays)
        yield
        self._drift = Drift.none()
        self._visit(self._note)

    def _note(self, chunk: slice, checksums: Array, stamps: Array) -> None:
        self._checksums[chunk] = checksums

    def _note_bad(self, chunk: slice, checksums: Array, all_values: list[Tensor]) -> None:
        """Records whether a chunk is finite. If it was before, only changed rows are checked."""
        new = np.flatnonzero(checksums != self._checksums[chunk])
        are_few = _FEW * len(new) < len(checksums)
        for place, values in enumerate(all_values):
            key = chunk.start, place
            if are_few and key not in self._bad_parts:
                values = np.asarray(values)[new]
            if _is_finite(values):
                self._bad_parts.discard(key)
            else:
                self._bad_parts.add(key)

    def _pending(self) -> PendingSteps | None:
        """Returns the shard's pending steps, if any, and asks them to announce each flush."""
        if (pending := Table.of(self._variables[0]).pending) is not None:
            pending.backlogs[0].watchers.add(self)
        return pending

    def _sources(self) -> list[tuple[Callable[[Tensor], Tensor], str | None]]:
        """For each variable: a function that reads its stored rows, and its role in idle steps."""
        pending, sources = self._pending(), list[tuple[Any, str | None]]()
        for variable in self._variables:
            stored, role = copies(variable)[0], None
            guard = tf_views.guard_of(stored)
            if isinstance(guard, SlotGuard) and guard.slots.pending is pending:
                if guard.slots.is_deferring():
                    stored, role = guard.slots.pending.backlogs[0].slots[guard.role], guard.role
            elif variable is self._variables[0] and pending is not None:
                role = WEIGHTS
            elif guard is not None:
                sources.append((functools.partial(rows.read, stored), role))
                continue
            sources.append((functools.partial(stored_rows, stored), role))
        return sources

    def _visit(self, visit: Callable[[slice, Array, Any], None]) -> None:
        """Calls `visit` for each chunk with its rows' checksums, and their stamps times two.

        Only this thread reads rows, since a GPU has given wrong results to eager ops of several
        threads. The other threads get copies on the host.
        """
        pending, sources = self._pending(), self._sources()
        has_stamps = pending is not None and pending.optimizer is not None
        stamped = pending.backlogs[0].for_reading().stamps if pending and has_stamps else None

        def visit_part(chunk: slice, stored_stamps: Array | None, all_values: list[Tensor]) -> None:
            stamps = 1 if stored_stamps is None else (2 * stored_stamps).astype(np.int64)
            checksums = (np.zeros(chunk.stop - chunk.start, np.int64) + stamps // 2).view(np.uint64)
            for values, (_, role) in zip(all_values, sources, strict=True):
                with tf.device(HOST):
                    own = tf.fingerprint(values).numpy().view(np.uint64)[:, 0]
                checksums = checksums * _ODD + own
                if role == "mean":  # A nonzero `mean` changes `u`, so its row is not at rest.
                    stamps = stamps & ~np.any(values.numpy().reshape(len(own), -1), 1).astype(int)
            self._note_bad(chunk, checksums, all_values)
            visit(chunk, checksums, stamps)

        count, first = min(os.cpu_count() or 1, _MOST_THREADS), copies(self._variables[0])[0]
        under_way: deque[Future[None]] = deque()
        with ThreadPoolExecutor(count) as threads, on_device_of(first):
            for chunk, ids in rows.in_chunks(first.shape):
                stamps = None if stamped is None else stored_rows(stamped, ids).numpy()
                values = [rows.to_host(read(ids)) for read, _ in sources]
                # The last chunk is visited in this thread, so a table of one chunk starts no other.
                if chunk.stop == first.shape[0]:
                    visit_part(chunk, stamps, values)
                    break
                under_way.append(threads.submit(visit_part, chunk, stamps, values))
                if len(under_way) > count:  # Wait, or chunks could pile up on the host.
                    under_way.popleft().result()
        for future in under_way:
            future.result()


def _reads_finite(variable: tf.Variable, ids: Array) -> bool:
    """Whether some rows are finite as a read gives them, which is after their pending steps."""
    parts = rows.chunks((len(ids), *variable.shape[1:]))
    return all(_is_finite(rows.read(variable, tf.constant(ids[part]))) for part in parts)


def _are_safe(factors: Factors) -> Array | np.bool_:
    """For each idle history, whether applying it keeps slots and rows at rest finite."""
    kept = factors.w_kept, factors.m_kept, factors.m_from_w, factors.v_kept, factors.u_kept
    with np.errstate(all="ignore"):
        most_pull = (abs(factors.near_weight) + abs(factors.far_weight)) / factors.epsilon
    return np.isfinite([*factors, most_pull]).all(0) & (np.abs(kept) <= 1).all(0)


def _is_finite(values: Any) -> bool:
    """Whether all values are finite. It avoids `np.isfinite`, which is very slow for 16 bits."""
    flat = np.asarray(values).ravel()
    if flat.dtype.kind in "biuOS" or not flat.size:
        return True
    if flat.itemsize == 2:  # As integers, the bits of a NaN or an infinity exceed all of that sign.
        infinity = int(np.array(np.inf, flat.dtype).view(np.int16))
        return bool(
            flat.view(np.int16).max() < infinity and flat.view(np.uint16).max() < 0x8000 + infinity
        )
    with np.errstate(all="ignore"):  # A finite sum is proof, but finite values may overflow it.
        has_finite_sum = flat.itemsize > 2 and np.isfinite(np.einsum("i->", flat))
        return bool(has_finite_sum or np.isfinite(flat).all())
