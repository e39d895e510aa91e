"""A hash table in an int32 variable, in stock ops. The twin of kernels/cpu/buckets.h.

An entry has a value in its low bits, and in the others a tag: some more bits of its key's hash.
It is 0 if it is free. A key may lie in either of two buckets, and is put into the emptier.
"""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from tf_sparse_opt.core import hashing
from tf_sparse_opt.core.keys import BUCKET
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor

#: A tag is the top bits of the hash times this.
TAG_FACTOR = 0x9E3779B97F4A7C15


@dataclass(frozen=True, eq=False)
class Buckets:
    """A place is an entry's offset in the flattened variable."""

    variable: tf.Variable
    #: The highest value that an entry may hold.
    most: int

    def matches(self, hashes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each entry that has the tag of one of the hashes: which, its place and its value."""
        buckets, entries = self._probe(hashes)
        values = tf.bitwise.bitwise_xor(entries, self._tags(hashes)[:, None])
        which, slots = tf.unstack(tf.where((values > 0) & (values <= self.most)), 2, axis=1)
        found = tf.gather_nd(values, tf.stack([which, slots], 1))
        return which, _places(tf.gather(buckets, which), slots), tf.cast(found, tf.int64)

    def write(self, places: Tensor, hashes: Tensor, values: Tensor) -> None:
        """A value of 0 frees the entry."""
        values = tf.cast(values, tf.int32)
        self._store(places, (self._tags(hashes) + values) * tf.sign(values))

    def remove(self, hashes: Tensor, values: Tensor) -> None:
        """Frees the entries that have both the tag of a hash and its value, where there are any."""
        which, places, found = self.matches(hashes)
        places = tf.boolean_mask(places, tf.equal(found, tf.gather(values, which)))
        self._store(places, tf.zeros_like(places, tf.int32))

    def insert(self, hashes: Tensor, values: Tensor, step: Tensor | None = None) -> Tensor:
        """Returns the positions of the hashes whose buckets were both full.

        With `step` there are none: they take the place of an entry that this number helps to pick.
        In each round all that wait pick a place, and the first that picked it gets it.
        """

        def one_round(waiting: Tensor, refused: Tensor) -> tuple[Tensor, Tensor]:
            own = tf.gather(hashes, waiting)
            buckets, entries = self._probe(own)
            free = tf.cast(tf.equal(tf.reshape(entries, [-1, 2, BUCKET]), 0), tf.int32)
            room = tf.reshape(free * tf.reduce_sum(free, 2, keepdims=True), [-1, 2 * BUCKET])
            slots, fits = tf.argmax(room, 1), tf.reduce_max(room, 1) > 0
            if step is not None:
                slots, fits = tf.where(fits, slots, (own + step) % (2 * BUCKET)), tf.ones_like(fits)
            refused = tf.concat([refused, waiting[~fits]], 0)
            waiting, places = waiting[fits], _places(buckets, slots)[fits]
            taken, group = tf.unique(places)
            winners = tf.math.unsorted_segment_min(waiting, group, tf.size(taken))
            self.write(taken, tf.gather(hashes, winners), tf.gather(values, winners))
            return waiting[tf.not_equal(waiting, tf.gather(winners, group))], refused

        return tf.while_loop(
            lambda waiting, _: tf.size(waiting) > 0,
            one_round,
            (tf.range(tf.size(hashes, tf.int64)), tf.zeros([0], tf.int64)),
            shape_invariants=(tf.TensorShape([None]),) * 2,
        )[1]

    def _probe(self, hashes: Tensor) -> tuple[Tensor, Tensor]:
        """The two buckets of each hash, and their entries side by side."""
        half = self.variable.shape[0] // 2
        words = tf.stack([hashing.top_bits(hashes, 31), hashing.low_bits(hashes, 31)], 1)
        buckets = tf.bitwise.right_shift(words * integer(half), integer(31)) + integer([0, half])
        return buckets, tf.reshape(tf.gather(self.variable, buckets), [-1, 2 * BUCKET])

    def _tags(self, hashes: Tensor) -> Tensor:
        word = tf.cast(hashing.top_bits(hashing.times(hashes, TAG_FACTOR), 31), tf.int32)
        return word - hashing.low_bits(word, self.most.bit_length())

    def _store(self, places: Tensor, entries: Tensor) -> None:
        cells = tf.stack([places // BUCKET, places % BUCKET], 1)
        tf.raw_ops.ResourceScatterNdUpdate(ref=self.variable.handle, indices=cells, updates=entries)


def _places(buckets: Tensor, slots: Tensor) -> Tensor:
    return tf.where(slots < BUCKET, buckets[:, 0], buckets[:, 1] - 1) * BUCKET + slots
