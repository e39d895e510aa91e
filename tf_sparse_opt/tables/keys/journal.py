"""What has happened to a map's rows since the last step.

The step needs the marked rows, whose state it resets. And a later lookup of the same batch may
bring a key that an earlier one has evicted. That key then gets another row, with its old weights
at once and its old state in the step, so that it has lost nothing.

None of this is saved, and it counts only while the map's header is the one that it was written
with. The marks in the stamps say what a resumed run must reset.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.keys import Header
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable


class Entries(NamedTuple):
    #: A row may come more than once.
    marked: Tensor
    #: For each key that has come back with its state: its new row and its old.
    moves: Tensor
    #: For each key that was evicted: the key, its row and its stamp; and its weights.
    evicted: Tensor
    weights: Tensor

    def extended(self, **more: Tensor) -> Entries:
        return self._replace(**{name: _joined(getattr(self, name), more[name]) for name in more})


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """In the first lookup of a step there is nothing to join, and so no need for a copy."""
    return tf.cond(tf.size(first) > 0, lambda: tf.concat([first, second], 0), lambda: second)


class Journal:
    def __init__(self, width: int, dtype: tf.DType) -> None:
        with tf.init_scope(), tf.device(HOST):
            integers = (tf.zeros(shape, tf.int64) for shape in ([0], [0, 2], [0, 3]))
            self.blank = Entries._make([*integers, tf.zeros([0, width], dtype)])
            self._variables = [PrivateVariable(blank, "journal") for blank in self.blank]
            self._header = PrivateVariable(tf.zeros([len(Header())], tf.int64), "journal")

    def read(self, header: Tensor) -> Entries:
        is_current = tf.cast(tf.reduce_all(tf.equal(read(self._header), header)), tf.int32)
        return Entries._make(x[: tf.shape(x)[0] * is_current] for x in map(read, self._variables))

    def clear(self) -> None:
        """No map has a header of zeros."""
        self.write(self._header.blank, self.blank)

    def write(self, header: Tensor, entries: Entries) -> None:
        for variable, value in zip(
            (*self._variables, self._header), (*entries, header), strict=True
        ):
            assign(variable, value)
