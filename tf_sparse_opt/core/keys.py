"""The layout of a key map, which is part of the file format and matches kernels/cpu/key_map.h.

Each row has an int64 stamp with three fields. From the highest bits to the lowest, they are:

- The step in which the row's key was last sighted, or 0 if the row has no key.
- One bit that is set for a marked row, whose optimizer state is still that of an earlier key.
- The count of the key's sightings, in `COUNT_BITS` bits, if the eviction policy is `"lfu"`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.hashing import low_bits, mix64
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor

#: The padding row, the unknown row, and the first row that a key can get.
PADDING, UNKNOWN, FIRST = range(3)
#: The largest `capacity` and `min_count` that a key map can have.
MOST_CAPACITY, MOST_MIN_COUNT = 2**31 - 1 - FIRST, 2**20

#: The step that training begins with. Keys that are assigned before it count as seen in step 1.
FIRST_STEP = 2
COUNT_BITS = 22
#: In a stamp: the bit of a marked row, and the lowest bit of the step.
MARK, ONE_STEP = 2**COUNT_BITS, 2 ** (COUNT_BITS + 1)

#: The number of entries in a bucket. A key has one bucket in each half of the index, and likewise
#: of the counters.
BUCKET = 8
_ENTRIES_PER_ROW, _FEWEST_COUNTER_BUCKETS = 1.8, 256
#: Rows to evict are chosen from a sample of blocks of `BLOCK` adjacent rows. The sample has a block
#: for each row that is needed, and at least `FEWEST_BLOCKS`.
BLOCK, FEWEST_BLOCKS = 16, 512

#: The values of a keyed layer's `evict`.
POLICIES = (None, "lru", "lfu")


class Header(NamedTuple):
    """The int64 entries of a key map's header variable, in their stored order."""

    #: The step that is under way, or about to be.
    step: Any = 0
    #: The number that is mixed into the hash of every key.
    salt: Any = 0
    #: How many rows have ever had a key. Those rows are adjacent, and begin at `FIRST`.
    used: Any = 0
    #: How many keys have been admitted, and how many removed.
    admitted: Any = 0
    removed: Any = 0
    #: How many sightings in training got the unknown row, and how often a key found no room.
    unknown: Any = 0
    turned_away: Any = 0
    #: How often a row has been marked since the last step.
    marked: Any = 0
    #: How many steps a stock optimizer has taken since one of this package's optimizers took one.
    stock_steps: Any = 0

    def hashes(self, keys: Tensor) -> Tensor:
        """Returns the salted hash of each int64 key."""
        return mix64(tf.bitwise.bitwise_xor(keys, self.salt))


class KeyWeights(NamedTuple):
    """The variables of a key map, or one thing for each of them, such as its value or its dtype."""

    header: Any
    #: The key and the stamp of each row.
    keys: Any
    stamps: Any
    #: The index: a hash table from keys to their rows. See backends/portable/buckets.py.
    buckets: Any
    #: A hash table of the same form, which counts the sightings of keys that have no row yet.
    counters: Any

    @property
    def capacity(self) -> int:
        """The number of rows that keys can get."""
        return self.keys.shape[0] - FIRST

    def read_header(self) -> Header:
        return Header(*tf.unstack(tf.convert_to_tensor(self.header)))


DTYPES = KeyWeights(tf.int64, tf.int64, tf.int64, tf.int32, tf.int32)


def shapes(capacity: int, min_count: int) -> KeyWeights:
    """Returns the shape of each variable of a key map."""
    half = 1 + math.ceil(capacity * _ENTRIES_PER_ROW / (2 * BUCKET))
    # A power of two, so that buckets can be split and merged without their keys.
    counting = max(2 ** (half.bit_length() - 1), _FEWEST_COUNTER_BUCKETS) if min_count > 1 else 1
    rows = (capacity + FIRST,)
    return KeyWeights((len(Header()),), rows, rows, (2 * half, BUCKET), (2 * counting, BUCKET))


def step_of(stamps: Tensor) -> Tensor:
    """Returns the step of the last sighting that each stamp records; 0 for a row without a key."""
    return tf.bitwise.right_shift(stamps, integer(COUNT_BITS + 1))


def count_of(stamps: Tensor) -> Tensor:
    """Returns the count of sightings that each stamp records."""
    return low_bits(stamps, COUNT_BITS)


def is_marked(stamps: Tensor) -> Tensor:
    return tf.bitwise.bitwise_and(stamps, integer(MARK)) > 0


def with_step(stamps: Tensor, step: Tensor) -> Tensor:
    """Returns the stamps with their step replaced, and their mark and count kept."""
    return step * integer(ONE_STEP) + low_bits(stamps, COUNT_BITS + 1)


def with_more_sightings(stamps: Tensor, more: Tensor) -> Tensor:
    """Returns the stamps with `more` added to their counts, which stop at the largest that fits."""
    return stamps + tf.minimum(more, integer(MARK - 1) - count_of(stamps))


@dataclass(frozen=True)
class Policy:
    """The arguments of a keyed layer that say which keys have rows."""

    min_count: int = 1
    evict: str | None = "lru"
    max_idle_steps: int | None = None
    #: The key that reads the padding row, encoded as an int64; None if there is none.
    mask_key: int | None = None

    @property
    def takes_rows_back(self) -> bool:
        """Whether a key can lose its row, by eviction or by expiry."""
        return self.evict is not None or self.max_idle_steps is not None

    def is_live(self, stamps: Tensor, step: Tensor) -> Tensor:
        """For each stamp, returns whether its row has a key that has not expired by `step`."""
        if self.max_idle_steps is None:
            return stamps >= integer(ONE_STEP)
        return step_of(stamps) >= tf.maximum(step - integer(1 + self.max_idle_steps), 1)

    def worth(self, stamps: Tensor, step: Tensor) -> Tensor:
        """Returns a score for each stamp. New keys take the rows with the lowest scores first.

        The score ranks rows by their last sighting or, under `"lfu"`, first by their count. It is 0
        for a row whose key is missing or has expired.
        """
        worth = step_of(stamps)
        if self.evict == "lfu":
            worth += count_of(stamps) * integer(2 ** (62 - COUNT_BITS))
        return worth * tf.cast(self.is_live(stamps, step), tf.int64)


class Admission(NamedTuple):
    """The result of admitting a batch's keys."""

    #: The row of each key of the batch.
    ids: Tensor
    #: For each newly admitted key: the key, its row, and the key and stamp that the row had before.
    keys: Tensor
    rows: Tensor
    old_keys: Tensor
    old_stamps: Tensor
    #: For each element of the new keys' rows, a pseudo-random float32 between 0 and 1 from which to
    #: initialise it. A row's numbers depend only on the salt and the key.
    draws: Tensor
    #: How many of the keys found no room.
    turned_away: Tensor
