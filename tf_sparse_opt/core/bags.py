"""Bags of ids, and the gradient of their table, as plain data."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor

#: The names of the ops that pick the rows of a `Spread`, and that multiply them by their scales.
PICKED, SCALED = "tso_picks", "tso_scaled_picks"


@dataclass(frozen=True, eq=False)
class Bags:
    #: Of int64. A bag is the last axis or, with `splits`, a range of this vector.
    ids: Tensor
    splits: Tensor | None
    #: Of the shape of `ids`, in the dtype of the arithmetic.
    weights: Tensor | None
    #: Whether id 0 is left out.
    mask_zero: bool

    def bag_of(self, places: Tensor) -> Tensor:
        """With `splits`: the bag of the ids at these int64 places."""
        return tf.searchsorted(self.splits, places, side="right") - 1


@dataclass(frozen=True, eq=False)
class Spread:
    """Many rows that are picked from a few, as in the gradient of pooled ids."""

    rows: Tensor
    #: An int32 vector.
    picks: Tensor
    #: A factor for each pick, or None.
    scales: Tensor | None

    @functools.cached_property
    def values(self) -> Tensor:
        picked = tf.gather(self.rows, self.picks, name=PICKED)
        if self.scales is None:
            return picked
        return tf.multiply(picked, tf.expand_dims(self.scales, 1), name=SCALED)


class SpreadSlices(tf.IndexedSlices):
    """Eager slices whose values are formed only if someone asks. In a graph, pruning does that."""

    def __init__(self, spread: Spread, indices: Tensor, dense_shape: Tensor) -> None:
        self.spread, self._indices, self._dense_shape = spread, indices, dense_shape

    @property
    def _values(self) -> Tensor:
        return self.spread.values

    @property
    def dtype(self) -> tf.DType:
        return self.spread.rows.dtype
