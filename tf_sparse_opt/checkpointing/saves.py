"""The files of one save: see "File formats" in docs/architecture.md.

The chief writes the main file. If tables span workers, each worker writes its shares of those to a
shard file. A file's manifest has no change for a variable that the file does not hold.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.files import npz
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import COMPUTE_DTYPES
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.storage.variables import HOST
from tf_sparse_opt.storage.workers import Workers
from tf_sparse_opt.tables.changes import Change, is_tracked
from tf_sparse_opt.tables.table import Table

FORMAT_VERSION = 1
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

    def has_layout(self, variables: Sequence[tf.Variable], workers: Workers) -> bool:
        """Whether its first variables were shared out among workers as these are."""
        spanning = list(map(spans_workers, variables))
        same_count = self.manifest.get("workers") == workers.count or not any(spanning)
        return same_count and [c is None for c in self.changes[: len(spanning)]] == spanning

    def open_shards(self, variables: Sequence[tf.Variable], workers: Workers) -> None:
        needed: Sequence[int] = range(self.manifest.get("workers", 0))
        if needed and self.has_layout(variables, workers):
            needed = [workers.index]
        for worker in needed:
            file = File(shard_path(self._folder, self._number, self.manifest["id"], worker))
            file.reader.close()  # There may be thousands in a chain. A read opens it again.
            if (file.manifest["id"], file.manifest.get("worker")) != (self.manifest["id"], worker):
                raise npz.DamageError(f"'{file.reader.path}' belongs to another save or worker")
            self.shards.append(file)

    def check(self) -> None:
        super().check()
        for file in self.shards:
            file.check()
            file.reader.close()


def load(chain: Sequence[Save], variables: Sequence[tf.Variable]) -> None:
    """Writes the state at the end of a full save and its increments, which have been checked."""
    for variable in variables:
        for pending in Table.of(variable).pending_steps():
            pending.set_owner(None)
    _load_files(chain, variables, 0, 1)
    for files in zip(*(save.shards for save in chain), strict=True):
        _load_files(files, variables, files[0].manifest["worker"], chain[0].manifest["workers"])
        for file in files:
            file.reader.close()


def _load_files(
    chain: Sequence[File], variables: Sequence[tf.Variable], worker: int, workers: int
) -> None:
    """They hold the shares that this one of so many workers had."""
    for place, variable in enumerate(variables):
        changes, name = [file.changes[place] for file in chain], str(place)
        if changes[0] is None:
            continue
        if workers == 1 and not is_tracked(variable):
            variable.assign(chain[-1].reader.read(name).view(variable.dtype.as_numpy_dtype))
            continue
        first = max(i for i, change in enumerate(changes) if change["ids"] is None)
        for i in range(first, len(chain)):
            # Applied at once, so that each row is rounded once.
            factor = math.prod(change["factor"] for change in changes[i + 1 :])
            with tf.device(HOST):
                for own, values in _rows(chain[i].reader, name, changes[i]["ids"], variable.dtype):
                    if factor != 1:
                        values = tf.cast(values, COMPUTE_DTYPES[variable.dtype]) * factor
                    rows.write(variable, tf.constant(worker + workers * own, tf.int64), values)


def _rows(reader: npz.Reader, name: str, ids_name: str | None, dtype: tf.DType) -> Iterator[Any]:
    """Some ids and their rows at a time."""
    ids = None if ids_name is None else reader.read(ids_name)
    for part, values in reader.in_parts(name, dtype):
        yield np.arange(part.start, part.stop) if ids is None else ids[part], values
