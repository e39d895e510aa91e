"""Sorting ids by the worker that has their rows. Of n workers, worker i % n has row i.

A worker's share of a table is the rows that it holds, in order, so row i is row `i // n` of
a share. A *segment* is the ids of one bag whose rows lie on one worker, which sends back their sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.cluster.workers import Parcel
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor


class Entries(NamedTuple):
    """Flattened bags: the ids, the number of each one's bag as int32, and their weights if any."""

    ids: Tensor
    bags: Tensor
    weights: Tensor | None

    def at(self, places: Tensor, ids: Tensor) -> Entries:
        """Returns the entries at these places, with `ids` in place of their own."""
        weights = None if self.weights is None else tf.gather(self.weights, places)
        return Entries(ids, tf.gather(self.bags, places), weights)


class Segments(NamedTuple):
    """Entries that are sorted by worker, ready to be sent."""

    #: The rows within the workers' shares, as `as_segments` encodes them; then their weights, if
    #: any.
    parcels: list[Parcel]
    #: The number of each segment's bag.
    bags: Parcel


def by_worker(ids: Tensor, count: int) -> tuple[Tensor, Parcel]:
    """Sorts ids by which of `count` workers holds their row.

    Returns the permutation that sorts them, and a parcel of their row numbers within each worker's
    share.
    """
    own = ids // integer(count)
    holders = tf.cast(ids - own * integer(count), tf.int32)
    places = tf.dynamic_partition(tf.range(tf.size(ids)), holders, count)
    order = tf.concat(places, 0)
    return order, Parcel(tf.gather(own, order), tf.stack(tf.shape_n(places))[:, 0])


def distinct_by_worker(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Parcel]:
    """Like `by_worker`, but each id is sent once.

    Returns the distinct ids, the place in the parcel of each given id, and the parcel.
    """
    distinct, copies = tf.unique(ids)
    order, own = by_worker(distinct, count)
    return distinct, tf.gather(tf.math.invert_permutation(order), copies), own


def as_segments(entries: Entries, count: int) -> Segments:
    """Sorts entries among `count` workers.

    Each row number is doubled, and gets 1 added if it starts a segment, so bags need not be sent.
    """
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
    """Decodes the parcels of `as_segments` that have come in.

    Returns entries in which each segment is a bag, and the number of segments from each worker.
    """
    (coded, counts), *weights = parcels
    is_start = tf.cast(tf.bitwise.bitwise_and(coded, integer(1)), tf.int32)
    so_far = tf.cumsum(tf.pad(is_start, [[1, 0]]))
    ends = tf.gather(so_far, tf.cumsum(tf.pad(counts, [[1, 0]])))
    ids = tf.bitwise.right_shift(coded, integer(1))
    entries = Entries(ids, so_far[1:] - 1, weights[0].values if weights else None)
    return entries, ends[1:] - ends[:-1]
