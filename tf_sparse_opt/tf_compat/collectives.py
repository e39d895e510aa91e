"""The keys of collectives, and the one that the package runs itself. It rests on private names."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor

#: Far from the group keys that TensorFlow counts up from a strategy's base.
_GROUP = 2**30


def number_from(strategy: tf.distribute.Strategy, base: int) -> None:
    """Before a mirrored strategy is initialised: where the keys of its groups start."""
    strategy._collective_key_base = base


def worker_index(strategy: tf.distribute.Strategy) -> int:
    """The place of this process in the cluster. The chief's is 0."""
    return int(strategy.extended._id_in_cluster)


def all_to_all(strategy: tf.distribute.Strategy, messages: Tensor) -> Tensor:
    """Sends row i of an int32 matrix to worker i, and returns the rows that have come in.

    A token makes these run one at a time, in the order of the program. So an instance needs a key
    only for its size. TensorFlow's own get a new key on every call, which costs a round trip to
    the chief, and is the same for all sizes within a loop.
    """
    extended = strategy.extended
    received = tf.raw_ops.CollectiveAllToAllV2(
        input=messages,
        group_size=messages.shape[0],
        group_key=_GROUP + extended._collective_key_base,
        instance_key=tf.shape(messages)[1],
        ordering_token=[extended._host_cross_device_ops._launchers[0]._ordering_token.handle],
        timeout_seconds=extended._communication_options.timeout_seconds or 0,
    )
    received.set_shape(messages.shape)
    return received
