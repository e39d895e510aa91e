"""Keeps Keras from losing batches under the package's strategies.

Under a strategy, Keras reads a first batch to build the model on, and then makes a new iterator. A
generator loses all that the first iterator has fetched, and a `PyDataset` with threads delivers
those batches in place of others. So the model is built on the specs of the batches instead.

Keras also ends an epoch after as many steps as the dataset has batches. But if each worker has its
own data, TensorFlow splits each batch into as many steps as there are workers. So the length of an
epoch is taken from the distributed dataset instead.
"""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.distribute import batches
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.tf_compat import datasets


@functools.cache
def patch_keras_for(kind: type[tf.distribute.Strategy]) -> None:
    """Patches Keras, once, for strategies of the class `kind`. Under others it acts as before."""

    def prepare(model: keras.Model, feed: keras_private.Feed) -> Any:
        """Returns the specs to build the model on, or None if Keras is to read a batch."""
        if not isinstance(strategy := model.distribute_strategy, kind):
            return None
        if feed.has_queue:  # TensorFlow would prefetch even after Keras has stopped the queue.
            feed.distributed = batches.split_dataset(strategy, feed.dataset())
        specs = datasets.spec_of_first_replica(feed.distributed.element_spec)
        specs = tf.nest.map_structure(lambda x: x if hasattr(x, "shape") else None, specs)
        # If the specs leave a width unknown, only a real batch tells it. Reading one from a
        # `tf.data.Dataset` loses nothing, since a new iterator starts over.
        is_open = any(
            isinstance(spec, tf.TensorSpec) and not spec.shape[1:].is_fully_defined()
            for spec in tf.nest.flatten(specs)
        )
        return None if is_open and not feed.is_from_python else specs

    keras_private.before_first_look(prepare)
    keras_private.count_distributed_batches(
        lambda strategy: isinstance(strategy, kind) and Workers.of(strategy).are_several
    )
