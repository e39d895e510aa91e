"""What a model holds besides its weights, such as the vocabularies of lookup layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private

_Resource = tf.saved_model.experimental.TrackableResource
_TensorFlowObject = (_Resource, tf.__internal__.tracking.AutoTrackable)
_KerasObject = (keras.Layer, keras.Optimizer, keras.Metric)


def checksum(table: Any) -> int:
    """That of a hash table's entries, in any order."""
    return int(np.sum(_checksums_of_entries(*_entries(table))))


def checksums_of_prefixes(table: Any) -> Any:
    """An array of the checksums of a vocabulary's first entry by id, its first two, and so on."""
    keys, ids = _entries(table)
    return np.cumsum(_checksums_of_entries(keys, ids)[np.argsort(ids.numpy())])


def _entries(table: Any) -> Any:
    """Its keys and values. A `StaticVocabularyTable` has no method that gives them."""
    return tf.raw_ops.LookupTableExportV2(
        table_handle=table.resource_handle, Tkeys=table.key_dtype, Tvalues=table.value_dtype
    )


def _checksums_of_entries(keys: Any, values: Any) -> Any:
    keys, values = (tf.fingerprint(x).numpy().view(np.uint64) for x in (keys, values))
    return keys * (values | np.uint64(1))


def lookup_layers(model: Any) -> list[Any]:
    """The layers that have a vocabulary, which is in their `lookup_table`."""
    return [layer for layer in keras_private.all_layers(model) if hasattr(layer, "lookup_table")]


def resources_of(model: Any) -> list[Any]:
    held = (x for layer in keras_private.all_layers(model) for x in _within(vars(layer)))
    found = (x for root in held for x in tf.train.TrackableView(root).descendants())
    return list({id(each): each for each in found if isinstance(each, _Resource)}.values())


def _within(value: Any) -> Iterator[Any]:
    """TensorFlow's own objects among a layer's attributes."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _within(each)
    elif isinstance(value, _TensorFlowObject) and not isinstance(value, _KerasObject):
        yield value
