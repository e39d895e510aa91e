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

from tf_sparse_opt.core.types import Array, Tensor
from tf_sparse_opt.files import npz
from tf_sparse_opt.serving import server, updates
from tf_sparse_opt.serving.catalog import ExportChain
from tf_sparse_opt.serving.weights import FACTOR, Plain
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables.changes import Change
from tf_sparse_opt.tables.table import Table

#: The factor since the export starts again at 1 before it is further from 1 than this.
_MAX_FACTOR = 1e12
#: A row that the factor takes to within this many roundings of each element counts as unchanged.
#: Each flush and each restore rounds a row under weight decay anew, and those errors add up.
_ROUNDINGS = 8
#: Where momentum has nearly cancelled an element, its error is that of the row's larger ones. So it
#: may be off by one rounding of the largest, if that is no more than this many of its own.
_MAX_ROUNDINGS = 1024
#: The number of rows from which an unknown factor is taken.
_SAMPLE_ROWS = 512


class Mirror:
    """It holds those of the weights that are sent by rows. They are given by their places."""

    def __init__(self, chain: ExportChain, weights: Mapping[int, Plain]) -> None:
        self._export_version = self.version = chain.version
        self._applied: list[tuple[str, int]] = []
        #: The entries of an update that it does not apply, but that a server must be able to read.
        self._small_specs = updates.specs_of({i: w for i, w in weights.items() if not w.has_ids})
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._tables = {
            place: _ServedRows(weight, server.stored_arrays(chain.export, place, weight), file)
            for place, weight in weights.items()
            if weight.has_ids
        }

    def is_start_of(self, chain: ExportChain) -> bool:
        return (
            self._export_version == chain.version
            and self._applied == chain.updates[: len(self._applied)]
        )

    def apply_updates(self, chain: ExportChain) -> None:
        """Applies the updates that it lacks. Raises `DamageError` if a server could not."""
        for path, size in chain.updates[len(self._applied) :]:
            with contextlib.closing(npz.Reader(path)) as file, file.noting_damage():
                version, parent = updates.versions_of(file)
                if parent != self.version:
                    raise ValueError(f"it follows {parent.number}, not {self.version.number}")
                file.check(self._small_specs)
                for place, table in self._tables.items():
                    table.apply(file, place)
            self.version, self._applied = version, [*self._applied, (path, size)]

    def changes(self, weights: Mapping[int, Plain], known: dict[int, Change]) -> dict[int, Change]:
        changes = dict.fromkeys(weights, Change())
        for place, table in self._tables.items():
            changes[place] = table.change_of(weights[place].live, known.get(place, Change()))
        return changes


class _ServedRows:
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

    def change_of(self, variable: tf.Variable, known: Change) -> Change:
        factor = expected = self._factor * known.factor
        # A better factor would have to fit more rows than those that are known to fit this one.
        is_settled = known.ids is not None and 2 * len(known.ids) <= np.count_nonzero(self._is_used)
        is_exact = any(part.state.updates_idle_rows for part in Table.of(variable).parts())
        if self._decays and not is_settled and not is_exact:
            factor = self._best_factor(variable, factor)
        if not 1 / _MAX_FACTOR <= abs(factor) <= _MAX_FACTOR:
            factor = 1.0
        suspects = known.ids if factor == expected else None
        ids = np.arange(self.weight.shape[0]) if suspects is None else suspects
        ids = ids[self._must_send(ids, Change(suspects).values(variable), factor)]
        return Change(ids, factor) if len(ids) < self.weight.shape[0] else Change()

    def _best_factor(self, variable: tf.Variable, expected: float) -> float:
        """The factor that fits the most rows of a sample."""
        used = np.flatnonzero(self._is_used)
        if not len(ids := used[:: 1 + len(used) // _SAMPLE_ROWS]):
            return expected
        live = list(Change(ids).values(variable))
        new = np.concatenate([_flat(self.weight.rounded(x)) for x in live], dtype=np.float64)
        old = self._stored()[ids].astype(np.float64)
        with np.errstate(all="ignore"):
            factors = np.sort(self._factors[ids] * (new * old).sum(1) / (old * old).sum(1))
            near = factors + _ROUNDINGS * self._wide.eps * abs(factors)
        ends = np.searchsorted(factors, near, "right")
        first = np.argmax(ends - np.arange(len(factors)))
        commonest = float(factors[(first + ends[first] - 1) // 2])
        return min(expected, commonest, key=lambda factor: self._must_send(ids, live, factor).sum())

    def _must_send(self, ids: Array, live: Iterable[Tensor], factor: float) -> Array:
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

    def _stored(self) -> Array:
        """It is mapped anew for each use, so that its pages never count as the trainer's memory."""
        shape = self.weight.shape[0], math.prod(self.weight.shape[1:])
        dtype = self.weight.dtype.as_numpy_dtype
        return np.asarray(np.memmap(self._file, dtype, "r+", self._offset, shape))


def _are_close(old: Array, new: Array, wide: np.finfo[Any]) -> Array:
    """For each row, whether only rounding in the type `wide` sets its two forms apart."""
    new = new.astype(wide.dtype, copy=False)
    sizes, roundings = abs(new), abs(old - new) / wide.eps
    is_close = (roundings <= _ROUNDINGS * sizes).all(1)
    roundings, sizes = roundings[~is_close], sizes[~is_close]
    most = np.clip(sizes.max(1, keepdims=True), _ROUNDINGS * sizes, _MAX_ROUNDINGS * sizes)
    is_close[~is_close] = (roundings <= most).all(1)
    return is_close


def _flat(values: Tensor) -> Array:
    return np.asarray(values).reshape(len(values), -1)


def _append(file: IO[bytes], values: Array) -> None:
    try:
        file.write(values.tobytes())
        file.flush()
    except OSError as error:
        raise OSError(
            error.errno,
            f"`publish` keeps a copy of the served tables in '{tempfile.gettempdir()}', and cannot "
            f"write it: {error.strerror}. Make room there, or set TMPDIR to another folder.",
        ) from error
