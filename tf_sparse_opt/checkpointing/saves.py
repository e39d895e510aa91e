"""Writing and reading the files of one save. See "File formats" in docs/architecture.md.

The chief writes the main file. If tables are sharded over workers, each worker writes its shares of
those tables to a shard file. The `changes` in a file's manifest have an item for each variable of
the run, which is None if the variable is in another file.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import HOST, Array, Tensor
from tf_sparse_opt.files import npz
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import compute_dtype_of
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.tables.changes import Change, is_tracked
from tf_sparse_opt.tables.table import Table

FORMAT_VERSION = 2
_MANIFEST = "manifest.json"


def shard_path(folder: Folder, number: int, id: str, worker: int) -> str:
    return folder.attachment(number, id, f"worker-{worker}.npz")


def size_of(variables: Sequence[tf.Variable], changes: Sequence[Change]) -> int:
    """Returns how many bytes of rows and ids `write` would store for these changes."""
    ids = {id(change.ids): change.ids.nbytes for change in changes if change.ids is not None}
    pairs = zip(variables, changes, strict=True)
    return sum(ids.values()) + sum(math.prod(c.shape(v)) * v.dtype.size for v, c in pairs)


def write(
    path: str,
    manifest: dict[str, Any],
    variables: Sequence[tf.Variable],
    changes: Sequence[Change | None],
) -> None:
    """Writes one file, with the changed rows of each variable whose change is not None."""
    # A table and its slots share one array of ids. This has the name of each array, by its `id`.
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
    """An open main file or shard file. Only its manifest has been checked for damage."""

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
        """Reads every array, and raises `DamageError` if one is missing or damaged."""
        held = {place: change for place, change in enumerate(self.changes) if change}
        ids = {change["ids"] for change in held.values()} - {None}
        self.reader.check([*map(str, held), *sorted(ids)])


class Save(File):
    """The main file of a save, together with the shard files that `open_shards` has opened."""

    def __init__(self, folder: Folder, number: int) -> None:
        super().__init__(folder.entry(number))
        self._folder, self._number = folder, number
        self.shards: list[File] = []
        if (own := self.manifest.get("number", number)) != number:
            self.close()
            raise npz.DamageError(f"'{self.reader.path}' is save {own} under another name")

    def has_layout(self, targets: Mapping[int, tf.Variable], workers: Workers) -> bool:
        """Whether each of `targets` is divided among the workers as its saved variable was."""
        spanning = list(map(spans_workers, targets.values()))
        same_count = self.manifest.get("workers") == workers.count or not any(spanning)
        return same_count and [self.changes[place] is None for place in targets] == spanning

    def open_shards(self, only: int | None) -> None:
        """Opens the shard file of the worker with the index `only`. None stands for all workers."""
        for worker in range(self.manifest.get("workers", 0)) if only is None else [only]:
            file = File(shard_path(self._folder, self._number, self.manifest["id"], worker))
            file.close()  # A chain may have thousands of shard files. A read opens the file again.
            if (file.manifest["id"], file.manifest.get("worker")) != (self.manifest["id"], worker):
                raise npz.DamageError(f"'{file.reader.path}' belongs to another save or worker")
            self.shards.append(file)

    def check(self) -> None:
        super().check()
        for file in self.shards:
            file.check()
            file.close()


def load(chain: Sequence[Save], targets: Mapping[int, tf.Variable]) -> None:
    """Writes the state at the end of a checked chain into `targets`, which are keyed by place."""
    # No optimizer may go on deferring a table whose rows and slots are about to be replaced.
    for variable in targets.values():
        for pending in Table.of(variable).pending_steps():
            pending.set_deferring_optimizer(None)
    for place, variable in targets.items():
        if chain[-1].changes[place] is not None and not is_tracked(variable):
            variable.assign(read(chain, place, variable.dtype))
            continue
        with tf.device(HOST):
            for ids, values in rows_of(chain, place, variable.dtype):
                rows.write(variable, tf.constant(ids, tf.int64), values)


def read(chain: Sequence[Save], place: int, dtype: tf.DType) -> Array:
    """Returns the value of a variable that is so small that every save holds all of it."""
    return chain[-1].reader.read(str(place)).view(dtype.as_numpy_dtype)


def rows_of(chain: Sequence[Save], place: int, dtype: tf.DType) -> Iterator[tuple[Array, Tensor]]:
    """Yields a variable's ids and rows in chunks. If an id is repeated, its last row counts."""
    if chain[-1].changes[place] is not None:
        yield from _rows_in(chain, place, dtype)
        return
    for files in zip(*(save.shards for save in chain), strict=True):
        worker, workers = files[0].manifest["worker"], chain[0].manifest["workers"]
        for own, values in _rows_in(files, place, dtype):
            yield worker + workers * own, values
        for file in files:
            file.close()


def _rows_in(chain: Sequence[File], place: int, dtype: tf.DType) -> Iterator[tuple[Array, Tensor]]:
    """Does the work of `rows_of` for the main files of a chain, or for one worker's shard files."""
    changes = [file.changes[place] for file in chain]
    last_whole = max(i for i, change in enumerate(changes) if change["ids"] is None)
    for i in range(last_whole, len(chain)):
        reader, ids_name = chain[i].reader, changes[i]["ids"]
        ids = None if ids_name is None else reader.read(ids_name)
        # The decay of all later saves is applied as one factor, so that each row is rounded once.
        factor = math.prod(change["factor"] for change in changes[i + 1 :])
        for chunk, values in reader.in_chunks(str(place), dtype):
            if factor != 1:
                values = tf.cast(tf.cast(values, compute_dtype_of(dtype)) * factor, dtype)
            yield np.arange(chunk.start, chunk.stop) if ids is None else ids[chunk], values
