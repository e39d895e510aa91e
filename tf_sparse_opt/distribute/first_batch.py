"""Keeping Keras from losing batches under a strategy.

There Keras reads a first batch to build the model on, and then makes a new iterator. A generator
loses all that the first iterator has fetched, and a `PyDataset` with threads gives it in the place
of other batches. So the model is built on the specs of the batches instead.

Keras also ends an epoch after as many steps as the dataset has batches. But of a worker's own
batch, TensorFlow makes a step for each worker. So the distributed dataset is asked instead.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.distribute import batches
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.tf_compat import datasets


@functools.cache
def keep_under(kind: type[tf.distribute.Strategy]) -> None:
    """It holds for the models of the strategies of this class. All others go on as they did."""

    def prepare(model: Any, feed: keras_private.Feed) -> Any:
        if not isinstance(strategy := model.distribute_strategy, kind):
            return None
        if feed.has_queue:  # TensorFlow would fetch ahead, also once Keras has stopped the queue.
            feed.distributed = batches.shared(strategy, feed.dataset())
        specs = datasets.spec_of_first_replica(feed.distributed.element_spec)
        specs = tf.nest.map_structure(lambda x: x if hasattr(x, "shape") else None, specs)
        # Only a real batch tells the widths that a dataset leaves open, and it can start over.
        is_open = any(
            isinstance(spec, tf.TensorSpec) and not spec.shape[1:].is_fully_defined()
            for spec in tf.nest.flatten(specs)
        )
        return None if is_open and not feed.is_from_python else specs

    keras_private.before_first_look(prepare)
    keras_private.count_distributed_batches(
        lambda strategy: isinstance(strategy, kind) and Workers.of(strategy).are_several
    )
