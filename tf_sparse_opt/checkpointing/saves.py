"""The files of one save: see "File formats" in docs/architecture.md.

The chief writes the main file. If tables span workers, each worker writes its shares of those to a
shard file. A file's manifest has no change for a variable that the file does not hold.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.files import npz
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import COMPUTE_DTYPES
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.tables.changes import Change, is_tracked
from tf_sparse_opt.tables.table import Table

FORMAT_VERSION = 2
_MANIFEST = "manifest.json"


def shard_path(folder: Folder, number: int, id: str, worker: int) -> str:
    return folder.attachment(number, id, f"worker-{worker}.npz")


def size_of(variables: Sequence[tf.Variable], changes: Sequence[Change]) -> int:
    """The bytes of the arrays."""
    ids = {id(change.ids): change.ids.nbytes for change in changes if change.ids is not None}
    pairs = zip(variables, changes, strict=True)
    return sum(ids.values()) + sum(math.prod(c.shape(v)) * v.dtype.size for v, c in pairs)


def write(
    path: str,
    manifest: dict[str, Any],
    variables: Sequence[tf.Variable],
    changes: Sequence[Change | None],
) -> None:
    names: dict[int, str] = {}
    with npz.writing(path) as file:
        for place, (variable, change) in enumerate(zip(variables, changes, strict=True)):
            if change is None:
                continue
            if change.ids is not None and id(change.ids) not in names:
                names[id(change.ids)] = f"ids_{place}"
                file.add(f"ids_{place}", change.ids.shape, tf.int64, [change.ids])
            file.add(str(place), change.shape(variable), variable.dtype, change.values(variable))
        entries = [c and {"ids": names.get(id(c.ids)), "factor": c.factor} for c in changes]
        manifest = {"format": FORMAT_VERSION, **manifest, "changes": entries}
        file.add_bytes(_MANIFEST, json.dumps(manifest).encode())


class File:
    """An open file, whose manifest is sound."""

    def __init__(self, path: str) -> None:
        self.reader = npz.Reader(path)
        self.manifest = json.loads(self.reader.read_bytes(_MANIFEST))
        if (version := self.manifest["format"]) > FORMAT_VERSION:
            raise ValueError(
                f"'{path}' has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade tf_sparse_opt."
            )
        self.changes = self.manifest["changes"]

    def close(self) -> None:
        self.reader.close()

    def check(self) -> None:
        held = {place: change for place, change in enumerate(self.changes) if change}
        ids = {change["ids"] for change in held.values()} - {None}
        self.reader.check([*map(str, held), *sorted(ids)])


class Save(File):
    """The main file, and those shard files that `open_shards` has found to be needed."""

    def __init__(self, folder: Folder, number: int) -> None:
        super().__init__(folder.entry(number))
        self._folder, self._number = folder, number
        self.shards: list[File] = []
        if (own := self.manifest.get("number", number)) != number:
            self.close()
            raise npz.DamageError(f"'{self.reader.path}' is save {own} under another name")

    def has_layout(self, targets: Mapping[int, tf.Variable], workers: Workers) -> bool:
        """Whether the variables at those places were shared out among workers as these are."""
        spanning = list(map(spans_workers, targets.values()))
        same_count = self.manifest.get("workers") == workers.count or not any(spanning)
        return same_count and [self.changes[place] is None for place in targets] == spanning

    def open_shards(self, only: int | None) -> None:
        """Opens the shard file of one worker, or of all."""
        for worker in range(self.manifest.get("workers", 0)) if only is None else [only]:
            file = File(shard_path(self._folder, self._number, self.manifest["id"], worker))
            file.close()  # There may be thousands in a chain. A read opens it again.
            if (file.manifest["id"], file.manifest.get("worker")) != (self.manifest["id"], worker):
                raise npz.DamageError(f"'{file.reader.path}' belongs to another save or worker")
            self.shards.append(file)

    def check(self) -> None:
        super().check()
        for file in self.shards:
            file.check()
            file.close()


def load(chain: Sequence[Save], targets: Mapping[int, tf.Variable]) -> None:
    """Gives variables the state of their places at the end of a chain, which has been checked."""
    for variable in targets.values():
        for pending in Table.of(variable).pending_steps():
            pending.set_owner(None)
    for place, variable in targets.items():
        if chain[-1].changes[place] is not None and not is_tracked(variable):
            variable.assign(read(chain, place, variable.dtype))
            continue
        with tf.device(HOST):
            for ids, values in rows_of(chain, place, variable.dtype):
                rows.write(variable, tf.constant(ids, tf.int64), values)


def read(chain: Sequence[Save], place: int, dtype: tf.DType) -> Any:
    """A variable that every save holds whole, since it is too small to have checksums."""
    return chain[-1].reader.read(str(place)).view(dtype.as_numpy_dtype)


def rows_of(chain: Sequence[Save], place: int, dtype: tf.DType) -> Iterator[tuple[Any, Tensor]]:
    """The ids and rows of a variable, a few at a time. If an id comes again, that row holds."""
    if chain[-1].changes[place] is not None:
        yield from _rows_in(chain, place, dtype)
        return
    for files in zip(*(save.shards for save in chain), strict=True):
        worker, workers = files[0].manifest["worker"], chain[0].manifest["workers"]
        for own, values in _rows_in(files, place, dtype):
            yield worker + workers * own, values
        for file in files:
            file.close()


def _rows_in(chain: Sequence[File], place: int, dtype: tf.DType) -> Iterator[tuple[Any, Tensor]]:
    changes = [file.changes[place] for file in chain]
    first = max(i for i, change in enumerate(changes) if change["ids"] is None)
    for i in range(first, len(chain)):
        # Applied at once, so that each row is rounded once.
        factor = math.prod(change["factor"] for change in changes[i + 1 :])
        for ids, values in _rows(chain[i].reader, str(place), changes[i]["ids"], dtype):
            if factor != 1:
                values = tf.cast(tf.cast(values, COMPUTE_DTYPES[dtype]) * factor, dtype)
            yield ids, values


def _rows(reader: npz.Reader, name: str, ids_name: str | None, dtype: tf.DType) -> Iterator[Any]:
    """Some ids and their rows at a time."""
    ids = None if ids_name is None else reader.read(ids_name)
    for part, values in reader.in_parts(name, dtype):
        yield np.arange(part.start, part.stop) if ids is None else ids[part], values
