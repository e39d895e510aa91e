"""The layout of a map from keys to rows, which is part of the file format.

The twin of kernels/cpu/key_map.h. A row's stamp holds the step of its key's last sighting, which
is 0 if it has no key; a mark, if the optimizer's state still is that of an earlier key; and under
`"lfu"` the count of sightings.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.hashing import low_bits, mix64
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor

#: The rows that belong to no key, and the first that may.
PADDING, UNKNOWN, FIRST = range(3)
MOST_CAPACITY, MOST_MIN_COUNT = 2**31 - 1 - FIRST, 2**20

#: The step that training begins with. Keys that are assigned before it count as seen in step 1.
FIRST_STEP = 2
COUNT_BITS = 22
MARK, ONE_STEP = 2**COUNT_BITS, 2 ** (COUNT_BITS + 1)

#: The entries of a bucket. Each key has a bucket in either half of the index, and of the counters.
BUCKET = 8
_ENTRIES_PER_ROW, _FEWEST_COUNTER_BUCKETS = 1.8, 256
#: A sample of rows has a block of them for each row that is wanted, and never fewer blocks.
BLOCK, FEWEST_BLOCKS = 16, 512

POLICIES = (None, "lru", "lfu")


class Header(NamedTuple):
    """The entries of the header, in their order."""

    #: The step that is under way, or about to be.
    step: Any = 0
    salt: Any = 0
    #: The rows that have ever had a key. They come first.
    used: Any = 0
    admitted: Any = 0
    removed: Any = 0
    #: The sightings in training that got the unknown row, and the keys that found no room.
    unknown: Any = 0
    turned_away: Any = 0
    #: How often a row has been marked since the last step.
    marked: Any = 0
    #: The steps that a stock optimizer has taken since the last one of this package's.
    stock_steps: Any = 0

    def hashes(self, keys: Tensor) -> Tensor:
        return mix64(tf.bitwise.bitwise_xor(keys, self.salt))


class KeyWeights(NamedTuple):
    """The variables of a map, or tensors that stand in for them."""

    header: Any
    #: The key and the stamp of each row.
    keys: Any
    stamps: Any
    #: Buckets whose entries hold the rows of keys; and the counts of keys that have none yet.
    buckets: Any
    counters: Any

    @property
    def capacity(self) -> int:
        return self.keys.shape[0] - FIRST

    def read_header(self) -> Header:
        return Header(*tf.unstack(tf.convert_to_tensor(self.header)))


DTYPES = KeyWeights(tf.int64, tf.int64, tf.int64, tf.int32, tf.int32)


def shapes(capacity: int, min_count: int) -> KeyWeights:
    half = 1 + math.ceil(capacity * _ENTRIES_PER_ROW / (2 * BUCKET))
    # A power of two, so that buckets can be split and merged without their keys.
    counting = max(2 ** (half.bit_length() - 1), _FEWEST_COUNTER_BUCKETS) if min_count > 1 else 1
    rows = (capacity + FIRST,)
    return KeyWeights((len(Header()),), rows, rows, (2 * half, BUCKET), (2 * counting, BUCKET))


def step_of(stamps: Tensor) -> Tensor:
    return tf.bitwise.right_shift(stamps, integer(COUNT_BITS + 1))


def count_of(stamps: Tensor) -> Tensor:
    return low_bits(stamps, COUNT_BITS)


def is_marked(stamps: Tensor) -> Tensor:
    return tf.bitwise.bitwise_and(stamps, integer(MARK)) > 0


def with_step(stamps: Tensor, step: Tensor) -> Tensor:
    return step * integer(ONE_STEP) + low_bits(stamps, COUNT_BITS + 1)


def with_more_sightings(stamps: Tensor, more: Tensor) -> Tensor:
    return stamps + tf.minimum(more, integer(MARK - 1) - count_of(stamps))


@dataclass(frozen=True)
class Policy:
    """The arguments of a keyed layer that say which keys have rows."""

    min_count: int = 1
    evict: str | None = "lru"
    max_idle_steps: int | None = None
    #: As an int64.
    mask_key: int | None = None

    @property
    def takes_rows_back(self) -> bool:
        return self.evict is not None or self.max_idle_steps is not None

    def is_live(self, stamps: Tensor, step: Tensor) -> Tensor:
        """Whether those rows have a key that has not expired by that step."""
        if self.max_idle_steps is None:
            return stamps >= integer(ONE_STEP)
        return step_of(stamps) >= tf.maximum(step - integer(1 + self.max_idle_steps), 1)

    def worth(self, stamps: Tensor, step: Tensor) -> Tensor:
        """Rows of less worth are taken first. Those without a live key have none."""
        worth = step_of(stamps)
        if self.evict == "lfu":
            worth += count_of(stamps) * integer(2 ** (62 - COUNT_BITS))
        return worth * tf.cast(self.is_live(stamps, step), tf.int64)


class Admission(NamedTuple):
    """What a lookup in training has done to a map, whose header it leaves to its caller."""

    #: The row of each key of the batch.
    ids: Tensor
    #: For each key that it admitted: the key, its row, and the key and stamp that the row had.
    keys: Tensor
    rows: Tensor
    old_keys: Tensor
    old_stamps: Tensor
    #: For each element of those rows, a float32 between 0 and 1 that depends on salt and key alone.
    draws: Tensor
    #: What to add to these entries of the header.
    unknown: Tensor
    turned_away: Tensor
