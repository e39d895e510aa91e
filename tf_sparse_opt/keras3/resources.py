"""What a model holds besides its weights, such as the vocabularies of lookup layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Array, Tensor
from tf_sparse_opt.keras3 import private as keras_private

_Resource = tf.saved_model.experimental.TrackableResource
_TensorFlowObject = (_Resource, tf.__internal__.tracking.AutoTrackable)
_KerasObject = (keras.Layer, keras.Optimizer, keras.Metric)


def checksum(table: Any) -> int:
    """A checksum of the entries of a TensorFlow hash table. Their order does not matter."""
    return int(np.sum(_checksums_of_entries(*_entries(table))))


def checksums_of_prefixes(table: Any) -> Array:
    """The `checksum` of a vocabulary's first entry by id, of its first two, and so on."""
    keys, ids = _entries(table)
    return np.cumsum(_checksums_of_entries(keys, ids)[np.argsort(ids.numpy())])


def _entries(table: Any) -> tuple[Tensor, Tensor]:
    """The keys and the values of a hash table. A `StaticVocabularyTable` has no such method."""
    return tf.raw_ops.LookupTableExportV2(
        table_handle=table.resource_handle, Tkeys=table.key_dtype, Tvalues=table.value_dtype
    )


def _checksums_of_entries(keys: Tensor, values: Tensor) -> Array:
    keys, values = (tf.fingerprint(x).numpy().view(np.uint64) for x in (keys, values))
    return keys * (values | np.uint64(1))


def lookup_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers that have a vocabulary, which is in their `lookup_table`."""
    return [layer for layer in keras_private.all_layers(model) if hasattr(layer, "lookup_table")]


def resources_of(model: keras.Model) -> list[Any]:
    """The TensorFlow resources, such as hash tables, that the model's layers hold, each once."""
    held = (x for layer in keras_private.all_layers(model) for x in _within(vars(layer)))
    found = (x for root in held for x in tf.train.TrackableView(root).descendants())
    return list({id(each): each for each in found if isinstance(each, _Resource)}.values())


def _within(value: Any) -> Iterator[Any]:
    """Yields the trackable objects in a nest of dicts, lists and tuples, except for Keras's."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _within(each)
    elif isinstance(value, _TensorFlowObject) and not isinstance(value, _KerasObject):
        yield value
