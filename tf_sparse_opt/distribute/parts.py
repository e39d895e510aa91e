"""The replicas' parts of the batch of one step, and sums over all parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.tf_compat import tf_private


class Batch:
    """The batch of one step, as its replicas see it: the size of each part, and of the whole.

    Make it before `strategy.run`. The replicas ask for sizes and fractions within that call.
    """

    def __init__(self, strategy: tf.distribute.Strategy, data: Any) -> None:
        self._graph = _current_graph()
        self._parts = strategy.experimental_local_results(data)
        #: The size of the whole batch, for each local replica that has computed it.
        self._sizes: dict[int | None, Tensor] = {}

    def where_replicas_meet(
        self, together: Callable[..., Any], alone: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Returns a function that calls `together` where replicas can communicate, else `alone`.

        They cannot do so outside a replica, or in a branch, a loop or an inner `tf.function`, where
        TensorFlow allows no `merge_call`.
        """

        def chosen(*args: Any, **kwargs: Any) -> Any:
            can_meet = tf_private.local_replica() is not None and _current_graph() is self._graph
            return (together if can_meet else alone)(*args, **kwargs)

        return chosen

    def part_size(self) -> Tensor:
        """Returns the number of examples on this replica, as a float64 scalar."""
        part = self._parts[(tf_private.local_replica() or 0) % len(self._parts)]
        first: Any = next(filter(has_rows, tf.nest.flatten(part)), [0])
        is_ragged = isinstance(first, tf.RaggedTensor)
        return tf.cast(first.nrows() if is_ragged else tf.shape(first)[0], tf.float64)

    def size(self) -> Tensor:
        """Returns the number of examples on all replicas. After `fractions` it sends nothing."""
        if tf_private.local_replica() not in self._sizes:
            self.fractions([])
        return self._sizes[tf_private.local_replica()]

    def fractions(self, counts: Sequence[Tensor]) -> list[Tensor]:
        """Returns each of this replica's counts divided by its sum over all replicas.

        A fraction is 0 if the sum is. On a cluster, one collective serves all the counts.
        """
        own = tf.stack([tf.cast(count, tf.float64) for count in (self.part_size(), *counts)])
        own = tf.stop_gradient(own)

        def merged(strategy: tf.distribute.Strategy, each: Any) -> Tensor:
            return sum_over_replicas(strategy, "counts", strategy.experimental_local_results(each))

        totals = tf.distribute.get_replica_context().merge_call(merged, args=(own,))
        self._sizes[tf_private.local_replica()] = totals[0]
        return tf.unstack(tf.math.divide_no_nan(own, totals), len(counts) + 1)[1:]


def sum_over_replicas(
    strategy: tf.distribute.Strategy, topic: str, local: Sequence[Tensor]
) -> Tensor:
    """Returns the sum over all replicas of all workers.

    Call it in a cross-replica context. `local` has a tensor for each replica of this worker, and
    `topic` names the exchange, so that workers that are out of step raise.
    """
    with tf.device(device_of_sums(strategy)):
        return Workers.of(strategy).sum(topic, tf.add_n(list(local)))


def device_of_sums(strategy: tf.distribute.Strategy) -> str:
    """Workers talk from host to host. On one machine, the host need not wait for any sum."""
    return HOST if Workers.of(strategy).are_several else strategy.extended.worker_devices[0]


def has_rows(value: Any) -> bool:
    """Whether the value is an array or any kind of tensor, with a known rank above 0."""
    return getattr(value, "shape", None) is not None and bool(tf.TensorShape(value.shape).rank)


def _current_graph() -> Any:
    return next(tf_private.traced_graphs(), None)
