"""TensorFlow's collectives, put in the order of the workers. It rests on private names.

A collective orders its members by rank, and TensorFlow chooses the ranks: it puts task 10 before
task 2, and a worker's GPUs in the order of their links. Every result of this file is in the order
of the workers and their devices instead.
"""

from __future__ import annotations

import itertools
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher
from tensorflow.python.eager import context

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private, tf_views

#: An offset that keeps our keys of groups and instances apart from those that TensorFlow counts up.
_FAR = 2**30


def number_from(strategy: tf.distribute.Strategy, base: int) -> None:
    """Sets the first key of a mirrored strategy's groups. Call it before its constructor runs."""
    strategy._collective_key_base = base


def is_serving(resolver: Any) -> bool:
    """Whether this process already runs the server of the resolver's task."""
    server = context.context()._collective_ops_server_def
    return server is not None and (server.cluster, server.job_name, server.task_index) == (
        resolver.cluster_spec().as_cluster_def(),
        resolver.task_type,
        resolver.task_id,
    )


class OnRunningServer(CollectiveAllReduceExtended):
    """The `extended` object of a second or later strategy that a process makes on a cluster.

    TensorFlow's own class would start the server's collectives anew. That loses what a faster
    worker has already asked of this one, and both wait for ever.
    """

    _std_server_started = True
    _enable_check_health = False  # The server's heartbeat finds dead workers.


def adapt_launchers(strategy: tf.distribute.Strategy) -> None:
    """Makes a new strategy's collectives gather in the order of replicas, and work in loops."""
    for name in ("_cross_device_ops", "_host_cross_device_ops", "_collective_ops"):
        launchers = getattr(getattr(strategy.extended, name, None), "_launchers", ())
        for number, launcher in enumerate(launchers, worker_index(strategy) * len(launchers)):
            launcher.__class__, launcher._number = _Launcher, number
            with tf.init_scope(), tf.device("CPU:0"):
                launcher._counter = tf_views.unmirrored(tf.constant(_FAR), "instances", False)


class _Launcher(CollectiveReplicaLauncher):
    """Starts the collectives of one device."""

    def all_gather(self, input_tensor: Tensor, axis: Any, options: Any = None) -> Tensor:
        by_rank = super().all_gather(input_tensor, axis, options)
        with tf.device(self._device), tf.control_dependencies([by_rank]):
            own = tf.stack([self._number, tf.shape(input_tensor)[axis]])
            numbers, lengths = tf.unstack(self._all_gather(own[None], options), 2, axis=1)
            ranks = tf.math.invert_permutation(numbers)
            ends = tf.cumsum(lengths)
            spans = tf.gather(tf.stack([ends - lengths, ends], 1), ranks)
            places = [tf.range(span[0], span[1]) for span in tf.unstack(spans, self._group_size)]
            return tf.gather(by_rank, tf.concat(places, 0), axis=axis)

    def _next_instance_key(self) -> Any:
        """Returns the key of the next collective.

        TensorFlow feeds a key to each call, which fails in a function that a loop or a branch
        calls. Keras calls its step in that way if `steps_per_execution` is above 1. There, a
        variable counts the keys instead.
        """
        graphs = itertools.dropwhile(lambda g: g.is_control_flow_graph, tf_private.traced_graphs())
        if not any(graph.is_control_flow_graph for graph in graphs):
            return super()._next_instance_key()
        with tf.device(self._counter.device), tf_private.unrecorded():
            return tf.identity(self._counter.assign_add(1))


def worker_index(strategy: tf.distribute.Strategy) -> int:
    """The place of this process in the cluster. The chief's is 0."""
    return int(getattr(strategy.extended, "_id_in_cluster", 0))


def workers_by_rank(strategy: tf.distribute.Strategy) -> list[int]:
    """Returns the worker that has each rank. The first call is a collective of all workers."""
    extended = strategy.extended
    if not hasattr(extended, "_workers_by_rank"):
        with tf.init_scope(), tf.device("CPU:0"):
            own = tf.fill([extended._num_workers, 1], worker_index(strategy))
            extended._workers_by_rank = _among_ranks(strategy, own).numpy()[:, 0].tolist()
    return list(extended._workers_by_rank)


def all_to_all(strategy: tf.distribute.Strategy, messages: Tensor) -> Tensor:
    """Sends row i of an int32 matrix to worker i. Row i of the result has come from worker i."""
    workers = workers_by_rank(strategy)
    if workers == sorted(workers):
        return _among_ranks(strategy, messages)
    received = _among_ranks(strategy, tf.gather(messages, workers))
    return tf.gather(received, [workers.index(worker) for worker in sorted(workers)])


def _among_ranks(strategy: tf.distribute.Strategy, messages: Tensor) -> Tensor:
    """Runs TensorFlow's all-to-all, in which row i goes to, and comes from, rank i.

    An ordering token makes these run one at a time, in the order of the program, so the size of the
    messages is enough as a key. TensorFlow's own way is a new key for every call. That costs a
    round trip to the chief, and within a loop gives all sizes the same key.
    """
    extended = strategy.extended
    received = tf.raw_ops.CollectiveAllToAllV2(
        input=messages,
        group_size=messages.shape[0],
        group_key=_FAR + extended._collective_key_base,
        instance_key=tf.shape(messages)[1],
        ordering_token=[extended._host_cross_device_ops._launchers[0]._ordering_token.handle],
        timeout_seconds=extended._communication_options.timeout_seconds or 0,
    )
    received.set_shape(messages.shape)
    return received
