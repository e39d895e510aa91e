"""A folder of numbered entries, each of which appears whole and durably, or not at all."""

from __future__ import annotations

import contextlib
import enum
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
_SIGNS_OF_ANOTHER_WRITER = (
    FileExistsError,
    FileNotFoundError,
    tf.errors.AlreadyExistsError,
    tf.errors.NotFoundError,
)


class _Kind(enum.Enum):
    """What a name in a folder stands for."""

    #: A file, or a link to one.
    FILE = enum.auto()
    FOLDER = enum.auto()
    #: It can be read as a folder, but deleting it as one would empty the folder that it leads to.
    LINK_TO_FOLDER = enum.auto()
    OTHER = enum.auto()


class Folder:
    """Its entries are files that are named `prefix`, a number and `.npz`.

    With `counts_folders`, a folder that is named `prefix` and a number is an entry too. Whatever is
    not an entry, a draft or an attachment is a stray, which is never counted, changed or deleted.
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
        #: The suffixes of entries, each with the kinds that such an entry can be.
        self._suffixes = {".npz": {_Kind.FILE}}
        if counts_folders:
            self._suffixes[""] = {_Kind.FOLDER, _Kind.LINK_TO_FOLDER}
        #: The files of the last listing of a store, where asking for a name's kind takes a request.
        self._known_files: set[str] = set()

    def entries(self) -> list[tuple[int, str]]:
        """The number and the suffix of each entry, in rising order."""
        return sorted(self._taken()[0])

    def numbers(self) -> list[int]:
        return sorted({number for number, _ in self.entries()})

    def next_number(self, after: int | None = None) -> int:
        """The number for a new entry: the first above the newest whose name no stray has.

        A writer that knows its own newest entry passes that as `after`. If another writer has
        added an entry since, the number is then that entry's, and `creating` raises.
        """
        entries, strays = self._taken()
        numbers = {number for number, _ in entries}
        number = 1 + (max(numbers, default=0) if after is None else after)
        while number in strays and number not in numbers:
            number += 1
        return number

    def entry(self, number: int, suffix: str = ".npz") -> str:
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
        name = f"{self._prefix}draft-{uuid.uuid4().hex}"
        draft = gfile.join(self.path, name)
        try:
            gfile.makedirs(draft)
            for match in self._subfolders("draft-[0-9a-f]{32}"):
                if match[0] != name:
                    _remove(gfile.join(self.path, match[0]))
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
        for match in self._subfolders(_NUMBER + r"\.([0-9a-f]{32})"):
            if not is_kept(int(match[1]), match[2]):
                _remove(gfile.join(self.path, match[0]))

    def _taken(self) -> tuple[set[tuple[int, str]], set[int]]:
        """Its entries, and the numbers of the strays that have the name of an entry."""
        entries, strays = set[tuple[int, str]](), set[int]()
        for match, kind in self._matches(f"{_NUMBER}({'|'.join(map(re.escape, self._suffixes))})"):
            if kind in self._suffixes[match[2]]:
                entries.add((int(match[1]), match[2]))
            else:
                strays.add(int(match[1]))
        return entries, strays

    def _subfolders(self, pattern: str) -> list[re.Match[str]]:
        return [match for match, kind in self._matches(pattern) if kind is _Kind.FOLDER]

    def _matches(self, pattern: str) -> list[tuple[re.Match[str], _Kind]]:
        """The names that are the prefix and then `pattern`, from one listing."""
        fits = re.compile(re.escape(self._prefix) + pattern).fullmatch
        if self.is_local:  # `gfile.listdir` gives no kinds, and fails on a name that is not UTF-8.
            try:
                with os.scandir(self.path) as items:
                    return [(match, _kind(item)) for item in items if (match := fits(item.name))]
            except (FileNotFoundError, NotADirectoryError):
                return []
        names, found = gfile.listdir(self.path) if gfile.exists(self.path) else [], []
        self._known_files.intersection_update(names)
        for name in names:
            if match := fits(name.rstrip("/")):
                is_file = name in self._known_files or not (
                    name.endswith("/") or gfile.isdir(gfile.join(self.path, name))
                )
                if is_file:
                    self._known_files.add(name)
                found.append((match, _Kind.FILE if is_file else _Kind.FOLDER))
        return found

    def _sync(self, *paths: str | Path) -> None:
        """`gfile` has no such call. An object store has made a file durable once it is closed.

        A folder that cannot be synced is left to the file system. A file is never left to it.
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
    """The paths within a folder of all its files, at any depth."""
    paths = (gfile.join(top, name) for top, _, names in gfile.walk(folder) for name in names)
    # On `ram://`, the listing of a folder "a" has a name that is no file if there is also an "a.b".
    return [path.removeprefix(folder).lstrip("/") for path in paths if gfile.exists(path)]


def size_of(path: str) -> int:
    """The bytes of a file. It is 0 if there is no such file."""
    try:
        return gfile.stat(path).length
    except tf.errors.NotFoundError:
        return 0


def _kind(item: os.DirEntry[str]) -> _Kind:
    if not item.is_symlink():
        return _Kind.FILE if item.is_file() else _Kind.FOLDER if item.is_dir() else _Kind.OTHER
    if os.path.isdir(item):  # Unlike `item.is_dir`, it does not raise for a loop of links.
        return _Kind.LINK_TO_FOLDER
    return _Kind.FILE if os.path.isfile(item) else _Kind.OTHER


def _remove(path: str) -> None:
    with contextlib.suppress(tf.errors.OpError):  # The next writer tries again.
        gfile.rmtree(path)
