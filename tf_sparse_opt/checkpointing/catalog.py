"""Listing the saves in a folder, from their manifests alone."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.checkpointing.saves import Save
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.files.npz import DamageError
from tf_sparse_opt.state.description import CALLS


class SaveInfo(NamedTuple):
    """One save, as `CheckpointManager.saves` lists it."""

    number: int
    label: str | None
    metadata: dict[str, Any]
    pinned: bool
    #: The optimizer's `iterations`. None if the model had no optimizer.
    step: int | None
    #: The number of epochs that `fit` had finished, and of finished batches in the next epoch.
    #: Both are None for a save from outside a `fit`, or from its end.
    epoch: int | None
    batch: int | None
    #: When the save was written, as `time.time` gives it.
    time: float


class Record(NamedTuple):
    """The fields of a save's manifest that say where the save stands in its run.

    A record fits into JSON, so workers can send it to each other. It then arrives as a list.
    """

    number: int
    #: A random string. It tells the save from any other that had the same number.
    id: str
    #: The number and the id of each save that this one builds on, oldest first. A full save has
    #: no parents.
    parents: list[list[Any]]
    #: The id that all saves of one run share, in whichever folder. Format 1 has none.
    run_id: str | None = None
    label: str | None = None
    metadata: dict[str, Any] | None = None
    pinned: bool = False
    step: int | None = None
    time_ns: int = 0
    #: For a save from within a `fit`, the fields of its `lineage.Progress`.
    fit: dict[str, Any] | None = None
    #: The ids of the saves that a rollback has left behind.
    abandoned: list[str] | None = None
    #: The ids of the saves that the latest `fit` started from.
    starts: list[str] | None = None
    max_to_keep: int | None = 2

    def info(self) -> SaveInfo:
        """Returns the fields that users see."""
        epoch, batch = ((self.fit or {}).get(key) for key in ("epoch", "batch"))
        about = self.label, self.metadata or {}, self.pinned
        return SaveInfo(self.number, *about, self.step, epoch, batch, self.time_ns / 1e9)


def folder_of_saves(directory: Any) -> Folder:
    return Folder(directory, "save-")


def record_of(folder: Folder, number: int) -> Record | None:
    """Reads the record of a save. Returns None if the file is missing or its manifest damaged."""
    with contextlib.suppress(DamageError), contextlib.closing(Save(folder, number)) as save:
        if save.manifest["format"] == 1:
            return _of_format_1(save, number)
        return Record(*(save.manifest[key] for key in Record._fields))
    return None


def newest_first(folder: Folder, numbers: list[int]) -> Iterator[Record]:
    """Yields the records of the saves with the given rising numbers, and skips unreadable ones."""
    return filter(None, (record_of(folder, number) for number in reversed(numbers)))


def newest(folder: Folder, workers: Workers, skipped: Collection[str] = ()) -> Record | None:
    """Returns the newest readable save whose id is not in `skipped`, as the chief finds it."""

    def look() -> Record | None:
        records = newest_first(folder, folder.numbers())
        return next((record for record in records if record.id not in skipped), None)

    found = workers.together("list the saves", look)[0]
    return found and Record(*found)


def _of_format_1(save: Save, number: int) -> Record:
    """Makes a record for a save of format 1, whose manifest has neither the step nor the time."""
    manifest, step = save.manifest, None
    if optimizer := manifest["run"]["optimizer"]:
        variables = enumerate(optimizer["variables"], len(manifest["run"]["model"]))
        places = [place for place, each in variables if each["path"].endswith(f"/{CALLS}")]
        save.reader.check(map(str, places))
        step = max((int(save.reader.read(str(place))) for place in places), default=None)
    fit: dict[str, Any] = {"label": None, "epoch": manifest["epoch"], "batch": None, "rates": []}
    return Record(
        number,
        manifest["id"],
        manifest["parents"],
        step=step,
        time_ns=tf.io.gfile.stat(save.reader.path).mtime_nsec,
        fit=None if manifest["epoch"] is None else fit,
    )
