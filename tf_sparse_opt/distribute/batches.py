"""Splits each batch of a dataset among the replicas, which together see what one device would.

Every worker reads all the batches and keeps its own parts. So all workers must read the same data,
and they compare a checksum of each batch. That comparison also replaces the message in which
TensorFlow's workers tell each other whether they have data left.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.checks import after_checks, require
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.tf_compat.datasets import BatchSplitter, SplitDataset

Optional = tf.experimental.Optional

_DIFFERENT_BATCHES = (
    "The workers have read different batches, so an epoch would repeat some examples and miss "
    "others. Each keeps its part of every batch, so all must read the same data in the same order. "
    "If it is shuffled without a seed, call `keras.utils.set_random_seed` before you make it, or "
    "give the shuffle a seed, the same on all workers. Whatever else is random in the data must be "
    "alike too, also in threads. If each worker has its own data, give `fit` a `tf.data.Dataset` "
    "whose `auto_shard_policy` is `OFF`; with `FILE`, TensorFlow deals out its files."
)


def split_dataset(strategy: tf.distribute.Strategy, dataset: tf.data.Dataset) -> SplitDataset:
    """Returns a distributed dataset that gives each replica its part of every batch."""
    are_compared = Workers.of(strategy).are_several

    @tf.autograph.experimental.do_not_convert
    def prepared(*fields: Any) -> tuple[Tensor, tuple[Any, ...]]:
        batch = tf.nest.pack_sequence_as(dataset.element_spec, tf.nest.flatten(fields))
        number = checksum(batch) if are_compared else _no_checksum()
        return number, tuple(own_parts(strategy, batch))

    with tf.device(HOST):
        source = dataset.map(prepared)
    return SplitDataset(source, BatchSplitter(strategy, source.element_spec[1][0], _next_parts))


def with_unknown_length(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Hides the length of a worker's own dataset, unless that is infinite.

    The workers' lengths may differ. Without one, an epoch ends when no worker has data left.
    """
    if tf.get_static_value(dataset.cardinality()) == tf.data.INFINITE_CARDINALITY:
        return dataset
    return dataset.filter(tf.autograph.experimental.do_not_convert(lambda *_: True))


def own_parts(strategy: tf.distribute.Strategy, batch: Any) -> list[Any]:
    """Returns the part of the batch for each of this worker's devices.

    As in TensorFlow, the parts go to the first device of each worker, then to the second, and so
    on. Keras's `predict` joins them in that order.
    """
    workers, count = Workers.of(strategy), strategy.num_replicas_in_sync
    return [
        tf.nest.map_structure(lambda leaf, number=number: _part(leaf, number, count), batch)
        for number in range(workers.index, count, workers.count)
    ]


def _part(leaf: Any, number: int, count: int) -> Any:
    """Returns part `number` of `count` of one tensor of a batch, cut along the first axis.

    All parts have the same length, except for the last ones, which may be short or empty.
    """
    if leaf is None:
        return None
    if leaf.shape.rank == 0:
        raise ValueError(
            "The replicas share each batch, but this dataset has a scalar in its elements. Call "
            "its `batch` method."
        )
    size = leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]
    length = -(-size // count)
    start, stop = (tf.minimum(each * length, size) for each in (number, number + 1))
    if isinstance(leaf, tf.SparseTensor):
        inner = leaf.dense_shape[1:]
        corner = tf.concat([[tf.cast(start, tf.int64)], 0 * inner], 0)
        part = tf.sparse.slice(
            leaf, corner, tf.concat([[tf.cast(stop - start, tf.int64)], inner], 0)
        )
    else:
        part = leaf[start:stop]
    if leaf.shape.rank is not None and not isinstance(leaf, tf.RaggedTensor):
        known = leaf.shape[0]
        shape = [known // count if known and not known % count else None, *leaf.shape[1:]]
        part = _with_shape(part, shape)
    return part


def _with_shape(part: Any, shape: list[int | None]) -> Any:
    """Sets a part's static shape, so that all parts have one spec whatever TensorFlow infers."""
    if isinstance(part, tf.SparseTensor):
        part.set_shape(shape)
        return part
    return tf.compat.v1.placeholder_with_default(part, shape)


def checksum(batch: Any) -> Tensor:
    """Returns an int64 hash of the batch. It is odd, so it never equals `_no_checksum()`."""
    tensors = [x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None]
    # TensorFlow leaves the fingerprint of an empty tensor unset.
    each = [_fingerprint(x) * tf.sign(tf.size(x, tf.int64)) for x in tensors]
    return tf.bitwise.bitwise_or(_fingerprint(tf.stack(each)), 1)


def _fingerprint(tensor: Tensor) -> Tensor:
    return tf.bitcast(tf.fingerprint(tensor[None])[0], tf.int64)


def _no_checksum() -> Tensor:
    """Returns the value that stands for a checksum when there is no batch or no other worker."""
    return tf.zeros([], tf.int64)


def check_same(workers: Workers, number: Tensor, message: str) -> list[tf.Operation]:
    """Raises `message` on every worker unless all have the same checksum `number`.

    In a trace it cannot raise at once, and returns the ops that raise when they run.
    """
    are_same = tf.reduce_all(workers.stack("batch", number) == number)
    if tf.executing_eagerly() and not are_same:
        raise ValueError(message)
    return require(are_same, [message])


def per_replica(strategy: tf.distribute.Strategy, parts: Sequence[Any]) -> Any:
    """Joins the parts from `own_parts` into one argument for `strategy.run`."""

    def joined(*leaves: Any) -> Any:
        if leaves[0] is None:
            return None
        return strategy.experimental_distribute_values_from_function(
            lambda context: leaves[context.replica_id_in_sync_group % len(leaves)]
        )

    return tf.nest.map_structure(joined, *parts)


def _next_parts(splitter: BatchSplitter, source: tf.data.Iterator) -> Any:
    """Returns the next batch as an optional of per-replica values, once the workers agree on it."""
    with tf.device(HOST):
        optional, checks = source.get_next_as_optional(), []
        if (workers := Workers.of(splitter.strategy)).are_several:
            own = tf.cond(optional.has_value(), lambda: optional.get_value()[0], _no_checksum)
            checks = check_same(workers, own, _DIFFERENT_BATCHES)
        with after_checks(checks):
            has_value = optional.has_value()
        return tf.cond(
            has_value,
            lambda: Optional.from_value(per_replica(splitter.strategy, optional.get_value()[1])),
            lambda: Optional.empty(splitter.spec),
        )
