"""Finding the newest chain of saves that is sound on every worker, and deleting old ones."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.checkpointing.saves import Save
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.files.npz import DamageError
from tf_sparse_opt.storage.workers import Workers


class Checker:
    """Checks each file once, however many chains it is in."""

    def __init__(self, folder: Folder, workers: Workers) -> None:
        self._folder, self._workers = folder, workers
        self._verdicts: dict[int, DamageError | None] = {}

    def damaged(self) -> list[int]:
        return [number for number, verdict in self._verdicts.items() if verdict]

    def chain(
        self, number: int, files: contextlib.ExitStack, variables: Sequence[tf.Variable]
    ) -> dict[int, Save]:
        """A save after its parents, as far as this worker needs them for these variables."""
        last, chain = _open(self._folder, number, files), {}
        for own, id in [*last.manifest["parents"], (number, last.manifest["id"])]:
            chain[own] = save = last if own == number else _open(self._folder, own, files)
            if save.manifest["id"] != id:
                raise DamageError(
                    f"'{save.reader.path}' is not the file that save {number} builds on"
                )
            try:
                save.open_shards(variables, self._workers)
                if own not in self._verdicts:
                    save.check()
            except DamageError as fault:
                self._verdicts[own] = fault
            if (verdict := self._verdicts.setdefault(own, None)) is not None:
                raise verdict
        return chain


def manifest_of(folder: Folder, number: int) -> dict[str, Any]:
    """Empty if it is damaged."""
    with contextlib.suppress(DamageError), contextlib.ExitStack() as files:
        return _open(folder, number, files).manifest
    return {}


def delete_old(folder: Folder, kept: int, damaged: set[int]) -> None:
    """Keeps so many full saves that are not known to be damaged, each with its increments."""
    # The newest go first, so that an increment never outlasts a parent.
    manifests = {number: manifest_of(folder, number) for number in reversed(folder.numbers())}
    fulls = [n for n, m in manifests.items() if m.get("parents") == [] and n not in damaged]
    if len(fulls) >= kept:
        for number, manifest in manifests.items():
            base = manifest["parents"][0][0] if manifest.get("parents") else number
            if base < fulls[kept - 1]:
                tf.io.gfile.remove(folder.entry(number))


def _open(folder: Folder, number: int, files: contextlib.ExitStack) -> Save:
    save = Save(folder, number)
    files.callback(save.reader.close)
    return save
