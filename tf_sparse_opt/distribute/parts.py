"""The replicas' parts of the batch of one step, and sums over all parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.tf_compat import tf_private


class Batch:
    """It is made before `strategy.run`, and its methods are for the replicas within."""

    def __init__(self, strategy: tf.distribute.Strategy, data: Any) -> None:
        self._graph = _current_graph()
        self._parts = strategy.experimental_local_results(data)
        self._sizes: dict[int | None, Tensor] = {}

    def where_replicas_meet(
        self, shared: Callable[..., Any], alone: Callable[..., Any]
    ) -> Callable[..., Any]:
        """`shared`; but `alone` in a branch, loop or inner function, which allows no merge call."""

        def chosen(*args: Any, **kwargs: Any) -> Any:
            can_meet = tf_private.local_replica() is not None and _current_graph() is self._graph
            return (shared if can_meet else alone)(*args, **kwargs)

        return chosen

    def part_size(self) -> Tensor:
        """The number of this replica's examples."""
        part = self._parts[(tf_private.local_replica() or 0) % len(self._parts)]
        first: Any = next(filter(has_rows, tf.nest.flatten(part)), [0])
        is_ragged = isinstance(first, tf.RaggedTensor)
        return tf.cast(first.nrows() if is_ragged else tf.shape(first)[0], tf.float64)

    def size(self) -> Tensor:
        """The number of examples on all replicas. It costs nothing after `fractions`."""
        if tf_private.local_replica() not in self._sizes:
            self.fractions([])
        return self._sizes[tf_private.local_replica()]

    def fractions(self, counts: Sequence[Tensor]) -> list[Tensor]:
        """Each count over its sum on all replicas, or 0. A cluster needs one collective for all."""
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
    """Outside the replicas: the sum over all workers, given a tensor for each replica of this."""
    with tf.device(HOST):
        return Workers.of(strategy).sum(topic, tf.add_n(list(local)))


def has_rows(value: Any) -> bool:
    """Whether it is an array or a tensor of any kind, with a known rank above 0."""
    return getattr(value, "shape", None) is not None and bool(tf.TensorShape(value.shape).rank)


def _current_graph() -> Any:
    return next(tf_private.traced_graphs(), None)
