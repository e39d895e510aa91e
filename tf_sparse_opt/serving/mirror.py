"""A copy of the rows that servers have, to find those in which the live model differs.

It is made from the published folder alone, so it is the same in the process that wrote the folder
and in a later one. Its rows lie in a temporary file, where they take no memory from training.
"""

from __future__ import annotations

import contextlib
import math
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.files import npz
from tf_sparse_opt.serving import server, updates
from tf_sparse_opt.serving.catalog import Chain
from tf_sparse_opt.serving.weights import FACTOR, Plain
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables.changes import Change
from tf_sparse_opt.tables.table import Table

#: The factor since the export starts again at 1 before it is further from 1 than this.
_MOST_FACTOR = 1e12
#: A row that the factor takes to within this many roundings of each element counts as unchanged.
#: Each flush and each restore rounds a row under weight decay anew, and those errors add up.
_ROUNDINGS = 8
#: Where momentum has nearly cancelled an element, its error is that of the row's larger ones. So it
#: may be off by one rounding of the largest, if that is no more than this many of its own.
_MOST_ROUNDINGS = 1024
#: The number of rows from which an unknown factor is taken.
_SAMPLE = 512


class Mirror:
    """It holds those of the weights that are sent by rows. They are given by their places."""

    def __init__(self, chain: Chain, weights: Mapping[int, Plain]) -> None:
        self._first = self.version = chain.version
        self._applied: list[tuple[str, int]] = []
        #: The entries of an update that it does not apply, but that a server must be able to read.
        self._whole = updates.specs_of({i: w for i, w in weights.items() if not w.has_ids})
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._tables = {
            place: _Table(weight, server.stored_arrays(chain.export, place, weight), file)
            for place, weight in weights.items()
            if weight.has_ids
        }

    def is_start_of(self, chain: Chain) -> bool:
        return self._first == chain.version and self._applied == chain.updates[: len(self._applied)]

    def catch_up(self, chain: Chain) -> None:
        """Applies the updates that it lacks. Raises `DamageError` if a server could not."""
        for path, size in chain.updates[len(self._applied) :]:
            with contextlib.closing(npz.Reader(path)) as file, file.noting_damage():
                version, parent = updates.versions_of(file)
                if parent != self.version:
                    raise ValueError(f"it follows {parent.number}, not {self.version.number}")
                file.check(self._whole)
                for place, table in self._tables.items():
                    table.apply(file, place)
            self.version, self._applied = version, [*self._applied, (path, size)]

    def change_of(self, place: int, source: tf.Variable, known: Change) -> Change:
        """The rows to send of one weight, with its factor since the export.

        `known` is what may have happened to `source` since `self.version`.
        """
        return self._tables[place].change_of(source, known) if place in self._tables else Change()


class _Table:
    """One weight. It keeps each row as a server read it when the row was last sent."""

    def __init__(self, weight: Plain, arrays: Mapping[str, Tensor], file: IO[bytes]) -> None:
        self.weight, self._file, self._offset = weight, file, file.seek(0, 2)
        self._decays, size = FACTOR in weight.scalars, weight.shape[0]
        #: The type in which a server applies the factor.
        self._wide = np.finfo(np.float64 if weight.dtype == tf.float64 else np.float32)
        #: The factor since the export: now, and for each row when it was sent.
        self._factor, self._factors = 1.0, np.ones(size if self._decays else 0)
        #: The rows that are not all zeros. Only they can show a factor.
        self._is_used = np.empty(size, bool)
        for part in rows.parts(weight.shape):
            values = _flat(weight.decode({name: x[part] for name, x in arrays.items()}, 1.0))
            self._is_used[part] = values.any(1)
            _append(file, values)

    def apply(self, file: npz.Reader, place: int) -> None:
        """If this is cut short, it can be run again."""
        weight, stored = self.weight, self._stored()
        ids = file.read(updates.entry_name(place, "ids"))
        if self._decays:
            self._factor = self._factors[ids] = float(file.read(updates.entry_name(place, FACTOR)))
        others = {
            name: file.read(updates.entry_name(place, name))
            for name in weight.arrays.keys() - {"values"}
        }
        dtype = weight.arrays["values"].dtype
        for part, sent in file.in_parts(updates.entry_name(place, "values"), dtype):
            arrays = {"values": sent} | {name: tf.constant(x[part]) for name, x in others.items()}
            values = _flat(weight.decode(arrays, tf.constant(self._factor, tf.float64)))
            stored[ids[part]], self._is_used[ids[part]] = values, values.any(1)

    def change_of(self, source: tf.Variable, known: Change) -> Change:
        factor = expected = self._factor * known.factor
        # A better factor would have to fit more rows than those that are known to fit this one.
        is_settled = known.ids is not None and 2 * len(known.ids) <= np.count_nonzero(self._is_used)
        wants_bits = any(part.state.updates_idle_rows for part in Table.of(source).parts())
        if self._decays and not is_settled and not wants_bits:
            factor = self._best_factor(source, factor)
        if not 1 / _MOST_FACTOR <= abs(factor) <= _MOST_FACTOR:
            factor = 1.0
        suspects = known.ids if factor == expected else None
        ids = np.arange(self.weight.shape[0]) if suspects is None else suspects
        ids = ids[self._differ(ids, Change(suspects).values(source), factor)]
        return Change(ids, factor) if len(ids) < self.weight.shape[0] else Change()

    def _best_factor(self, source: tf.Variable, expected: float) -> float:
        """The factor that fits the most rows of a sample."""
        used = np.flatnonzero(self._is_used)
        if not len(ids := used[:: 1 + len(used) // _SAMPLE]):
            return expected
        live = list(Change(ids).values(source))
        new = np.concatenate([_flat(self.weight.rounded(x)) for x in live], dtype=np.float64)
        old = self._stored()[ids].astype(np.float64)
        with np.errstate(all="ignore"):
            factors = np.sort(self._factors[ids] * (new * old).sum(1) / (old * old).sum(1))
            near = factors + _ROUNDINGS * self._wide.eps * abs(factors)
        ends = np.searchsorted(factors, near, "right")
        first = np.argmax(ends - np.arange(len(factors)))
        commonest = float(factors[(first + ends[first] - 1) // 2])
        return min(expected, commonest, key=lambda factor: self._differ(ids, live, factor).sum())

    def _differ(self, ids: Any, live: Iterable[Tensor], factor: float) -> Any:
        """For each of some rows, whether it must be sent. `live` gives their values in parts."""
        stored, differs = self._stored(), np.empty(len(ids), bool)
        for part, values in zip(rows.parts((len(ids), *self.weight.shape[1:])), live, strict=True):
            new, old = _flat(self.weight.rounded(values)), stored[ids[part]]
            with np.errstate(all="ignore"):
                if self._decays:
                    ratios = (factor / self._factors[ids[part], None]).astype(self._wide.dtype)
                    old = (old * ratios).astype(new.dtype, copy=False)
                is_same = (old == new).all(1) if factor == 1 else _are_close(old, new, self._wide)
            differs[part] = ~is_same
        return differs

    def _stored(self) -> Any:
        """It is mapped anew for each use, so that its pages never count as the trainer's memory."""
        shape = self.weight.shape[0], math.prod(self.weight.shape[1:])
        dtype = self.weight.dtype.as_numpy_dtype
        return np.asarray(np.memmap(self._file, dtype, "r+", self._offset, shape))


def _are_close(old: Any, new: Any, wide: np.finfo[Any]) -> Any:
    """For each row, whether only rounding in the type `wide` sets its two forms apart."""
    new = new.astype(wide.dtype, copy=False)
    sizes, roundings = abs(new), abs(old - new) / wide.eps
    is_close = (roundings <= _ROUNDINGS * sizes).all(1)
    roundings, sizes = roundings[~is_close], sizes[~is_close]
    most = np.clip(sizes.max(1, keepdims=True), _ROUNDINGS * sizes, _MOST_ROUNDINGS * sizes)
    is_close[~is_close] = (roundings <= most).all(1)
    return is_close


def _flat(values: Tensor) -> Any:
    return np.asarray(values).reshape(len(values), -1)


def _append(file: IO[bytes], values: Any) -> None:
    try:
        file.write(values.tobytes())
        file.flush()
    except OSError as error:
        raise OSError(
            error.errno,
            f"`publish` keeps a copy of the served tables in '{tempfile.gettempdir()}', and cannot "
            f"write it: {error.strerror}. Make room there, or set TMPDIR to another folder.",
        ) from error
