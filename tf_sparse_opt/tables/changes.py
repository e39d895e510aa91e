"""Which rows of some variables have changed, by a checksum of what each row stores.

That costs a step nothing, and is right whoever wrote the row. Pending steps change a row without
writing it, but for all rows at rest that change is one factor. The pass that takes the checksums
also finds values that are not finite.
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

from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.rules.idle import Factors
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.shards import parts_of, read_share, share_shape, spans_workers
from tf_sparse_opt.storage.variables import copies, on_device_of
from tf_sparse_opt.tables.deferred.drift import WEIGHTS, Drift
from tf_sparse_opt.tables.deferred.pending_steps import PendingSteps
from tf_sparse_opt.tables.deferred.slots import SlotGuard
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_views

#: A variable of fewer elements always counts as changed.
SMALL = 1 << 10
_MOST_THREADS = 8
#: Picking rows out of a part costs less than a look at all of it, up to one row in this many.
_FEW = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Change(NamedTuple):
    """That of this worker's share of a variable: by default, of every row."""

    #: The rows that have values of their own, in rising order. None stands for all.
    ids: Any = None
    #: What all other rows have been multiplied by.
    factor: float = 1.0

    def shape(self, variable: Any) -> tuple[int, ...]:
        return share_shape(variable) if self.ids is None else (len(self.ids), *variable.shape[1:])

    def values(self, variable: tf.Variable) -> Iterator[Tensor]:
        """Those rows as they are now, a few at a time."""
        if not is_tracked(variable):
            yield tf.convert_to_tensor(variable)
            return
        shape = self.shape(variable)
        if self.ids is None:
            yield from (read_share(variable, ids) for _, ids in rows.in_parts(shape))
        else:
            yield from (read_share(variable, tf.constant(self.ids[p])) for p in rows.parts(shape))


def is_tracked(variable: Any) -> bool:
    return math.prod(variable.shape) >= SMALL or spans_workers(variable)


def not_finite_message(name: str, undone: str) -> str:
    """The error for a variable that is not finite. `undone` is a word such as "saved"."""
    return (
        f"Variable '{name}' holds a NaN or an infinity, so nothing was {undone}. Look for such "
        "values in the data and the loss, or lower the learning rate. Then go back to good "
        "weights, for example with `CheckpointManager.restore`."
    )


class Changes:
    """Follows some variables from now on, at 9 bytes for each row of a table with all its state."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._variables = list(variables)
        self._groups = [
            (group, [_Rows(part) for part in zip(*map(parts_of, group), strict=True)])
            for group in _grouped(self._variables)
        ]

    def follows(self, variables: Sequence[tf.Variable]) -> bool:
        return list(map(id, variables)) == list(map(id, self._variables))

    def find(self) -> list[Change]:
        """For each variable, its change since the start or since `forget`."""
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
        """The variables with a NaN or an infinity in this worker's share, in their given order.

        It relies on the latest pass, so call it right after the constructor or `find`. Pending
        steps count as applied.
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
        """All that `find` has just given is safe elsewhere."""
        for _, shards in self._groups:
            for shard in shards:
                shard.is_changed[:], shard.factors[:] = False, 1


def _grouped(variables: Sequence[tf.Variable]) -> list[list[tf.Variable]]:
    """Each table with what has an entry for each of its rows. Any other variable is alone."""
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
    """One shard of a group. An interruption can only make more of its rows count as changed."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._variables, size = variables, variables[0].shape[0]
        self.is_changed, self.factors = np.zeros(size, bool), np.ones(len(variables))
        self._checksums, self._drift = np.zeros(size, np.uint64), Drift.of(self._pending())
        #: The values that were stored and not finite: their part's first row, and their variable.
        self._bad_parts: set[tuple[int, int]] = set()
        self._visit(self._note)

    def compare(self) -> None:
        """Adds the changes since the last call to `is_changed` and `factors`."""
        drift, roles = Drift.of(self._pending()), [role for _, role in self._sources()]
        with np.errstate(all="ignore"):  # The factors of a run that has diverged are not finite.
            factors, holds = drift.since(self._drift, roles)

        def compare(part: slice, checksums: Any, stamps: Any) -> None:
            self.is_changed[part] |= (checksums != self._checksums[part]) | ~holds.ravel()[stamps]
            self._checksums[part] = checksums

        self._visit(compare)
        self._drift, self.factors = drift, self.factors * factors

    def not_finite(self) -> set[int]:
        """The places of the variables that are not finite, as stored or after pending steps.

        The pass has seen what is stored. Pending steps can spoil only the weights of rows that
        still move, unless their factors are unsafe. So only those rows are read again.
        """
        found, pending = {place for _, place in self._bad_parts}, self._pending()
        if pending is None or pending.owner is None or not pending.may_have_steps(0):
            return found
        roles = {place: role for place, (_, role) in enumerate(self._sources()) if role}
        # A slot that is not finite may spoil any variable of its row.
        is_unsafe = ~_are_safe(Factors(*self._drift.rounded.T)) | bool(found)
        # Twice a stamp is even for a row that moves, and odd for a row at rest.
        for_slots = np.repeat(is_unsafe, 2)
        for_weights = for_slots | (np.arange(len(for_slots)) % 2 == 0)
        stamped = pending.backlogs[0].for_reading().stamps
        with on_device_of(copies(self._variables[0])[0]):
            for part, ids in rows.in_parts(self.is_changed.shape):
                stamps = (2 * _stored_rows(stamped, ids).numpy()).astype(np.int32)
                for place in roles.keys() - found:
                    is_suspect = for_weights if roles[place] == WEIGHTS else for_slots
                    if is_suspect.any():
                        suspects = part.start + np.flatnonzero(is_suspect.take(stamps))
                        if not _reads_finite(self._variables[place], suspects):
                            found.add(place)
        return found

    @contextlib.contextmanager
    def around_flush(self) -> Iterator[None]:
        """A flush rewrites every row, and changes none; but 16 bits round a decay at random."""
        self.compare()
        decays = self._drift.exact.w_kept != 1
        self.is_changed |= self._variables[0].dtype.size == 2 and np.any(decays)
        yield
        self._drift = Drift.none()
        self._visit(self._note)

    def _note(self, part: slice, checksums: Any, stamps: Any) -> None:
        self._checksums[part] = checksums

    def _note_bad(self, part: slice, checksums: Any, all_values: list[Tensor]) -> None:
        """In a part that was finite, only rows with a new checksum need a look."""
        new = np.flatnonzero(checksums != self._checksums[part])
        are_few = _FEW * len(new) < len(checksums)
        for place, values in enumerate(all_values):
            key = part.start, place
            if are_few and key not in self._bad_parts:
                values = np.asarray(values)[new]
            if _is_finite(values):
                self._bad_parts.discard(key)
            else:
                self._bad_parts.add(key)

    def _pending(self) -> PendingSteps | None:
        if (pending := Table.of(self._variables[0]).pending) is not None:
            pending.backlogs[0].watchers.add(self)
        return pending

    def _sources(self) -> list[tuple[Callable[[Tensor], Tensor], str | None]]:
        """For each variable: what reads its rows as they are stored, and its role in idle steps."""
        pending, sources = self._pending(), list[tuple[Any, str | None]]()
        for variable in self._variables:
            stored, role = copies(variable)[0], None
            guard = tf_views.guard_of(stored)
            if isinstance(guard, SlotGuard) and guard.slots.pending is pending:
                if guard.slots.is_owner():
                    stored, role = guard.slots.pending.backlogs[0].slots[guard.role], guard.role
            elif variable is self._variables[0] and pending is not None:
                role = WEIGHTS
            elif guard is not None:
                sources.append((functools.partial(rows.read, stored), role))
                continue
            sources.append((functools.partial(_stored_rows, stored), role))
        return sources

    def _visit(self, visit: Callable[[slice, Any, Any], None]) -> None:
        """Gives `visit` the checksums of a few rows at a time, and twice their stamps.

        Only this thread reads rows: a GPU has given wrong results to eager ops of several threads.
        The other threads get copies on the host.
        """
        pending, sources = self._pending(), self._sources()
        has_stamps = pending is not None and pending.owner is not None
        stamped = pending.backlogs[0].for_reading().stamps if pending and has_stamps else None

        def visit_part(part: slice, stored_stamps: Any, all_values: list[Tensor]) -> None:
            stamps = 1 if stored_stamps is None else (2 * stored_stamps).astype(np.int64)
            checksums = (np.zeros(part.stop - part.start, np.int64) + stamps // 2).view(np.uint64)
            for values, (_, role) in zip(all_values, sources, strict=True):
                with tf.device(HOST):
                    own = tf.fingerprint(values).numpy().view(np.uint64)[:, 0]
                checksums = checksums * _ODD + own
                if role == "mean":  # It moves `u`, so a row that has one is not at rest.
                    stamps = stamps & ~np.any(values.numpy().reshape(len(own), -1), 1).astype(int)
            self._note_bad(part, checksums, all_values)
            visit(part, checksums, stamps)

        count, first = min(os.cpu_count() or 1, _MOST_THREADS), copies(self._variables[0])[0]
        under_way: deque[Future[None]] = deque()
        with ThreadPoolExecutor(count) as threads, on_device_of(first):
            for part, ids in rows.in_parts(first.shape):
                stamps = None if stamped is None else _stored_rows(stamped, ids).numpy()
                values = [rows.to_host(read(ids)) for read, _ in sources]
                if part.stop == first.shape[0]:  # So a table of one part starts no thread.
                    visit_part(part, stamps, values)
                    break
                under_way.append(threads.submit(visit_part, part, stamps, values))
                if len(under_way) > count:  # Or the host could come to hold the whole table.
                    under_way.popleft().result()
        for future in under_way:
            future.result()


def _stored_rows(variable: tf.Variable, ids: Tensor) -> Tensor:
    return Region(0, ids).read(variable)


def _reads_finite(variable: tf.Variable, ids: Any) -> bool:
    """Whether some rows are finite as a read gives them, which is after their pending steps."""
    parts = rows.parts((len(ids), *variable.shape[1:]))
    return all(_is_finite(rows.read(variable, tf.constant(ids[part]))) for part in parts)


def _are_safe(factors: Factors) -> Any:
    """For each history, whether it keeps finite slots finite, and the weights of rows at rest."""
    kept = factors.w_kept, factors.m_kept, factors.m_from_w, factors.v_kept, factors.u_kept
    with np.errstate(all="ignore"):
        most_pull = (abs(factors.near_weight) + abs(factors.far_weight)) / factors.epsilon
    return np.isfinite([*factors, most_pull]).all(0) & (np.abs(kept) <= 1).all(0)


def _is_finite(values: Any) -> bool:
    """It tries tests that are faster than `np.isfinite`, which is very slow for 16 bits."""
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
