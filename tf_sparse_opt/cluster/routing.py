"""Ids on their way to the worker that has their rows: of n workers, worker i % n has row i.

A worker's share of a table has the rows that it holds, in their order. Row i is its row i // n.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.cluster.workers import Parcel
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor


class Entries(NamedTuple):
    """Vectors: some ids, the bag of each as int32, and if there are any their weights."""

    ids: Tensor
    bags: Tensor
    weights: Tensor | None

    def at(self, places: Tensor, ids: Tensor) -> Entries:
        """Some of them, with other ids."""
        weights = None if self.weights is None else tf.gather(self.weights, places)
        return Entries(ids, tf.gather(self.bags, places), weights)


class Segments(NamedTuple):
    """Entries in the order of their workers. A run is those of one bag that one worker has."""

    #: The ids in the workers' shares, and their weights if any.
    parcels: list[Parcel]
    #: The bag of each run.
    bags: Parcel


def by_worker(ids: Tensor, count: int) -> tuple[Tensor, Parcel]:
    """The places of the ids in the order of their workers, and their rows in those shares."""
    own = ids // integer(count)
    owners = tf.cast(ids - own * integer(count), tf.int32)
    places = tf.dynamic_partition(tf.range(tf.size(ids)), owners, count)
    order = tf.concat(places, 0)
    return order, Parcel(tf.gather(own, order), tf.stack(tf.shape_n(places))[:, 0])


def distinct_by_worker(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Parcel]:
    """The distinct ids, the place of each given one in the parcel, and the parcel of their rows."""
    distinct, copies = tf.unique(ids)
    order, own = by_worker(distinct, count)
    return distinct, tf.gather(tf.math.invert_permutation(order), copies), own


def as_segments(entries: Entries, count: int) -> Segments:
    """An id's lowest bit is shifted in, and says whether it starts a run."""
    order, (own, counts) = by_worker(entries.ids, count)
    entries, firsts = entries.at(order, own), tf.cumsum(counts, exclusive=True)
    is_start = tf.not_equal(entries.bags, tf.pad(entries.bags, [[1, 1]])[:-2])
    is_start = tf.pad(is_start, [[0, 1]])
    is_start = tf.tensor_scatter_nd_update(is_start, firsts[:, None], [True] * count)[:-1]
    starts = tf.reshape(tf.where(is_start), [-1])
    ends = tf.searchsorted(starts, tf.cast(tf.pad(firsts + counts, [[1, 0]]), tf.int64))
    vectors = [own + own + tf.cast(is_start, tf.int64), entries.weights]
    return Segments(
        [Parcel(vector, counts) for vector in vectors if vector is not None],
        Parcel(tf.gather(entries.bags, starts), ends[1:] - ends[:-1]),
    )


def from_segments(parcels: Sequence[Parcel]) -> tuple[Entries, Tensor]:
    """What has come in, with a bag for each run; and the number of runs from each worker."""
    (coded, counts), *weights = parcels
    is_start = tf.cast(tf.bitwise.bitwise_and(coded, integer(1)), tf.int32)
    so_far = tf.cumsum(tf.pad(is_start, [[1, 0]]))
    ends = tf.gather(so_far, tf.cumsum(tf.pad(counts, [[1, 0]])))
    ids = tf.bitwise.right_shift(coded, integer(1))
    entries = Entries(ids, so_far[1:] - 1, weights[0].values if weights else None)
    return entries, ends[1:] - ends[:-1]
