"""A hash table in an int32 variable, in stock ops. It must agree with kernels/cpu/buckets.h.

An entry has a value in its low bits, and in the others a tag: some more bits of its key's hash. A
free entry is 0. A key may lie in either of two buckets, and is put into the emptier.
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
    """A hash table from hashes to positive values, in a variable with a row for each bucket.

    An entry's *place* is its offset in the flattened variable.
    """

    variable: tf.Variable
    #: The highest value that an entry may hold.
    most: int

    def matches(self, hashes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Finds the entries, in each hash's two buckets, that have its tag.

        Returns three vectors with an element for each match: the position of the hash in `hashes`,
        the entry's place, and its value. Tags can collide, so a hash may have several matches.
        """
        buckets, entries = self._probe(hashes)
        values = tf.bitwise.bitwise_xor(entries, self._tags(hashes)[:, None])
        which, slots = tf.unstack(tf.where((values > 0) & (values <= self.most)), 2, axis=1)
        found = tf.gather_nd(values, tf.stack([which, slots], 1))
        return which, _places(tf.gather(buckets, which), slots), tf.cast(found, tf.int64)

    def write(self, places: Tensor, hashes: Tensor, values: Tensor) -> None:
        """Stores each value, with its hash's tag, at its place. A value of 0 frees the entry."""
        values = tf.cast(values, tf.int32)
        self._store(places, (self._tags(hashes) + values) * tf.sign(values))

    def remove(self, hashes: Tensor, values: Tensor) -> None:
        """Frees the entries that have both the tag of a hash and its value, where there are any."""
        which, places, found = self.matches(hashes)
        places = tf.boolean_mask(places, tf.equal(found, tf.gather(values, which)))
        self._store(places, tf.zeros_like(places, tf.int32))

    def insert(self, hashes: Tensor, values: Tensor, step: Tensor | None = None) -> Tensor:
        """Inserts a value for each hash. Returns the positions of those whose buckets were full.

        With `step`, no hash is refused: it overwrites an entry that the hash and `step` pick.

        The insertion goes in rounds. Every waiting hash picks a place, and where several pick the
        same one, the first gets it and the others wait for the next round.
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
        """Returns the two buckets of each hash, and their entries side by side."""
        half = self.variable.shape[0] // 2
        words = tf.stack([hashing.top_bits(hashes, 31), hashing.low_bits(hashes, 31)], 1)
        buckets = tf.bitwise.right_shift(words * integer(half), integer(31)) + integer([0, half])
        return buckets, tf.reshape(tf.gather(self.variable, buckets), [-1, 2 * BUCKET])

    def _tags(self, hashes: Tensor) -> Tensor:
        """Returns each hash's tag, as an entry whose bits for the value are zero."""
        word = tf.cast(hashing.top_bits(hashing.times(hashes, TAG_FACTOR), 31), tf.int32)
        return word - hashing.low_bits(word, self.most.bit_length())

    def _store(self, places: Tensor, entries: Tensor) -> None:
        cells = tf.stack([places // BUCKET, places % BUCKET], 1)
        tf.raw_ops.ResourceScatterNdUpdate(ref=self.variable.handle, indices=cells, updates=entries)


def _places(buckets: Tensor, slots: Tensor) -> Tensor:
    """Returns the places of entries, given pairs of buckets and positions within each pair."""
    return tf.where(slots < BUCKET, buckets[:, 0], buckets[:, 1] - 1) * BUCKET + slots
