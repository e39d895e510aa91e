"""A folder of numbered entries, each of which appears whole and durably, or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

gfile = tf.io.gfile

#: A number above zero, exactly as `Folder.entry` writes it.
_NUMBER = "((?!0{8})[0-9]{8}|[1-9][0-9]{8,})"
#: The schemes of the file systems that rename a folder in one step, as a local one does.
_RENAMES_FOLDERS = ("file://", "hdfs://", "viewfs://")
#: The errors which say that this user or this file system cannot sync a folder at all.
_CANNOT_SYNC = {
    errno.EACCES,
    errno.EBADF,
    errno.EINVAL,
    errno.EISDIR,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EROFS,
}
#: The errors that a writer meets if another has deleted its draft or has taken its number.
_SIGNS_OF_ANOTHER_WRITER = (
    FileExistsError,
    FileNotFoundError,
    tf.errors.AlreadyExistsError,
    tf.errors.NotFoundError,
)


class Folder:
    """A local or remote folder of numbered entries, such as saves.

    - An *entry* is a file whose name is `prefix`, a number and ".npz". With `counts_folders`, a
      folder whose name is `prefix` and a number is an entry too. A link counts as what it leads to.
    - A *draft* is a temporary folder in which an entry is written before it gets its name.
    - An *attachment* is a file that belongs to an entry and lies in a folder beside it.
    - Anything else is a *stray*, which is never counted, changed or deleted.
    """

    def __init__(self, directory: Any, prefix: str = "", counts_folders: bool = False) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"`directory` must be a path. Received: directory={directory!r}")
        if not (path := os.fspath(directory)):
            raise ValueError("`directory` is empty. For the current folder, pass '.'.")
        self.is_local, self._prefix = "://" not in path, prefix
        self.path = os.path.abspath(path) if self.is_local else path.rstrip("/")
        if gfile.exists(self.path) and not gfile.isdir(self.path):
            raise ValueError(f"`directory` must be a folder, and '{self.path}' is a file.")
        self._suffixes = r"\.npz|" if counts_folders else r"\.npz"
        #: The names that are known to be files. In an object store, each question is a request.
        self._known_files: set[str] = set()

    def entries(self) -> list[tuple[int, str]]:
        """Returns the number and the suffix of each entry, in rising order."""
        return sorted(self._entries_and_strays()[0])

    def numbers(self) -> list[int]:
        return sorted({number for number, _ in self.entries()})

    def next_number(self, after: int | None = None) -> int:
        """Returns the number for a new entry: the first above the newest that no stray has taken.

        A writer that knows its own newest entry passes that as `after`. If another writer has
        added an entry since, the number is then that entry's, and `creating` raises.
        """
        entries, strays = self._entries_and_strays()
        numbers = {number for number, _ in entries}
        number = 1 + (max(numbers, default=0) if after is None else after)
        while number in strays and number not in numbers:
            number += 1
        return number

    def entry(self, number: int, suffix: str = ".npz") -> str:
        """Returns the path of an entry, which need not exist. The suffix of a folder is empty."""
        return gfile.join(self.path, f"{self._prefix}{number:08d}{suffix}")

    @contextlib.contextmanager
    def creating(self, entry: str, order: Callable[[str], Any] = str) -> Iterator[str]:
        """Gives a path to write to, which becomes the entry if the block ends without an error.

        A writer makes its own draft, and then deletes all others. That clears up after a kill. And
        of two writers at once, the later deletes the earlier's draft or finds its entry, so no lock
        is needed, which object stores lack.

        An object store cannot rename a folder in one step. There, the files of an entry that is a
        folder appear one by one, sorted by what `order` gives for their paths within it.
        """
        name = f"draft-{uuid.uuid4().hex}"
        draft = gfile.join(self.path, self._prefix + name)
        try:
            gfile.makedirs(draft)
            self._remove_folders("(draft-[0-9a-f]{32})", lambda match: match[1] == name)
            yield (path := gfile.join(draft, "entry"))
            self._sync(*Path(draft).rglob("*"), os.path.dirname(self.path))
            if self.is_local or self.path.startswith(_RENAMES_FOLDERS) or not gfile.isdir(path):
                gfile.rename(path, entry)
            else:
                for file in sorted(files_in(path), key=order):
                    gfile.makedirs(os.path.dirname(target := gfile.join(entry, file)))
                    gfile.rename(gfile.join(path, file), target)
            self._sync(self.path)
        except _SIGNS_OF_ANOTHER_WRITER as error:
            raise RuntimeError(
                f"Another writer has used '{self.path}' meanwhile, so nothing was written. Give "
                "each run a folder of its own."
            ) from error
        finally:
            _remove(draft)

    def attachment(self, number: int, id: str, name: str) -> str:
        """Returns the path of an attachment. `id` tells apart the attempts to write one entry."""
        return gfile.join(self.entry(number, f".{id}"), name)

    @contextlib.contextmanager
    def attaching(self, path: str) -> Iterator[None]:
        """Creates the folder for an attachment that the block writes, and then syncs the file."""
        gfile.makedirs(os.path.dirname(path))
        yield
        self._sync(path, os.path.dirname(path), self.path)

    def drop_attachments(self, is_kept: Callable[[int, str], bool]) -> None:
        """Deletes all attachments but those for whose number and id `is_kept` returns True."""
        pattern = _NUMBER + r"\.([0-9a-f]{32})"
        self._remove_folders(pattern, lambda match: is_kept(int(match[1]), match[2]))

    def _remove_folders(self, pattern: str, is_kept: Callable[[re.Match[str]], bool]) -> None:
        """Deletes the folders whose names match the pattern, unless `is_kept` spares them."""
        for match in self._matches(pattern):
            path = gfile.join(self.path, match[0].rstrip("/"))
            # Deleting a link as a folder would empty the folder that it leads to.
            if not is_kept(match) and self._is_folder(match[0]) and not os.path.islink(path):
                _remove(path)

    def _entries_and_strays(self) -> tuple[set[tuple[int, str]], set[int]]:
        """Returns the entries, and the numbers of the strays that are named like an entry."""
        entries, strays = set[tuple[int, str]](), set[int]()
        for match in self._matches(f"{_NUMBER}({self._suffixes})"):
            name, number, suffix = match[0], int(match[1]), match[2]
            if self._is_file(name) if suffix else self._is_folder(name):
                entries.add((number, suffix))
            else:
                strays.add(number)
        return entries, strays

    def _matches(self, pattern: str) -> list[re.Match[str]]:
        """Lists the names that are the prefix and then `pattern`.

        Some object stores end the name of a folder with a slash.
        """
        if self.is_local:  # `gfile.listdir` fails on a name that is not UTF-8.
            try:
                names = os.listdir(self.path)
            except (FileNotFoundError, NotADirectoryError):
                return []
        else:
            names = gfile.listdir(self.path) if gfile.exists(self.path) else []
            self._known_files.intersection_update(names)
        fits = re.compile(f"{re.escape(self._prefix)}{pattern}/?").fullmatch
        return list(filter(None, map(fits, names)))

    def _is_file(self, name: str) -> bool:
        if self.is_local:
            return os.path.isfile(os.path.join(self.path, name))
        if name not in self._known_files and not self._is_folder(name):
            self._known_files.add(name)
        return name in self._known_files

    def _is_folder(self, name: str) -> bool:
        return name.endswith("/") or gfile.isdir(gfile.join(self.path, name))

    def _sync(self, *paths: str | Path) -> None:
        """Flushes local files and folders to the disk, which `gfile` cannot do.

        An object store has made a file durable once it is closed. Some file systems cannot sync a
        folder, and that is no error. Any failure to sync a file is one.
        """
        for path in paths if self.is_local else ():
            try:
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            except OSError as error:
                if error.errno not in _CANNOT_SYNC or not os.path.isdir(path):
                    raise


def files_in(folder: str) -> list[str]:
    """Returns the relative paths of all files in a folder, at any depth."""
    paths = (gfile.join(top, name) for top, _, names in gfile.walk(folder) for name in names)
    # On `ram://`, the listing of a folder "a" has a name that is no file if there is also an "a.b".
    return [path.removeprefix(folder).lstrip("/") for path in paths if gfile.exists(path)]


def size_of(path: str) -> int:
    """Returns the size of a file in bytes, or 0 if there is no such file."""
    try:
        return gfile.stat(path).length
    except tf.errors.NotFoundError:
        return 0


def _remove(path: str) -> None:
    with contextlib.suppress(tf.errors.OpError):  # The next writer tries again.
        gfile.rmtree(path)
