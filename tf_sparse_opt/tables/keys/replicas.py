"""Admitting the keys of all replicas together, as one device would those of the joined batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.variables import HOST
from tf_sparse_opt.tf_compat import tf_private


def on_joined_batch(admit: Callable[[Tensor], Tensor], keys: Tensor) -> Tensor:
    """This replica's part of what `admit` gives, which each worker calls once with all keys."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return admit(keys)
    parts, has_peers = (
        [keys],
        len(context.strategy.extended.worker_devices) < context.num_replicas_in_sync,
    )
    if has_peers:  # TensorFlow's all-gather ends the process if nobody has anything to send.
        padded = tf.pad(keys, [[0, 1]])
        sizes = context.all_gather(tf.shape(padded, tf.int64), 0)
        gathered = tf.split(context.all_gather(padded, 0), sizes, num=context.num_replicas_in_sync)
        parts = [part[:-1] for part in gathered]

    def merged(strategy: tf.distribute.Strategy, parts: Any) -> list[Tensor]:
        local = list(map(strategy.experimental_local_results, parts))
        every = [each[0] for each in local] if has_peers else local[0]
        with tf.device(HOST):
            if len(every) == 1:  # The replicas share one tensor.
                every = [every[0]] * context.num_replicas_in_sync
            return list(tf.split(admit(tf.concat(every, 0)), tf.stack(list(map(tf.size, every)))))

    return context.merge_call(merged, args=(parts,))[tf_private.replica_number()]
