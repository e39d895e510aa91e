"""Opening a `.keras` file, a ZIP archive, so that its arrays can be read in chunks."""

from __future__ import annotations

import contextlib
import io
import json
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.weight_files import Store
from tf_sparse_opt.storage.rows import CHUNK_ELEMENTS

_WEIGHTS = "model.weights.h5"
#: The errors that `zipfile`, `json` and `gfile` raise for a damaged file.
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OverflowError,
    RuntimeError,
    ValueError,
    tf.errors.InvalidArgumentError,
    tf.errors.OutOfRangeError,
)


class Group(NamedTuple):
    """What one layer or optimizer saved: one `vars` group of the HDF5 file of weights."""

    #: The name of the layer or optimizer. None if the file does not record it.
    name: str | None
    #: The saved arrays, not yet read, by their names in the group, such as "0".
    arrays: dict[str, h5py.Dataset]


class Archive(NamedTuple):
    """An open `.keras` file: the model's config, its saved arrays and its assets."""

    path: str
    config: dict[str, Any]
    #: The group of each layer and optimizer, by the path of attributes on which Keras reached it,
    #: such as "layers/dense". The model's own path is "".
    groups: dict[str, Group]
    #: A temporary folder with the vocabularies and other assets, under the same paths as `groups`.
    assets: str


@contextlib.contextmanager
def opened(path: str) -> Iterator[Archive]:
    """Opens a `.keras` file. Raises `ValueError` if it is damaged, or was saved by Keras 2."""
    if not tf.io.gfile.exists(path):
        raise FileNotFoundError(f"There is no file '{path}'.")
    if tf.io.gfile.isdir(path):
        raise ValueError(f"'{path}' is a folder. Save the model as one file, with `zipped=True`.")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tf.io.gfile.GFile(path, "rb"))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        try:
            members = stack.enter_context(zipfile.ZipFile(file))
            version = json.loads(members.read("metadata.json"))["keras_version"]
            config = json.loads(members.read("config.json"))
            members.extractall(folder, [x for x in members.namelist() if x.startswith("assets/")])
            weights = stack.enter_context(_open_weights(members, file, folder))
        except _SIGNS_OF_DAMAGE as error:
            raise ValueError(
                f"'{path}' is damaged, was cut short, or is no `.keras` file ({error}). Use "
                "another copy of it, or an earlier file."
            ) from error
        if version.startswith("2."):
            raise ValueError(
                f"'{path}' was saved by Keras {version}, and only files of Keras 3 can be read. "
                "Load it in Keras 2, and copy its weights with `get_weights` and `set_weights`."
            )
        groups = _groups(stack.enter_context(h5py.File(weights, "r")))
        yield Archive(path, config, groups, f"{folder}/assets")


def _open_weights(members: zipfile.ZipFile, file: tf.io.gfile.GFile, folder: str) -> io.IOBase:
    """Verifies the checksum of the archive's HDF5 member, and returns it as a seekable file.

    `members` is the archive in `file`. An uncompressed member is read in place. HDF5 needs to seek,
    so a compressed one is unpacked into the temporary `folder`.
    """
    info = members.getinfo(_WEIGHTS)
    if info.compress_type != zipfile.ZIP_STORED:
        return open(members.extract(info, folder), "rb")
    with members.open(info) as member:
        while member.read(
            CHUNK_ELEMENTS
        ):  # `zipfile` compares the CRC when it reaches the member's end.
            pass
    file.seek(info.header_offset)
    # A member's ZIP header ends with the lengths of the two fields between it and the data.
    header = struct.Struct("<26xHH")
    start = info.header_offset + header.size + sum(header.unpack(file.read(header.size)))
    return _Window(file, start, info.file_size)


class _Window(io.RawIOBase):
    """A read-only file that consists of `size` bytes of another file, from `start` on.

    `zipfile` has such objects too, but each of their seeks reads all the bytes that it passes.
    """

    def __init__(self, file: tf.io.gfile.GFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        data = self._file.read(max(min(len(buffer), self._size - self._position), 0))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)


def _groups(weights: h5py.File) -> dict[str, Group]:
    """Returns the file's groups by path. Raises if the saving of one of them was cut short."""
    groups = {}

    def visit(path: str, item: h5py.HLObject) -> None:
        parent, _, last = path.rpartition("/")
        if last == "vars" and isinstance(item, h5py.Group):
            # The entries of a `SplitOptimizer`'s parts have prefixes.
            for prefix in {key[: key.rfind("_") + 1] for key in item}:
                Store(item, prefix).check_whole()
            keys = [key for key in item if item.get(key, getclass=True) is not h5py.Group]
            arrays = {key: keras_private.h5_dataset(item, key) for key in keys}
            groups[parent] = Group(item.attrs.get("name"), arrays)

    weights.visititems(visit)
    return groups
