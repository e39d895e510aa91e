"""The folder to which a publisher writes: numbering, checking and deleting its entries.

An entry is an export or an update. The top level of the folder holds nothing else, since servers
try to load all that they list there. So what a publisher must remember, its *notes*, lies within
each export: a manifest, and an empty file whose name is the highest number that has been used.
"""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.files import npz
from tf_sparse_opt.files.folder import Folder, files_in, size_of
from tf_sparse_opt.serving import server
from tf_sparse_opt.serving.updates import Version

gfile = tf.io.gfile

#: The version of the format. An export of format 1 has no notes, so it gets no further updates.
FORMAT = 2
#: The folder of the notes. TensorFlow and TensorFlow Serving ignore unknown files in
#: `assets.extra`.
_NOTES = "assets.extra/tf_sparse_opt"
_MANIFEST = f"{_NOTES}/export.json"
#: The file of an export's graph. No loader accepts an export that lacks it.
_GRAPH = tf.saved_model.SAVED_MODEL_FILENAME_PB
#: The suffixes that follow the number in the name of an entry.
_UPDATE, _EXPORT = ".npz", ""


class ExportChain(NamedTuple):
    """The newest export of a folder, and all updates that follow it."""

    #: The path of the export, and its version before any update.
    export: str
    version: Version
    #: The path and the size in bytes of each update, oldest first.
    updates: list[tuple[str, int]]


class Catalog:
    """A folder of numbered exports and updates."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._folder = Folder(directory, counts_folders=True)
        #: The highest number used or seen so far, so that none is reused if the folder is emptied.
        self._highest = 0
        #: The sizes of the newest chain's updates by path, to ask an object store only once.
        self._sizes: dict[str, int] = {}

    def chain(self, digest: str) -> ExportChain | None:
        """Returns the chain to which an update can be added, or None if an export is needed.

        An export is needed if there is none, or if the folder's newest entry has been deleted. It
        is also needed if the newest export has another format, digest or number than expected,
        lacks part of a file, or is smaller than its updates together.
        """
        entries = self._folder.entries()
        exports = [number for number, suffix in entries if suffix == _EXPORT]
        if not exports or self._highest_number(entries) > entries[-1][0]:
            return None
        export = self._folder.entry(exports[-1], _EXPORT)
        manifest = _manifest_of(export)
        if (manifest.get("format"), manifest.get("digest")) != (FORMAT, digest):
            return None
        if not _has_all_files(export, manifest):
            return None
        updates = [self._folder.entry(number) for number, _ in entries if number > exports[-1]]
        known = {} if self._folder.is_local else self._sizes
        self._sizes = {path: known.get(path) or size_of(path) for path in updates}
        if sum(self._sizes.values()) > sum(manifest["sizes"].values()):
            return None
        version = Version(uuid.UUID(manifest["export"]), manifest["number"], manifest["id"])
        chain = ExportChain(export, version, list(self._sizes.items()))
        return chain if version.number == exports[-1] else None

    def next_number(self, parent: int | None = None) -> int:
        """Returns the number for a new export, or for an update that follows entry `parent`.

        If another writer has added an entry since `parent`, `adding` raises for this number.
        """
        return self._folder.next_number(parent or self._highest_number(self._folder.entries()))

    def path_of(self, number: int, is_export: bool) -> str:
        return self._folder.entry(number, _EXPORT if is_export else _UPDATE)

    @contextlib.contextmanager
    def adding_export(self, version: Version, digest: str) -> Iterator[str]:
        """Like `adding`, for a block that writes a SavedModel. It then adds the manifest."""
        with self.adding(version.number, _EXPORT) as draft:
            yield draft
            sizes = {name: size_of(gfile.join(draft, name)) for name in files_in(draft)}
            manifest = version._asdict() | {"format": FORMAT, "digest": digest, "sizes": sizes}
            gfile.makedirs(gfile.join(draft, _NOTES))
            with gfile.GFile(gfile.join(draft, _MANIFEST), "w") as file:
                file.write(json.dumps(manifest, default=str))

    def prune(self, max_to_keep: int | None) -> None:
        """Deletes old entries, and exports that have no graph because their writing was cut short.

        The newest `max_to_keep` whole exports stay, with their updates. None keeps them all.
        """
        entries = self._folder.entries()
        exports = self._exports(entries)
        doomed = [path for path in exports if not gfile.exists(gfile.join(path, _GRAPH))]
        if max_to_keep is not None and (whole := list(filter(_is_whole, exports))):
            paths = [self._folder.entry(*entry) for entry in entries]
            doomed += paths[: paths.index(whole[-max_to_keep:][0])]
        for path in dict.fromkeys(doomed):
            with contextlib.suppress(tf.errors.OpError):  # The next call tries again.
                _delete_if_published(path)

    @contextlib.contextmanager
    def adding(self, number: int, suffix: str = _UPDATE) -> Iterator[str]:
        """Yields a draft path to write to, which becomes the entry if the block raises nothing."""
        with self._folder.creating(self._folder.entry(number, suffix), _publishing_order) as draft:
            yield draft
            entries = self._folder.entries()
            if self._highest_number(entries) >= number:
                raise FileExistsError(f"Number {number} has been used.")
            # Note the number before the entry appears. If the process is killed in between, the
            # number looks like that of a deleted entry, and is not used again.
            self._highest = number
            for notes in self._newest_notes(entries):
                earlier = _numbers_in(notes)
                mark = gfile.join(notes, str(number))
                with self._folder.attaching(mark), gfile.GFile(mark, "w") as file:
                    file.write("")
                for each in earlier:
                    gfile.remove(gfile.join(notes, str(each)))

    def _highest_number(self, entries: list[tuple[int, str]]) -> int:
        """Returns the highest number that has been used, even if that entry is gone."""
        noted = (number for notes in self._newest_notes(entries) for number in _numbers_in(notes))
        self._highest = max(self._highest, *noted, *(number for number, _ in entries[-1:]), 0)
        return self._highest

    def _newest_notes(self, entries: list[tuple[int, str]]) -> list[str]:
        """Returns the folders with the notes of the two newest exports.

        One would not do, since users delete the newest export to make their servers roll back.
        """
        notes = (gfile.join(path, _NOTES) for path in self._exports(entries)[-2:])
        return list(filter(gfile.exists, notes))

    def _exports(self, entries: list[tuple[int, str]]) -> list[str]:
        return [self._folder.entry(*entry) for entry in entries if entry[1] == _EXPORT]


def _numbers_in(notes: str) -> list[int]:
    return [int(name) for name in gfile.listdir(notes) if name.isdecimal()]


def _manifest_of(export: str) -> dict[str, Any]:
    """Returns the manifest of an export, or an empty dict if it is missing or is not JSON."""
    try:
        with gfile.GFile(gfile.join(export, _MANIFEST), "rb") as file:
            return json.loads(file.read())
    except (tf.errors.NotFoundError, ValueError):
        return {}


def _has_all_files(export: str, manifest: dict[str, Any]) -> bool:
    """Returns whether each file of an export has the size that the manifest records."""
    return all(size_of(gfile.join(export, name)) == n for name, n in manifest["sizes"].items())


def _is_whole(export: str) -> bool:
    """Returns whether a publisher wrote the export, and a server could still fall back on it."""
    if manifest := _manifest_of(export):
        return _has_all_files(export, manifest)
    return gfile.exists(gfile.join(export, _GRAPH)) and server.takes_updates(export)


def _publishing_order(file: str) -> int:
    """The sort key for moving an export's files into an object store. Deletion goes in reverse.

    The notes come first, since they show that a publisher wrote the folder. The graph comes last,
    since TensorFlow Serving would load a graph without its variables as a model that has none.
    """
    return 0 if file.startswith(_NOTES) else 2 if file == _GRAPH else 1


def _delete_if_published(path: str) -> None:
    """Deletes an entry, unless it is a user's file or folder that is only named like one."""
    if path.endswith(_UPDATE):
        with contextlib.suppress(npz.DamageError):
            with contextlib.closing(npz.Reader(path)) as file:
                file.check(["export", "number", "parent"])
            gfile.remove(path)
    elif not os.path.islink(path) and (
        gfile.exists(gfile.join(path, _NOTES)) or server.takes_updates(path)
    ):
        for name in sorted(files_in(path), key=_publishing_order, reverse=True):
            gfile.remove(gfile.join(path, name))
        gfile.rmtree(path)
