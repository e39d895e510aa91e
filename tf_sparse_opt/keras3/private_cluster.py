"""The private names of Keras 3 by which its `fit` and `evaluate` read their data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


class Feed:
    """The data of one call of `fit` or `evaluate`, before any of it has been read."""

    def __init__(self, epoch_iterator: Any) -> None:
        self._iterator, self._adapter = epoch_iterator, epoch_iterator.data_adapter

    @property
    def distributed(self) -> Any:
        """The distributed dataset that the call will read."""
        return self._iterator._distributed_dataset

    @distributed.setter
    def distributed(self, dataset: Any) -> None:
        self._iterator._distributed_dataset = dataset

    @property
    def is_from_python(self) -> bool:
        """Whether the batches come from a generator or a `PyDataset`."""
        return hasattr(self._adapter, "generator") or hasattr(self._adapter, "py_dataset")

    @property
    def has_queue(self) -> bool:
        """Whether they come from a `PyDataset` with threads or processes."""
        return getattr(self._adapter, "enqueuer", None) is not None

    def dataset(self) -> tf.data.Dataset:
        """The batches as one device would get them."""
        return self._adapter.get_tf_dataset()


def before_first_look(prepare: Callable[[Any, Feed], Any]) -> None:
    """Has `fit` and `evaluate` call `prepare` with the model, before they read a batch to build it.

    If `prepare` gives a batch, which may consist of specs, they build on that and read none.
    """
    build = keras.Model._maybe_symbolic_build

    @functools.wraps(build)
    def prepared(model: Any, iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and (batch := prepare(model, Feed(iterator))) is not None:
            iterator, data_batch = None, batch
        build(model, iterator=iterator, data_batch=data_batch)

    keras.Model._maybe_symbolic_build = prepared
