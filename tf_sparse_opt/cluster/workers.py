"""The workers of a cluster, and the messages that they send each other.

All workers must make the same calls in the same order. Messages go from host to host as 32-bit
words. An exchange of tensors whose sizes vary takes two rounds: first a header with the sizes, and
then the tensors, padded to the longest message.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tf_sparse_opt.checks import after_checks, check_equal
from tf_sparse_opt.cluster import collectives
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.tf_compat import tf_private

#: Messages are padded to one of this many lengths between two powers of two, because each length
#: needs a collective of its own.
_LENGTHS = 64
_OUT_OF_STEP = (
    "The workers are out of step. Each must make the same calls in the same order: also "
    "`get_weights`, `predict` or `save` must be called by all workers, and not by the chief alone."
)
_Result = TypeVar("_Result")


class Parcel(NamedTuple):
    """Rows that are sorted by the worker they go to or come from, and the count for each worker."""

    values: Tensor
    counts: Tensor


@dataclass(frozen=True)
class Workers:
    """The `count` workers of a strategy, of which this process is number `index`.

    By default there is only this process, and nothing is sent. Each method takes a `topic`, a text
    that all workers must pass alike, and raises if they do not.
    """

    strategy: tf.distribute.Strategy | None = None
    count: int = 1
    index: int = 0

    @classmethod
    def of(cls, strategy: tf.distribute.Strategy) -> Workers:
        if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return cls()
        count = strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)
        return cls(strategy, count, collectives.worker_index(strategy)) if count > 1 else cls()

    @property
    def are_several(self) -> bool:
        return self.count > 1

    def stack(self, topic: str, value: Tensor) -> Tensor:
        """Returns the values of all workers, which have one shape, along a new first axis."""
        if not self.are_several:
            return value[None]
        with tf.device(HOST), tf_private.unrecorded():
            return self._swap(topic, tf.stack([value] * self.count))

    def sum(self, topic: str, value: Tensor) -> Tensor:
        """Returns the sum of all workers' values. Every worker gets the same bits."""
        return tf.reduce_sum(self.stack(topic, value), 0) if self.are_several else value

    def all(self, topic: str, flag: Tensor) -> Tensor:
        """Returns whether the flag is true on every worker."""
        if not self.are_several:
            return flag
        return tf.equal(self.sum(topic, tf.cast(flag, tf.int32)), self.count)

    def concat(self, topic: str, vector: Tensor) -> Parcel:
        """Returns the vectors of all workers, of any lengths, end to end."""
        counts = tf.fill([self.count], tf.size(vector))
        if not self.are_several:
            return Parcel(vector, counts)
        with tf.device(HOST):
            return self.send(topic, [Parcel(tf.tile(vector, [self.count]), counts)])[0][0]

    def send(
        self,
        topic: str,
        parcels: Sequence[Parcel],
        notes: Sequence[Tensor] = (),
        check: Callable[[Sequence[Tensor]], list[Any]] = lambda _: [],
    ) -> tuple[list[Parcel], list[Tensor]]:
        """Sends each worker its rows of the parcels, and sends the integers `notes` to all.

        Returns the parcels that have come in, and for each note a vector with every worker's value.
        `check` gets those vectors and returns ops that may raise, which they then do on all
        workers.
        """
        with tf.device(HOST), tf_private.unrecorded():
            longest = tf.reduce_max(tf.add_n([p.counts * _words(p.values) for p in parcels]))
            to_all = (tf.fill([self.count], tf.cast(x, tf.int64)) for x in (longest, *notes))
            header = tf.stack([*(tf.cast(p.counts, tf.int64) for p in parcels), *to_all], 1)
            columns = tf.unstack(self._swap(topic, header), axis=1)
            counts = [tf.cast(column, tf.int32) for column in columns[: len(parcels)]]
            lengths, *noted = columns[len(parcels) :]
            with after_checks(check(noted)):
                longest = tf.cast(tf.reduce_max(lengths), tf.int32)
            return self._deliver(parcels, counts, longest), noted

    def reply(self, parcel: Parcel, counts: Tensor, most: Tensor) -> Tensor:
        """Answers a `send` in one round, and returns the rows that have come in.

        `counts` says how many rows come from each worker, and `most` is the most that any worker
        sends to another.
        """
        with tf.device(HOST), tf_private.unrecorded():
            longest = tf.cast(most, tf.int32) * _words(parcel.values)
            return self._deliver([parcel], [counts], longest)[0].values

    def together(self, topic: str, action: Callable[[], _Result]) -> list[_Result]:
        """Eagerly runs the action on each worker, and returns all results, which must fit JSON.

        If the action raises on one worker, this raises on all.
        """
        if not self.are_several:
            return [action()]
        try:
            result = action()
        except Exception as error:
            self._share(topic, {"error": f"{type(error).__name__}: {error}"})
            raise
        outcomes = self._share(topic, {"result": result})
        for index, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise RuntimeError(f"Worker {index} failed to {topic}: {outcome['error']}")
        return [outcome["result"] for outcome in outcomes]

    def _share(self, topic: str, value: Any) -> list[Any]:
        """Returns every worker's value, sent as JSON."""
        text, counts = self.concat(topic, tf.constant(list(json.dumps(value).encode())))
        parts = np.split(text.numpy().astype(np.uint8), np.cumsum(counts)[:-1])
        return [json.loads(part.tobytes()) for part in parts]

    def _swap(self, topic: str, rows: Tensor) -> Tensor:
        """Sends row i to worker i, with a tag that shows whether the workers are in step."""
        tag = zlib.crc32(topic.encode()) >> 2
        words = tf.reshape(_as_words(rows), [self.count, _words(rows)])
        received = self._all_to_all(
            tf.concat([tf.fill([self.count, 1], tag + self.index), words], 1)
        )
        with after_checks(check_equal(received[:, 0], tag + tf.range(self.count), _OUT_OF_STEP)):
            return _from_words(tf.reshape(received[:, 1:], [-1]), rows)

    def _deliver(
        self, parcels: Sequence[Parcel], counts: Sequence[Tensor], longest: Tensor
    ) -> list[Parcel]:
        """Sends the parcels, and returns those that have come in, whose `counts` are known already.

        Each message is padded to one length, which is more than `longest` 32-bit words.
        """
        step = 2 ** tf.reduce_sum(tf.cast(longest // _LENGTHS >= 2 ** np.arange(1, 25), tf.int32))
        length = (longest // step + 1) * step
        sizes = [parcel.counts * _words(parcel.values) for parcel in parcels]
        sizes.append(length - tf.add_n(sizes))
        vectors = [_as_words(parcel.values) for parcel in parcels]
        vectors.append(tf.zeros([tf.reduce_sum(sizes[-1])], tf.int32))
        pieces = (tf.split(x, n, num=self.count) for x, n in zip(vectors, sizes, strict=True))
        messages = tf.concat([piece for each in zip(*pieces, strict=True) for piece in each], 0)

        received = self._all_to_all(tf.reshape(messages, [self.count, -1]))
        sizes = [n * _words(parcel.values) for n, parcel in zip(counts, parcels, strict=True)]
        sizes.append(length - tf.add_n(sizes))
        in_order = tf.reshape(tf.stack(sizes, 1), [-1])
        parts = tf.split(tf.reshape(received, [-1]), in_order, num=self.count * len(sizes))
        return [
            Parcel(_from_words(tf.concat(parts[i :: len(sizes)], 0), parcel.values), counts[i])
            for i, parcel in enumerate(parcels)
        ]

    def _all_to_all(self, messages: Tensor) -> Tensor:
        messages.set_shape([self.count, None])
        return collectives.all_to_all(self.strategy, messages)


def _sent_as(values: Tensor) -> tf.DType:
    """The dtype in which values travel: float32 if a row of theirs would not be whole words."""
    return tf.float32 if math.prod(values.shape[1:]) * values.dtype.size % 4 else values.dtype


def _words(values: Tensor) -> int:
    """The number of 32-bit words in one row of the values."""
    return math.prod(values.shape[1:]) * _sent_as(values).size // 4


def _as_words(values: Tensor) -> Tensor:
    values = tf.cast(tf.stop_gradient(values), _sent_as(values))
    values = tf.reshape(values, [-1, 2]) if values.dtype.size == 2 else values
    return tf.reshape(tf.bitcast(values, tf.int32), [-1])


def _from_words(words: Tensor, like: Tensor) -> Tensor:
    dtype = _sent_as(like)
    values = tf.bitcast(tf.reshape(words, [-1, 2]) if dtype.size == 8 else words, dtype)
    return tf.cast(tf.reshape(values, integer([-1, *like.shape[1:]])), like.dtype)
