"""The mirror: a record of the rows that servers have, to find those that must be sent again.

The mirror is built from the published folder alone, so it is the same in the process that wrote the
folder and in a later one. Its rows lie in a temporary file, where they take no memory from
training.

A table's *factor* is the product of all its weight decay since the export. A server applies it to
all rows, so a row that has only decayed need not be sent.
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

#: A factor above this or below its inverse is reset to 1, and the rows that then differ are sent.
_MAX_FACTOR = 1e12
#: A row counts as unchanged if, after the factor, each element is within this many rounding errors
#: of the live one. Each flush and each restore rounds a decaying row again, and those errors add
#: up.
_ROUNDINGS = 8
#: An element that momentum has nearly cancelled has an error as large as the row's larger elements
#: do. So it may be off by one rounding error of the largest, up to this many of its own.
_MAX_ROUNDINGS = 1024
#: The most rows that are sampled to estimate an unknown factor.
_SAMPLE_ROWS = 512


class Mirror:
    """The values that a server has after loading an export and applying its updates.

    `weights` are the served weights by their positions in the model. Only those that updates send
    by rows are recorded. The others are small, and every update sends them whole.
    """

    def __init__(self, chain: ExportChain, weights: Mapping[int, Plain]) -> None:
        self._export_version = self.version = chain.version
        self._applied: list[tuple[str, int]] = []
        #: The header and the arrays of the small weights, which are only checked for damage.
        self._small_specs = updates.specs_of({i: w for i, w in weights.items() if not w.has_ids})
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._tables = {
            place: _ServedRows(weight, server.stored_arrays(chain.export, place, weight), file)
            for place, weight in weights.items()
            if weight.has_ids
        }

    def is_start_of(self, chain: ExportChain) -> bool:
        """Returns whether `chain` begins with the export and the updates that the mirror holds."""
        return (
            self._export_version == chain.version
            and self._applied == chain.updates[: len(self._applied)]
        )

    def apply_updates(self, chain: ExportChain) -> None:
        """Applies the chain's newer updates. Raises `DamageError` if a server could not."""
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
        """Returns, for each weight, the rows to send and the factor since the export.

        `known` narrows the search: for some weights, it has the rows that may have changed since
        `self.version` and the factor of the other rows. For any other weight, all rows are
        compared.
        """
        changes = dict.fromkeys(weights, Change())
        for place, table in self._tables.items():
            changes[place] = table.change_of(weights[place].live, known.get(place, Change()))
        return changes


class _ServedRows:
    """The mirror of one weight: each row as a server read it when that row was last sent.

    `arrays` are the weight's arrays in the export. The decoded rows are appended to `file`.
    """

    def __init__(self, weight: Plain, arrays: Mapping[str, Tensor], file: IO[bytes]) -> None:
        self.weight, self._file, self._offset = weight, file, file.seek(0, 2)
        self._decays, size = FACTOR in weight.scalars, weight.shape[0]
        #: The float type in which a server applies the factor.
        self._wide = np.finfo(np.float64 if weight.dtype == tf.float64 else np.float32)
        #: The table's current factor, and for each row the factor when that row was last sent.
        self._factor, self._factors = 1.0, np.ones(size if self._decays else 0)
        #: For each row, whether it is not all zeros. A row of zeros says nothing about the factor.
        self._is_used = np.empty(size, bool)
        for chunk in rows.chunks(weight.shape):
            values = _flat(weight.decode({name: x[chunk] for name, x in arrays.items()}, 1.0))
            self._is_used[chunk] = values.any(1)
            _append(file, values)

    def apply(self, file: npz.Reader, place: int) -> None:
        """Records this weight's rows from an update. It is safe to repeat if it is cut short."""
        weight, stored = self.weight, self._stored()
        ids = file.read(updates.entry_name(place, "ids"))
        if self._decays:
            self._factor = self._factors[ids] = float(file.read(updates.entry_name(place, FACTOR)))
        others = {
            name: file.read(updates.entry_name(place, name))
            for name in weight.arrays.keys() - {"values"}
        }
        dtype = weight.arrays["values"].dtype
        for chunk, sent in file.in_chunks(updates.entry_name(place, "values"), dtype):
            arrays = {"values": sent} | {name: tf.constant(x[chunk]) for name, x in others.items()}
            values = _flat(weight.decode(arrays, tf.constant(self._factor, tf.float64)))
            stored[ids[chunk]], self._is_used[ids[chunk]] = values, values.any(1)

    def change_of(self, variable: tf.Variable, known: Change) -> Change:
        """Returns the rows of the live variable that must be sent, and its factor.

        `known` has the rows that may have changed since the last update, and the other rows' decay.
        """
        factor = expected = self._factor * known.factor
        # If the expected factor is known to fit at least half of the rows, none can fit more.
        is_settled = known.ids is not None and 2 * len(known.ids) <= np.count_nonzero(self._is_used)
        # `idle_rows="update"` asks for exact bits, which an estimated factor would not give.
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
        """Returns the factor that leaves the fewest rows of a sample to be sent.

        Each sampled row gives a least-squares estimate. The middle of the largest cluster of nearly
        equal estimates is then tried against `expected`, which wins a tie.
        """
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
        """Returns, for each id, whether its row on a server with this factor would be wrong.

        `live` yields the current rows at `ids`, in chunks.
        """
        stored, differs = self._stored(), np.empty(len(ids), bool)
        for chunk, values in zip(
            rows.chunks((len(ids), *self.weight.shape[1:])), live, strict=True
        ):
            new, old = _flat(self.weight.rounded(values)), stored[ids[chunk]]
            with np.errstate(all="ignore"):
                if self._decays:
                    ratios = (factor / self._factors[ids[chunk], None]).astype(self._wide.dtype)
                    old = (old * ratios).astype(new.dtype, copy=False)
                is_same = (old == new).all(1) if factor == 1 else _are_close(old, new, self._wide)
            differs[chunk] = ~is_same
        return differs

    def _stored(self) -> Array:
        """Returns the recorded rows, as a writable matrix that is mapped from the file.

        The file is mapped anew for each use, so that its pages do not stay in the trainer's memory.
        """
        shape = self.weight.shape[0], math.prod(self.weight.shape[1:])
        dtype = self.weight.dtype.as_numpy_dtype
        return np.asarray(np.memmap(self._file, dtype, "r+", self._offset, shape))


def _are_close(old: Array, new: Array, wide: np.finfo[Any]) -> Array:
    """Returns, for each row, whether `old` and `new` differ only by rounding in the type `wide`."""
    new = new.astype(wide.dtype, copy=False)
    sizes, roundings = abs(new), abs(old - new) / wide.eps
    is_close = (roundings <= _ROUNDINGS * sizes).all(1)
    roundings, sizes = roundings[~is_close], sizes[~is_close]
    most = np.clip(sizes.max(1, keepdims=True), _ROUNDINGS * sizes, _MAX_ROUNDINGS * sizes)
    is_close[~is_close] = (roundings <= most).all(1)
    return is_close


def _flat(values: Tensor) -> Array:
    """Returns rows of any rank as a NumPy matrix."""
    return np.asarray(values).reshape(len(values), -1)


def _append(file: IO[bytes], values: Array) -> None:
    """Appends rows to the mirror's temporary file. If that fails, the error names the remedy."""
    try:
        file.write(values.tobytes())
        file.flush()
    except OSError as error:
        raise OSError(
            error.errno,
            f"`publish` keeps a copy of the served tables in '{tempfile.gettempdir()}', and cannot "
            f"write it: {error.strerror}. Make room there, or set TMPDIR to another folder.",
        ) from error
