"""Large tables go to and from Keras's HDF5 files in parts, so that no second copy is made."""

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

from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import table_of
from tf_sparse_opt.storage import rows

#: The entry that is there only while the others are being written.
_UNFINISHED = "unfinished"
#: The entry that says what the numbered ones hold, in UTF-8 JSON, with the format's version.
_LAYOUT = "layout"
FORMAT_VERSION = 2


class Store:
    """Keras's store for one layer or optimizer, or the entries in it that have a prefix.

    A large entry is got as an `h5py.Dataset` that has not been read, for `assign`.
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
        """Unless the block runs to its end, `check_whole` raises for these entries."""
        if keras_private.h5_group(self._store) is None:  # Then no entry is written in parts.
            yield self
            return
        self[_UNFINISHED] = np.zeros([], np.uint8)
        yield self
        del keras_private.h5_group(self._store)[self._prefix + _UNFINISHED]

    def check_whole(self) -> None:
        if _UNFINISHED in self.keys():
            raise ValueError(
                "The file lacks part of a table or of an optimizer's state, because its save was "
                "cut short. Load an earlier file."
            )

    def values(self) -> list[Any]:
        """The entries "0", "1", ..., which hold the variables."""
        return [self[str(i)] for i in range(sum(map(str.isdigit, self.keys())))]

    def layout(self) -> dict[str, Any] | None:
        """What `set_layout` was given, if it was called. Raises if the entries cannot be read."""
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
        text = json.dumps({"version": FORMAT_VERSION, **layout})
        self[_LAYOUT] = np.frombuffer(text.encode(), np.uint8)

    def __getitem__(self, key: str) -> Any:
        if (group := keras_private.h5_group(self._store)) is not None:
            dataset = keras_private.h5_dataset(group, self._prefix + key)
            if rows.is_large(dataset.shape):
                return dataset
        value = self._store[self._prefix + key]
        return value if _is_unread(value) else np.asarray(value)

    def __setitem__(self, key: str, value: Any) -> None:
        """Takes arrays, what `__getitem__` gave, and Keras variables that are used by rows."""
        key, is_variable = self._prefix + key, isinstance(value, keras.Variable)
        by_parts = _is_unread(value) or (is_variable and rows.is_large(value.shape))
        if not by_parts or keras_private.h5_group(self._store) is None:
            self._store[key] = _rows_at(value, slice(None)) if _is_unread(value) else value
            return
        self._store[key] = _rows_at(value, slice(0, 1))  # Keras makes the group, and picks a dtype.
        group = keras_private.h5_group(self._store)
        dtype, attributes = group[key].dtype, dict(group[key].attrs)
        del group[key]
        dataset = group.create_dataset(key, tuple(value.shape), dtype)
        dataset.attrs.update(attributes)
        for part in rows.parts(value.shape):
            dataset[part] = _rows_at(value, part).view(dtype)

    def name(self) -> str | None:
        """The name of the optimizer that wrote the entries, if it is known."""
        return None if self._prefix else keras_private.saved_name(self._store)

    def source(self) -> Hashable:
        """What stands for this reading of the file: Keras hands every object the same store."""
        return None if isinstance(self._store, dict) else weakref.ref(self._store)

    def kept(self) -> dict[str, Any]:
        return kept((key, self[key]) for key in self.keys())


def kept(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The entries, for after their file is closed. Large ones wait in a temporary file."""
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


def read_whole(entry: Any) -> np.ndarray[Any, Any]:
    return _rows_at(entry, slice(None)) if _is_unread(entry) else np.asarray(entry)


def assign(variable: Any, entry: Any) -> None:
    """Gives a Keras variable that is used by rows the value of an entry."""
    if not _is_unread(entry):
        variable.assign(entry)
        return
    if entry.shape != tuple(variable.shape):
        raise ValueError(
            f"Variable '{variable.path}' has shape {tuple(variable.shape)}, and {entry.shape} in "
            "the file."
        )
    for pending in table_of(variable).pending_steps():
        pending.flush()  # So that the run goes on as one in a new process would.
    for part, ids in rows.in_parts(entry.shape):
        rows.write(keras_private.tf_variable(variable), ids, _rows_at(entry, part))


def _is_unread(value: Any) -> bool:
    return isinstance(value, h5py.Dataset) and rows.is_large(value.shape)


def _rows_at(value: Any, part: slice) -> np.ndarray[Any, Any]:
    if isinstance(value, keras.Variable):
        with tf.device(HOST):
            ids = tf.range(part.start, part.stop, dtype=tf.int64)
            return rows.read(keras_private.tf_variable(value), ids).numpy()
    is_bfloat16 = value.dtype.kind == "V"  # HDF5 holds it as two bytes.
    return value[part].view(tf.bfloat16.as_numpy_dtype) if is_bfloat16 else value[part]
