"""Bags of ids, and the gradient of their table, as plain data."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor

#: The names of the ops that pick the rows of a `Spread`, and that multiply them by their scales.
#: backends/pooled_gradients.py recognises a pooled gradient in a graph by these names.
PICKED, SCALED = "tso_picks", "tso_scaled_picks"


@dataclass(frozen=True, eq=False)
class Bags:
    """The input of a pooled lookup: a batch of bags of ids."""

    #: The ids, as int64. Without `splits`, each bag lies along the last axis.
    ids: Tensor
    #: For ragged bags: `ids` is a vector, and bag `i` is `ids[splits[i]:splits[i + 1]]`.
    splits: Tensor | None
    #: A weight for each id, with the shape of `ids` and the table's compute dtype; or None.
    weights: Tensor | None
    #: Whether id 0 is padding, which is not pooled.
    mask_zero: bool
    #: For ragged bags: the number of each id's bag, if the caller has it. That saves a search.
    numbers: Tensor | None = None
    #: What each bag's sum is divided by: see tables/combiners.py. Back ends ignore it.
    combiner: str = "sum"

    def bag_of(self, places: Tensor) -> Tensor:
        """For ragged bags: returns the number of the bag at each int64 position in `ids`."""
        return tf.searchsorted(self.splits, places, side="right") - 1

    def bag_of_each(self) -> Tensor:
        """For ragged bags: returns the number of each id's bag."""
        if self.numbers is not None:
            return self.numbers
        return self.bag_of(tf.range(tf.size(self.ids, tf.int64)))


def bag_numbers(splits: Tensor, count: Tensor) -> Tensor:
    """Returns the int32 number of the bag of each of `count` ids, in the form that suits XLA.

    XLA's `searchsorted` compares each id with each bag, so this counts the bags' starts instead.
    """
    inner = splits[1:-1]
    # XLA's segment sum needs at least one segment, even if there is no id.
    starts = tf.math.unsorted_segment_sum(tf.ones_like(inner, tf.int32), inner, count + 1)
    return tf.cumsum(starts)[:-1]


@dataclass(frozen=True, eq=False)
class Spread:
    """A matrix in compact form, whose rows are scaled repeats: `rows[picks] * scales[:, None]`.

    The gradient of a pooled lookup has this form, since each id gets the gradient of its bag.
    """

    rows: Tensor
    #: An int32 vector of indices into `rows`.
    picks: Tensor
    #: A factor for each pick, or None.
    scales: Tensor | None

    @functools.cached_property
    def values(self) -> Tensor:
        """Computes `rows[picks]`, with each row multiplied by its entry of `scales`, if any."""
        picked = tf.gather(self.rows, self.picks, name=PICKED)
        if self.scales is None:
            return picked
        return tf.multiply(picked, tf.expand_dims(self.scales, 1), name=SCALED)


class SpreadSlices(tf.IndexedSlices):
    """Eager `tf.IndexedSlices` whose values are computed from a `Spread` only if they are read.

    A graph needs no such class, since TensorFlow prunes the values if nothing uses them.
    """

    def __init__(self, spread: Spread, indices: Tensor, dense_shape: Tensor) -> None:
        self.spread, self._indices, self._dense_shape = spread, indices, dense_shape

    @property
    def _values(self) -> Tensor:
        return self.spread.values

    @property
    def dtype(self) -> tf.DType:
        return self.spread.rows.dtype
