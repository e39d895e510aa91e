"""Reads and writes Keras's HDF5 files, large tables a chunk at a time to avoid a second copy."""

from __future__ import annotations

import contextlib
import json
import tempfile
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Array
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import table_of
from tf_sparse_opt.storage import rows

#: The name of an entry that exists only while the others are being written.
_UNFINISHED = "unfinished"
#: The name of the entry that describes the numbered ones, in UTF-8 JSON, with the format's version.
_LAYOUT = "layout"
FORMAT_VERSION = 2


class Store:
    """Wraps the store that Keras hands to `save_own_variables` and `load_own_variables`.

    A store maps names to arrays, its *entries*. With a `prefix`, this object sees only the entries
    whose names begin with it. Indexing gives a large entry as an `h5py.Dataset` that has not been
    read; pass that to `assign` or `read_whole`.
    """

    def __init__(self, store: Any, prefix: str = "") -> None:
        if isinstance(store, Store):
            store, prefix = store._store, store._prefix + prefix
        self._store: Any = store
        self._prefix: str = prefix

    def keys(self) -> list[str]:
        own = (key for key in self._store.keys() if key.startswith(self._prefix))  # noqa: SIM118
        return [key.removeprefix(self._prefix) for key in own]

    @contextlib.contextmanager
    def writing(self) -> Iterator[Store]:
        """A block in which to write entries. Unless it runs to its end, `check_whole` raises."""
        if keras_private.h5_group(self._store) is None:  # Only HDF5 is written in chunks.
            yield self
            return
        self[_UNFINISHED] = np.zeros([], np.uint8)
        yield self
        del keras_private.h5_group(self._store)[self._prefix + _UNFINISHED]

    def check_whole(self) -> None:
        """Raises if the save that wrote the entries was cut short."""
        if _UNFINISHED in self.keys():
            raise ValueError(
                "The file lacks part of a table or of an optimizer's state, because its save was "
                "cut short. Load an earlier file."
            )

    def values(self) -> list[Array | h5py.Dataset]:
        """The entries "0", "1", ..., which hold the variables."""
        return [self[str(i)] for i in range(sum(map(str.isdigit, self.keys())))]

    def layout(self) -> dict[str, Any] | None:
        """The dict that `set_layout` stored, or None if there is none.

        Raises if the save was cut short, or has the format of a later release.
        """
        self.check_whole()
        if _LAYOUT not in self.keys():
            return None
        layout = json.loads(np.asarray(self[_LAYOUT]).tobytes())
        if (version := layout.pop("version")) > FORMAT_VERSION:
            raise ValueError(
                f"The saved state has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade tf_sparse_opt."
            )
        return layout

    def set_layout(self, layout: dict[str, Any]) -> None:
        """Stores a dict that describes the numbered entries, with the format's version."""
        text = json.dumps({"version": FORMAT_VERSION, **layout})
        self[_LAYOUT] = np.frombuffer(text.encode(), np.uint8)

    def __getitem__(self, key: str) -> Array | h5py.Dataset:
        if (group := keras_private.h5_group(self._store)) is not None:
            dataset = keras_private.h5_dataset(group, self._prefix + key)
            if rows.is_large(dataset.shape):
                return dataset
        value = self._store[self._prefix + key]
        return value if _is_unread(value) else np.asarray(value)

    def __setitem__(self, key: str, value: Any) -> None:
        """Stores an array, an unread entry, or a Keras variable that can be read by rows."""
        key, is_variable = self._prefix + key, isinstance(value, keras.Variable)
        by_parts = _is_unread(value) or (is_variable and rows.is_large(value.shape))
        if not by_parts or keras_private.h5_group(self._store) is None:
            self._store[key] = read_whole(value) if _is_unread(value) else value
            return
        self._store[key] = _rows_at(value, slice(0, 1))  # Keras makes the group, and picks a dtype.
        group = keras_private.h5_group(self._store)
        dtype, attributes = group[key].dtype, dict(group[key].attrs)
        del group[key]
        dataset = group.create_dataset(key, tuple(value.shape), dtype)
        dataset.attrs.update(attributes)
        for chunk in rows.chunks(value.shape):
            dataset[chunk] = _rows_at(value, chunk).view(dtype)

    def name(self) -> str | None:
        """The name of the optimizer that wrote the entries, if it is known."""
        return None if self._prefix else keras_private.saved_name(self._store)

    def source(self) -> Hashable:
        """A value that is equal for all layers and optimizers during one load of one file.

        Keras hands them all the same store, so a weak reference to that serves. It is None for a
        plain dict. A key map uses it to tell whether optimizer state came from the same file.
        """
        return None if isinstance(self._store, dict) else weakref.ref(self._store)

    def kept(self) -> dict[str, Any]:
        """All entries, in a form that can still be read after the file is closed."""
        return kept((key, self[key]) for key in self.keys())


def kept(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns entries that outlast their file. Large ones are copied to a temporary file."""
    result, spool = {}, None
    for key, value in entries:
        if rows.is_large(value.shape):
            if spool is None:
                spool = h5py.File(tempfile.TemporaryFile(), "w")  # noqa: SIM115
            if _is_unread(value):
                spool.copy(value, key)
            else:  # HDF5 has no bfloat16, and no slot here has it.
                spool[key] = value.astype(np.float32) if value.dtype.kind == "V" else value
            value = spool[key]
        result[key] = value
    return result


def read_whole(entry: Array | h5py.Dataset) -> Array:
    """The value of an entry as an array, also if it is large and has not been read."""
    return _rows_at(entry, slice(None)) if _is_unread(entry) else np.asarray(entry)


def check_shape(variable: keras.Variable, entry: Array | h5py.Dataset) -> None:
    if entry.shape != tuple(variable.shape):
        raise ValueError(
            f"Variable '{variable.path}' has shape {tuple(variable.shape)}, and {entry.shape} in "
            "the file."
        )


def assign(variable: keras.Variable, entry: Array | h5py.Dataset) -> None:
    """Gives a Keras variable the value of an entry. An unread one goes a chunk at a time."""
    if not _is_unread(entry):
        variable.assign(entry)
        return
    check_shape(variable, entry)
    for pending in table_of(variable).pending_steps():
        pending.flush()  # Training then goes on exactly as after a load in a new process.
    for chunk, ids in rows.in_chunks(entry.shape):
        rows.write(keras_private.tf_variable(variable), ids, _rows_at(entry, chunk))


def _is_unread(value: Any) -> bool:
    """Whether an entry is a large one that still lies in its file."""
    return isinstance(value, h5py.Dataset) and rows.is_large(value.shape)


def _rows_at(value: keras.Variable | h5py.Dataset, chunk: slice) -> Array:
    """Reads a range of rows from a Keras variable or from an HDF5 dataset."""
    if isinstance(value, keras.Variable):
        with tf.device(HOST):
            ids = tf.range(chunk.start, chunk.stop, dtype=tf.int64)
            return rows.read(keras_private.tf_variable(value), ids).numpy()
    is_bfloat16 = value.dtype.kind == "V"  # HDF5 holds it as two bytes.
    return value[chunk].view(tf.bfloat16.as_numpy_dtype) if is_bfloat16 else value[chunk]
