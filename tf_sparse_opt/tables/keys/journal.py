"""`Journal`: what has happened to the rows of a keyed table since the last step.

The step needs the list of marked rows, whose optimizer state it resets. Also, a later lookup of the
same batch may bring back a key that an earlier lookup has evicted. That key then gets another row,
with its old weights at once and its old state in the step, so that it loses nothing.

The journal is not saved, and is valid only while the key map's header is the one that it was
written with. A resumed run finds the marked rows by their stamps instead.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.keys import Header
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable


class Entries(NamedTuple):
    """The columns of a journal, which has an int64 entry for each time that a row was marked."""

    rows: Tensor
    #: If the row's key has come back with its state: the row in which that state lies. Otherwise 0.
    sources: Tensor
    #: If a key was evicted from the row: the place of its weights in the stash of
    #: tables/keys/new_rows.py, counted from 1. Otherwise 0.
    places: Tensor
    #: The key and the stamp that the row had before.
    old_keys: Tensor
    old_stamps: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> Entries:
        return cls(*tf.unstack(matrix, len(cls._fields), axis=1))

    @classmethod
    def of_evicted(cls, matrix: Tensor) -> Entries:
        """The entries of the rows from which a key was evicted."""
        return cls.of(tf.gather_nd(matrix, tf.where(cls.of(matrix).places)))


class Journal:
    """Private variables that hold the entries, as a matrix, from a step's lookups to the step."""

    def __init__(self, header: tf.Variable) -> None:
        self._header = header
        with tf.init_scope(), tf.device(HOST):
            self._matrix = PrivateVariable(tf.zeros([0, len(Entries._fields)], tf.int64), "journal")
            self._valid_for = PrivateVariable(tf.zeros([len(Header())], tf.int64), "journal")

    def read(self) -> Tensor:
        """Returns the entries, or none if the key map's header has changed since `write`."""
        is_same = tf.equal(read(self._valid_for), read(self._header))
        end = tf.where(tf.reduce_all(is_same, keepdims=True), tf.int32.max, 0)
        matrix = tf.strided_slice(read(self._matrix), [0], end)
        matrix.set_shape(self._matrix.shape)
        return matrix

    def write(self, earlier: Tensor, more: Entries) -> None:
        """Stores a matrix of entries and some more, for the header as it is now."""
        assign(self._matrix, tf.concat([earlier, tf.stack(more, 1)], 0))
        assign(self._valid_for, read(self._header))

    def clear(self) -> None:
        assign(self._matrix, self._matrix.blank)
