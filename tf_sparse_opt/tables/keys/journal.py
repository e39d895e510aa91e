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
    """The contents of a journal."""

    #: The ids of the marked rows. One may occur more than once.
    marked: Tensor
    #: For each key that has come back with its state: its new row and its old.
    moves: Tensor
    #: For each evicted key: the key, its row and its stamp. `weights` has the values of those rows.
    evicted: Tensor
    weights: Tensor

    def extended(self, **more: Tensor) -> Entries:
        """Returns the entries with more rows appended to the fields that are named."""
        return self._replace(**{name: _joined(getattr(self, name), more[name]) for name in more})


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """Concatenates two tensors, without a copy if the first is empty, as it mostly is."""
    return tf.cond(tf.size(first) > 0, lambda: tf.concat([first, second], 0), lambda: second)


class Journal:
    """Private variables that hold `Entries` from a step's lookups until the step."""

    def __init__(self, width: int, dtype: tf.DType) -> None:
        with tf.init_scope(), tf.device(HOST):
            integers = (tf.zeros(shape, tf.int64) for shape in ([0], [0, 2], [0, 3]))
            self.blank = Entries._make([*integers, tf.zeros([0, width], dtype)])
            self._variables = [PrivateVariable(blank, "journal") for blank in self.blank]
            self._header = PrivateVariable(tf.zeros([len(Header())], tf.int64), "journal")

    def read(self, header: Tensor) -> Entries:
        """Returns the entries, or none if the key map's `header` has changed since `write`."""
        is_current = tf.cast(tf.reduce_all(tf.equal(read(self._header), header)), tf.int32)
        return Entries._make(x[: tf.shape(x)[0] * is_current] for x in map(read, self._variables))

    def clear(self) -> None:
        """Empties the journal, and ties it to a header of zeros, which no key map has."""
        self.write(self._header.blank, self.blank)

    def write(self, header: Tensor, entries: Entries) -> None:
        for variable, value in zip(
            (*self._variables, self._header), (*entries, header), strict=True
        ):
            assign(variable, value)
