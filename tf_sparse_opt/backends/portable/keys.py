"""Finding, counting and admitting keys in stock ops. It must agree with kernels/cpu/key_map.cc."""

from __future__ import annotations

import functools
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.portable.buckets import Buckets
from tf_sparse_opt.core import hashing
from tf_sparse_opt.core import keys as layout
from tf_sparse_opt.core.keys import BLOCK, FIRST, Admission, Header, KeyWeights, Policy
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import assign, read


class _Counted(NamedTuple):
    """The counts of sightings of some distinct keys that have no row."""

    #: For each key: its hash, its sightings so far, and whether it has a counter.
    hashes: Tensor
    totals: Tensor
    has_count: Tensor
    #: For the keys that have a counter, its place in `Buckets`.
    places: Tensor


class PortableKeys:
    """The operations on a key map, whose header is read once. Only `admit` writes it.

    Keys and rows are int64 vectors. Row 0, the padding row, stands for "no row".
    """

    def __init__(self, weights: KeyWeights, policy: Policy, header: Header | None = None) -> None:
        self.weights, self.policy = weights, policy
        self.header = header or weights.read_header()
        self._index = Buckets(weights.buckets, weights.capacity + FIRST - 1)

    def ids(self, keys: Tensor) -> Tensor:
        """Returns the row that each key reads, which may be the unknown row. It writes nothing."""
        return self._ids(keys, self.live_rows(keys))

    def live_rows(self, keys: Tensor) -> Tensor:
        """Returns each key's own row, or 0 if it has none or has expired."""
        return self._if_live(self._rows(keys))

    def admit(self, keys: Tensor, exempt: Tensor, width: int) -> Admission:
        """Records a batch's sightings, and gives rows to the keys that are due: `Backend.admit`."""
        distinct, group, sightings = tf.unique_with_counts(keys, tf.int64)
        rows = self._rows(distinct)
        live, is_key = self._if_live(rows), self._is_key(distinct)
        is_known = is_key & (live > 0)
        known = live[is_known]
        self._stamp(known, tf.gather(self.weights.stamps, known), sightings[is_known])

        due = newcomers = tf.where(is_key & ~is_known)[:, 0]
        counts = tf.gather(sightings, due)
        if self.policy.min_count > 1:
            counted = self._count(tf.gather(distinct, due), counts)
            is_due = counted.totals >= self.policy.min_count
            is_due |= positions(tf.gather(distinct, due), exempt) >= 0
            due, counts = due[is_due], counted.totals[is_due]
        new_rows = self.choose(tf.size(due, tf.int64))
        first = due[: tf.size(new_rows)]
        new_keys = tf.gather(distinct, first)
        old_keys, old_stamps = (tf.gather(v, new_rows) for v in self.weights[1:3])
        self._stamp(new_rows, tf.zeros_like(first) + layout.MARK, counts[: tf.size(first)])
        refused = self.replace(new_rows, new_keys, tf.gather(rows, first))

        given = tf.tensor_scatter_nd_update(new_rows, refused[:, None], tf.zeros_like(refused))
        live = tf.tensor_scatter_nd_update(live, first[:, None], given)
        if self.policy.min_count > 1:
            self._keep_counts(counted, has_row=tf.gather(live, newcomers) > 0)
        unknown = tf.reduce_sum(sightings[is_key & tf.equal(live, 0)])
        turned_away = tf.cast(tf.size(due) - tf.size(first) + tf.size(refused), tf.int64)
        ids = tf.gather(self._ids(distinct, live), group)
        drawn = draws(self.header, new_keys, width)
        count = tf.size(new_rows, tf.int64)
        used = tf.minimum(count, integer(self.weights.capacity) - self.header.used)
        change = Header(used=used, admitted=count, unknown=unknown, turned_away=turned_away)
        add_to_header(self.weights, change._replace(marked=count))
        return Admission(ids, new_keys, new_rows, old_keys, old_stamps, drawn, turned_away)

    def choose(self, count: Tensor, thorough: bool = False) -> Tensor:
        """Returns up to `count` rows for new keys. It writes nothing.

        Rows that were never used come first, and then those of a random sample that have the lowest
        `Policy.worth`. If the sample has too few rows that may be taken, and the policy evicts or
        `thorough` is set, all rows are searched.
        """
        used = self.header.used
        unused = tf.minimum(count, integer(self.weights.capacity) - used)
        wanted = count - unused
        rows, worth = self._candidates(self._sample(wanted))
        if thorough or self.policy.evict is not None:
            rows, worth = tf.cond(
                tf.size(rows, tf.int64) < wanted,
                lambda: self._candidates(tf.range(used)),
                lambda: (rows, worth),
            )
        least = tf.math.top_k(-worth, tf.minimum(tf.cast(wanted, tf.int32), tf.size(rows))).indices
        return tf.concat([FIRST + used + tf.range(unused), tf.gather(rows, tf.sort(least))], 0)

    def replace(self, rows: Tensor, keys: Tensor, expired: Tensor | None = None) -> Tensor:
        """Gives rows, which the caller has stamped, to keys that have no live row.

        `expired` holds each key's expired row or 0, and is looked up if it is not given. Returns
        the positions of the keys for which the index had no room. Their rows are left without a
        key.
        """
        hashes = self.header.hashes(keys)
        self._index.remove(hashes, self._rows(keys) if expired is None else expired)
        self._index.remove(self.header.hashes(tf.gather(self.weights.keys, rows)), rows)
        Region(0, rows).write(self.weights.keys, keys)
        refused = self._index.insert(hashes, rows)
        self._clear(tf.gather(rows, refused))
        return refused

    def remove(self, keys: Tensor) -> Tensor:
        """Forgets distinct keys and their counts. Returns the rows that they had, now marked."""
        rows, hashes = self._rows(keys), self.header.hashes(keys)
        self._index.remove(hashes, rows)
        self.forget_counts(keys)
        self._clear(rows := rows[rows > 0])
        return rows

    def forget_counts(self, keys: Tensor) -> None:
        """Frees the counters in which these keys' sightings were counted towards `min_count`."""
        if self.policy.min_count > 1:
            hashes = self.header.hashes(keys)
            which, places, _ = self._counters.matches(hashes)
            self._counters.write(places, tf.gather(hashes, which), tf.zeros_like(places))

    @functools.cached_property
    def _counters(self) -> Buckets:
        return Buckets(self.weights.counters, self.policy.min_count - 1)

    def _clear(self, rows: Tensor) -> None:
        """Leaves the rows marked and without a key. It does not change the index."""
        Region(0, rows).write(self.weights.keys, tf.zeros_like(rows))
        Region(0, rows).write(self.weights.stamps, tf.zeros_like(rows) + layout.MARK)

    def _rows(self, keys: Tensor) -> Tensor:
        """Returns each key's row in the index, whether expired or not; 0 if it has none."""
        which, _, rows = self._index.matches(self.header.hashes(keys))
        is_own = tf.equal(tf.gather(self.weights.keys, rows), tf.gather(keys, which))
        found = tf.math.unsorted_segment_max(rows * tf.cast(is_own, tf.int64), which, tf.size(keys))
        return tf.maximum(found, 0)

    def _if_live(self, rows: Tensor) -> Tensor:
        """Returns the rows, with 0 in place of each whose key has expired."""
        if self.policy.max_idle_steps is None:
            return rows
        is_live = self.policy.is_live(tf.gather(self.weights.stamps, rows), self.header.step)
        return rows * tf.cast(is_live, tf.int64)

    def _is_key(self, keys: Tensor) -> Tensor:
        """Returns a mask of the keys that are not `mask_key`."""
        mask = self.policy.mask_key
        return tf.ones_like(keys, tf.bool) if mask is None else tf.not_equal(keys, integer(mask))

    def _ids(self, keys: Tensor, live_rows: Tensor) -> Tensor:
        return tf.maximum(live_rows, layout.UNKNOWN) * tf.cast(self._is_key(keys), tf.int64)

    def _stamp(self, rows: Tensor, stamps: Tensor, sightings: Tensor) -> None:
        """Writes `stamps` to the rows, with the current step and, under "lfu", more sightings."""
        if self.policy.evict == "lfu":
            stamps = layout.with_more_sightings(stamps, sightings)
        Region(0, rows).write(self.weights.stamps, layout.with_step(stamps, self.header.step))

    def _count(self, keys: Tensor, sightings: Tensor) -> _Counted:
        """Adds the stored counts of distinct keys to their new `sightings`. It writes nothing."""
        hashes, size = self.header.hashes(keys), tf.size(keys)
        which, places, counts = self._counters.matches(hashes)
        first = tf.math.unsorted_segment_min(tf.range(tf.size(which)), which, size)
        has_count = first < tf.size(which)
        which, places, counts = (tf.gather(x, first[has_count]) for x in (which, places, counts))
        totals = tf.tensor_scatter_nd_add(sightings, which[:, None], counts)
        return _Counted(hashes, totals, has_count, places)

    def _keep_counts(self, counted: _Counted, has_row: Tensor) -> None:
        """Frees the counters of the keys that got a row, and stores the counts of the others.

        A key that was turned away is due again at its next sighting.
        """
        hashes, totals, has_count, places = counted
        kept = tf.minimum(totals, self.policy.min_count - 1) * tf.cast(~has_row, tf.int64)
        self._counters.write(places, hashes[has_count], kept[has_count])
        is_new = ~has_count & ~has_row
        self._counters.insert(hashes[is_new], kept[is_new], self.header.step)

    def _sample(self, wanted: Tensor) -> Tensor:
        """Returns a random sample of the used rows, counted from `FIRST`, to evict `wanted` from.

        The used rows are cut into equal stretches, and the sample has a block of rows from each. If
        it would hold more than half of the used rows, it holds them all.
        """
        header, used = self.header, self.header.used
        blocks = tf.maximum(wanted, layout.FEWEST_BLOCKS) * tf.sign(wanted)
        is_all = tf.cast(2 * BLOCK * blocks > used, tf.int64)
        blocks *= 1 - is_all
        start = hashing.mix64(header.hashes(header.step) + header.admitted + header.turned_away)
        numbers = tf.range(blocks + 1)
        chance = hashing.top_bits(hashing.mix64(start + numbers), 63)
        bounds = numbers * used // tf.maximum(blocks, 1)
        starts = bounds[:-1] + chance[1:] % (bounds[1:] - bounds[:-1] - (BLOCK - 1))
        size = tf.maximum(used, 1)
        sample = (chance[0] % size + starts[:, None] + tf.range(BLOCK, dtype=tf.int64)) % size
        return tf.concat([tf.range(used * is_all), tf.reshape(sample, [-1])], 0)

    def _candidates(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows of a sample that a new key may take, and their `Policy.worth`."""
        rows, step = sample + FIRST, self.header.step
        stamps = tf.gather(self.weights.stamps, rows)
        worth = self.policy.worth(stamps, step)
        may = tf.equal(worth, 0) if self.policy.evict is None else layout.step_of(stamps) < step
        return rows[may], worth[may]


def add_to_header(weights: KeyWeights, change: Header) -> None:
    amounts = tf.stack([x if tf.is_tensor(x) else integer(x) for x in change])
    assign(weights.header, read(weights.header) + amounts)


def draws(header: Header, keys: Tensor, width: int) -> Tensor:
    """Returns `width` pseudo-random float32 numbers between 0 and 1 for each key.

    They depend only on the key and the salt, and give the key's row its initial values.
    """
    hashes = header.hashes(keys)[:, None]
    start = tf.cast(hashing.low_bits(hashes, 32), tf.uint32)
    stride = tf.cast(tf.bitwise.bitwise_or(hashing.top_bits(hashes, 32), 1), tf.uint32)
    words = hashing.mix32(start + stride * integer(list(range(width)), tf.uint32))
    return (tf.cast(hashing.top_bits(words, 23), tf.float32) + 0.5) * 2.0**-23


def unknown_draws(header: Header, width: int) -> Tensor:
    """Returns the `draws` for the unknown row, by using a hash of the salt as its key."""
    return draws(header, hashing.mix64(header.salt[None]), width)


def positions(keys: Tensor, among: Tensor) -> Tensor:
    """Returns each key's position in the distinct keys `among`, or -1 if it is not there.

    If `among` is empty, no key is searched for.
    """
    count = tf.size(among)
    asked = keys[: tf.size(keys) * tf.sign(count)]
    found = tf.unique(tf.concat([among, asked], 0)).idx[count:]
    found = tf.where(found < count, found, -1)
    return tf.pad(found, [[0, tf.size(keys) - tf.size(asked)]], constant_values=-1)
