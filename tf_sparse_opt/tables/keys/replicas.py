"""Admitting the keys of all replicas together, as one device would those of the joined batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.tf_compat import tf_private

_Other = TypeVar("_Other")


def on_joined_batch(
    admit: Callable[[Tensor], tuple[Tensor, _Other]], keys: Tensor
) -> tuple[Tensor, _Other]:
    """Calls `admit` once on each worker with all replicas' keys.

    Returns this replica's part of the ids that `admit` gives, and its other result as it is.
    """
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return admit(keys)

    def merged(strategy: tf.distribute.Strategy, keys: Any) -> tuple[list[Tensor], _Other]:
        local, workers = strategy.experimental_local_results(keys), Workers.of(strategy)
        # Replicas that share one tensor give it once.
        local *= len(strategy.extended.worker_devices) // len(local)
        with tf.device(HOST):
            # A distributed dataset deals out a batch to the workers' first devices, and so on.
            keys, counts = zip(*(workers.concat("keys", each) for each in local), strict=True)
            count = workers.count * len(local)
            ids, other = admit(tf.concat(keys, 0))
            ids = tf.split(ids, tf.concat(counts, 0), num=count)
            return list(ids[workers.index :: workers.count]), other

    ids, other = context.merge_call(merged, args=(keys,))
    return ids[tf_private.local_replica()], other
