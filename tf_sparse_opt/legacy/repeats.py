"""Repeated indices in a subclass's `_resource_apply_sparse`.

Keras 2 gives that hook each row once. Here the hook gets the indices as they came, with a row's
summed gradient at its first occurrence and zeros at its repeats. This module keeps the hook from
updating a row once for each repeat: it drops the repeats where it can, and raises otherwise.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private

#: The endings of the names of scatter ops for which an entry of zeros changes nothing.
_ADDITIONS = ("ScatterAdd", "ScatterSub", "ScatterNdAdd", "ScatterNdSub")


@dataclass(eq=False)
class Repeats:
    """The indices that one call of the hook was given, and which of them are repeats."""

    #: The name of the optimizer's class, for the error message.
    class_name: str
    indices: Tensor
    #: For each entry of `indices`, whether it is the first occurrence of its index.
    is_first: Tensor
    _is_watching: bool = True

    def watched(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a scatter into a variable raises if it counts a repeat."""
        return tf_private.watching_ops(self._check_op)

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Suspends `watched`, for the package's own writes, which handle repeats themselves."""
        self._is_watching = False
        try:
            yield
        finally:
            self._is_watching = True

    def without_repeats(self, values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values and indices that the hook passes on, so that no repeat counts.

        If these are the very indices that the hook was given, the repeats are dropped. Any other
        indices come back unchanged, and raise if one of them has two nonzero values.
        """
        values = tf.convert_to_tensor(values)
        if values.shape.rank == 0:
            values = tf.fill(tf.shape(indices), values)
        if indices is self.indices:
            places = tf.where(self.is_first)[:, 0]
            return tf.gather(values, places), tf.gather(indices, places)
        self._require_distinct(indices, values)
        return values, indices

    def _check_op(self, kind: str, inputs: Sequence[Any]) -> None:
        """Checks the indices of an op of type `kind`, if it scatters into a variable."""
        if not (self._is_watching and kind.startswith(("ResourceScatter", "ResourceSparseApply"))):
            return
        tensors = [tf.convert_to_tensor(each) for each in inputs[1:]]
        indices = next(tensor for tensor in tensors if tensor.dtype.is_integer)
        if "ScatterNd" in kind:  # Each tuple of coordinates becomes one number.
            sizes = tf.cast(tf.reduce_max(indices, tf.range(tf.rank(indices) - 1)), tf.int64) + 1
            strides = tf.math.cumprod(sizes, exclusive=True)
            indices = tf.reduce_sum(tf.cast(indices, tf.int64) * strides, -1)
        self._require_distinct(indices, tensors[-1] if kind.endswith(_ADDITIONS) else None)

    def _require_distinct(self, indices: Tensor, values: Tensor | None) -> None:
        """Raises if an index occurs twice. If `values` are given, all-zero entries are ignored."""
        counts = tf.ones_like(indices, tf.bool)
        if values is not None:
            within = tf.range(tf.minimum(tf.rank(indices), tf.rank(values)), tf.rank(values))
            counts &= tf.reduce_any(tf.not_equal(values, 0), within)
        ids = tf.boolean_mask(tf.reshape(indices, [-1]), tf.reshape(counts, [-1]))
        message = (
            f"`{self.class_name}._resource_apply_sparse` was given repeated indices, and "
            "updates a row once for each repeat. To be given each row once, also override "
            "`_resource_apply_sparse_duplicate_indices` with a call of `super()`."
        )
        with tf.device("CPU:0"):
            tf.debugging.Assert(tf.equal(tf.size(tf.unique(ids).y), tf.size(ids)), [message])
