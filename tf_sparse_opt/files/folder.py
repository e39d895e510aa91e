"""A folder of numbered entries, each of which appears whole and durably, or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

gfile = tf.io.gfile


class Folder:
    """Its entries are named `prefix`, a number and perhaps `.npz`. It touches no others."""

    def __init__(self, directory: Any, prefix: str = "") -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"`directory` must be a path. Received: directory={directory!r}")
        if not (path := os.fspath(directory)):
            raise ValueError("`directory` is empty. For the current folder, pass '.'.")
        self._is_local, self._prefix = "://" not in path, prefix
        self.path = os.path.abspath(path) if self._is_local else path.rstrip("/")
        if gfile.exists(self.path) and not gfile.isdir(self.path):
            raise ValueError(f"`directory` must be a folder, and '{self.path}' is a file.")

    def numbers(self) -> list[int]:
        """Those of its entries, in rising order."""
        return sorted({int(match[1]) for match in self._matches(r"(\d+)(\.npz)?")})

    def newest(self) -> int:
        return max(self.numbers(), default=0)

    def entry(self, number: int, suffix: str = ".npz") -> str:
        return gfile.join(self.path, f"{self._prefix}{number:08d}{suffix}")

    @contextlib.contextmanager
    def creating(self, entry: str) -> Iterator[str]:
        """Gives a path to write to, which becomes the entry if the block ends without an error.

        A writer makes its own draft, and then deletes all others. That clears up after a kill. And
        of two writers at once, the later deletes the earlier's draft or finds its entry, so no lock
        is needed, which object stores lack.
        """
        name = f"{self._prefix}draft-{uuid.uuid4().hex}"
        draft = gfile.join(self.path, name)
        try:
            gfile.makedirs(draft)
            for match in self._matches("draft-[0-9a-f]{32}"):
                if match[0].rstrip("/") != name:
                    _remove(gfile.join(self.path, match[0]))
            yield (path := gfile.join(draft, "entry"))
            self._sync(*Path(draft).rglob("*"))
            gfile.rename(path, entry)
            self._sync(self.path, os.path.dirname(self.path))
        except (tf.errors.AlreadyExistsError, tf.errors.NotFoundError, FileNotFoundError) as error:
            raise RuntimeError(
                f"Another writer has used '{self.path}' meanwhile, so nothing was written. Give "
                "each run a folder of its own."
            ) from error
        finally:
            _remove(draft)

    def attachment(self, number: int, id: str, name: str) -> str:
        """The path of a file that belongs to one attempt at an entry, and is written before it."""
        return gfile.join(self.entry(number, f".{id}"), name)

    @contextlib.contextmanager
    def attaching(self, path: str) -> Iterator[None]:
        """The block writes an attachment, which is durable once it ends."""
        gfile.makedirs(os.path.dirname(path))
        yield
        self._sync(path, os.path.dirname(path), self.path)

    def drop_attachments(self, is_kept: Callable[[int, str], bool]) -> None:
        """`is_kept` takes the number of an entry and the id of an attempt."""
        for match in self._matches(r"(\d+)\.([0-9a-f]{32})"):
            if not is_kept(int(match[1]), match[2]):
                _remove(gfile.join(self.path, match[0]))

    def _matches(self, pattern: str) -> list[re.Match[str]]:
        names = gfile.listdir(self.path) if gfile.exists(self.path) else []
        matches = (re.fullmatch(f"{self._prefix}{pattern}/?", name) for name in names)
        return [match for match in matches if match]

    def _sync(self, *paths: str | Path) -> None:
        """`gfile` has no such call. An object store has made a file durable once it is closed."""
        for path in paths if self._is_local else ():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _remove(path: str) -> None:
    with contextlib.suppress(tf.errors.OpError):  # The next writer tries again.
        gfile.rmtree(path)
