"""NumPy's `.npz` format, written and read in chunks of rows. Each member has a CRC-32."""

from __future__ import annotations

import contextlib
import io
import math
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import tensorflow as tf
from numpy.lib import format as npy

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.rows import CHUNK_ELEMENTS, chunks

#: The errors from reading a damaged or missing file. Other errors of the file system, such as a
#: lost connection, say nothing about the file.
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    KeyError,
    OverflowError,
    RuntimeError,
    ValueError,
    tf.errors.DataLossError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
)


class DamageError(ValueError):
    """A file is missing, or is not as it was written."""


def stored_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype in files. A float that NumPy lacks is stored as an unsigned integer."""
    is_foreign = dtype == tf.bfloat16 or (dtype.size == 1 and dtype.is_floating)
    return tf.as_dtype(f"uint{8 * dtype.size}") if is_foreign else dtype


class _Stream(io.RawIOBase):
    """Wraps a `GFile` that is being written, so that `zipfile` sees that it cannot seek."""

    def __init__(self, file: tf.io.gfile.GFile) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        self._file.write(data := bytes(data))
        return len(data)


class Writer:
    """Adds members to a new `.npz` file. `writing` creates one."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def add_bytes(self, name: str, data: bytes) -> None:
        self._archive.writestr(name, data)

    def add(self, name: str, shape: Sequence[int], dtype: tf.DType, rows: Iterable[Any]) -> None:
        """Adds the array `name`. `rows` gives its rows in order, in chunks of any size."""
        descr = npy.dtype_to_descr(np.dtype(stored_dtype(dtype).as_numpy_dtype))
        header = {"descr": descr, "fortran_order": False, "shape": tuple(map(int, shape))}
        with self._archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            npy.write_array_header_1_0(member, header)
            for part in rows:
                member.write(np.asarray(part).tobytes())


@contextlib.contextmanager
def writing(path: str) -> Iterator[Writer]:
    """Creates a file, which is a valid archive only if the block ends without an error."""
    with tf.io.gfile.GFile(path, "wb") as file:
        archive = zipfile.ZipFile(_Stream(file), "w")
        try:
            yield Writer(archive)
            archive.close()
        finally:
            archive.fp = None  # After an error, closing the archive would raise another error.


class Reader:
    """Reads a `.npz` file. It keeps the file open, so that it can go on if the file is deleted."""

    def __init__(self, path: str) -> None:
        self.path, self._file = path, tf.io.gfile.GFile(path, "rb")
        with self.noting_damage():
            self._archive = zipfile.ZipFile(self._file)

    def close(self) -> None:
        self._file.close()

    def read_bytes(self, name: str) -> bytes:
        with self.noting_damage(), self._open(name) as member:
            return member.read()

    def check(self, names: Iterable[str]) -> None:
        """Raises `DamageError` unless the named arrays exist and match their checksums."""
        for name in names:
            with self.noting_damage(), self._open(f"{name}.npy") as member:
                while member.read(4 * CHUNK_ELEMENTS):
                    pass

    def read(self, name: str) -> Any:
        """Returns a whole array, in the dtype in which it is stored."""
        with self._open(f"{name}.npy") as member:
            return npy.read_array(member, allow_pickle=False)

    def in_chunks(self, name: str, dtype: tf.DType) -> Iterator[tuple[slice, Tensor]]:
        """Yields an array in chunks: the range of the rows of each, and their values."""
        with self._open(f"{name}.npy") as member:
            npy.read_magic(member)
            shape = npy.read_array_header_1_0(member)[0]
            for chunk in chunks(shape):
                own = (chunk.stop - chunk.start, *shape[1:])
                data = member.read(math.prod(own) * dtype.size)
                yield chunk, tf.constant(np.frombuffer(data, dtype.as_numpy_dtype).reshape(own))

    def _open(self, name: str) -> IO[bytes]:
        if self._archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise zipfile.BadZipFile(f"'{name}' claims to be compressed")
        return self._archive.open(name)

    @contextlib.contextmanager
    def noting_damage(self) -> Iterator[None]:
        """Turns any error in the block that is a sign of damage into a `DamageError`."""
        try:
            yield
        except _SIGNS_OF_DAMAGE as error:
            cause = "missing" if isinstance(error, tf.errors.NotFoundError) else "damaged"
            raise DamageError(f"'{self.path}' is {cause} ({str(error)[:200]})") from error
