"""The published folder: which of its entries a server can use, their numbers, and their deletion.

Its top level holds only exports and updates, since servers take all that they list there. So what
a publisher must remember lies within each export, in `_NOTES`: a manifest, and an empty file whose
name is the highest number that has been used.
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

#: The format of exports and their updates. Format 1 has no notes, so no publisher goes on from it.
FORMAT = 2
#: TensorFlow and TensorFlow Serving ignore the files in `assets.extra` that they do not know.
_NOTES = "assets.extra/tf_sparse_opt"
_MANIFEST = f"{_NOTES}/export.json"
#: No loader takes an export that lacks this file.
_GRAPH = tf.saved_model.SAVED_MODEL_FILENAME_PB
_UPDATE, _EXPORT = ".npz", ""


class ExportChain(NamedTuple):
    """The newest export, and all updates that follow it."""

    export: str
    version: Version
    #: The path and the bytes of each.
    updates: list[tuple[str, int]]


class Catalog:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._folder = Folder(directory, counts_folders=True)
        #: The highest number that this object has used or seen, which outlasts an emptied folder.
        self._highest = 0
        #: The bytes of the newest chain's updates, by their paths. A store is asked only once.
        self._sizes: dict[str, int] = {}

    def chain(self, digest: str) -> ExportChain | None:
        """What an update can follow, if the export has that digest and outweighs its updates."""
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
        """With a `parent`, adding the entry raises if another writer has added one since that."""
        return self._folder.next_number(parent or self._highest_number(self._folder.entries()))

    def path_of(self, number: int, is_export: bool) -> str:
        return self._folder.entry(number, _EXPORT if is_export else _UPDATE)

    @contextlib.contextmanager
    def adding_export(self, version: Version, digest: str) -> Iterator[str]:
        """Gives the path to which the block writes a SavedModel."""
        with self.adding(version.number, _EXPORT) as draft:
            yield draft
            sizes = {name: size_of(gfile.join(draft, name)) for name in files_in(draft)}
            manifest = version._asdict() | {"format": FORMAT, "digest": digest, "sizes": sizes}
            gfile.makedirs(gfile.join(draft, _NOTES))
            with gfile.GFile(gfile.join(draft, _MANIFEST), "w") as file:
                file.write(json.dumps(manifest, default=str))

    def prune(self, max_to_keep: int | None) -> None:
        """Deletes all but the newest whole exports and their updates, and any without a graph."""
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
        with self._folder.creating(self._folder.entry(number, suffix), _publishing_order) as draft:
            yield draft
            entries = self._folder.entries()
            if self._highest_number(entries) >= number:
                raise FileExistsError(f"Number {number} has been used.")
            # The number is noted first. After a kill, it then counts as an entry that was deleted.
            self._highest = number
            for notes in self._newest_notes(entries):
                earlier = _numbers_in(notes)
                mark = gfile.join(notes, str(number))
                with self._folder.attaching(mark), gfile.GFile(mark, "w") as file:
                    file.write("")
                for each in earlier:
                    gfile.remove(gfile.join(notes, str(each)))

    def _highest_number(self, entries: list[tuple[int, str]]) -> int:
        noted = (number for notes in self._newest_notes(entries) for number in _numbers_in(notes))
        self._highest = max(self._highest, *noted, *(number for number, _ in entries[-1:]), 0)
        return self._highest

    def _newest_notes(self, entries: list[tuple[int, str]]) -> list[str]:
        """Those of two exports, since users delete the newest to make their servers go back."""
        notes = (gfile.join(path, _NOTES) for path in self._exports(entries)[-2:])
        return list(filter(gfile.exists, notes))

    def _exports(self, entries: list[tuple[int, str]]) -> list[str]:
        return [self._folder.entry(*entry) for entry in entries if entry[1] == _EXPORT]


def _numbers_in(notes: str) -> list[int]:
    return [int(name) for name in gfile.listdir(notes) if name.isdecimal()]


def _manifest_of(export: str) -> dict[str, Any]:
    """It is empty if the export has none that can be read."""
    try:
        with gfile.GFile(gfile.join(export, _MANIFEST), "rb") as file:
            return json.loads(file.read())
    except (tf.errors.NotFoundError, ValueError):
        return {}


def _has_all_files(export: str, manifest: dict[str, Any]) -> bool:
    return all(size_of(gfile.join(export, name)) == n for name, n in manifest["sizes"].items())


def _is_whole(export: str) -> bool:
    """Whether a publisher wrote the export, and a server could still fall back on it."""
    if manifest := _manifest_of(export):
        return _has_all_files(export, manifest)
    return gfile.exists(gfile.join(export, _GRAPH)) and server.takes_updates(export)


def _publishing_order(file: str) -> int:
    """The files of an export appear in this order, and are deleted in the reverse.

    The notes show whose export it is. The graph comes last, since TensorFlow Serving takes one
    without variables for a model that has none.
    """
    return 0 if file.startswith(_NOTES) else 2 if file == _GRAPH else 1


def _delete_if_published(path: str) -> None:
    """A user's own file or folder stays, even if its name is a number, such as a date."""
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
