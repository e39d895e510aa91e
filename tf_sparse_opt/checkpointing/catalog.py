"""What the saves in a folder say about themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.checkpointing.saves import Save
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
    #: The epochs that its `fit` had finished, and the batches of the next. None outside a `fit`.
    epoch: int | None
    batch: int | None
    #: When it was written, as `time.time` gives it.
    time: float


class Record(NamedTuple):
    """The part of a save's manifest that says where it stands in its run. It fits into JSON."""

    number: int
    id: str
    #: The number and the id of each save that it builds on, from the full one on.
    parents: list[list[Any]]
    #: The id that all saves of one run share, in whichever folder. Format 1 has none.
    run_id: str | None = None
    label: str | None = None
    metadata: dict[str, Any] | None = None
    pinned: bool = False
    step: int | None = None
    time_ns: int = 0
    #: Within a `fit`: how far that has come. See `lineage.Progress`.
    fit: dict[str, Any] | None = None
    #: The ids of the saves that a rollback has left behind.
    abandoned: list[str] | None = None
    #: The ids of the saves that the latest `fit` started from.
    starts: list[str] | None = None
    max_to_keep: int | None = 2

    def info(self) -> SaveInfo:
        epoch, batch = ((self.fit or {}).get(key) for key in ("epoch", "batch"))
        about = self.label, self.metadata or {}, self.pinned
        return SaveInfo(self.number, *about, self.step, epoch, batch, self.time_ns / 1e9)


def folder_of_saves(directory: Any) -> Folder:
    return Folder(directory, "save-")


def record_of(folder: Folder, number: int) -> Record | None:
    """None if the save's manifest is damaged."""
    with contextlib.suppress(DamageError), contextlib.closing(Save(folder, number)) as save:
        if save.manifest["format"] == 1:
            return _of_format_1(save, number)
        return Record(*(save.manifest[key] for key in Record._fields))
    return None


def newest_first(folder: Folder, numbers: list[int]) -> Iterator[Record]:
    """The records of those saves that can be read. Each is read only when it is asked for."""
    return filter(None, (record_of(folder, number) for number in reversed(numbers)))


def _of_format_1(save: Save, number: int) -> Record:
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
