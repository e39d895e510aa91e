"""How a keyed layer turns the keys of a call into the ids of rows."""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.backends.portable.convertible_keys import read_ids
from tf_sparse_opt.backends.portable.keys import PortableKeys
from tf_sparse_opt.core.keys import KeyWeights
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import table_of
from tf_sparse_opt.layers import raw_keys
from tf_sparse_opt.layers.keyed_table import KeyedTable
from tf_sparse_opt.storage.variables import beside
from tf_sparse_opt.tf_compat import converters, tf_private


class KeyedLookup(KeyedTable):
    @tf.autograph.experimental.do_not_convert
    def _ids(self, keys: Any, training: Any) -> Any:
        """The row of each key, in the shape and form of the keys."""
        keys = raw_keys.checked(keys, self.key_dtype, self.name)
        if tf_private.in_scratch_graph():
            return raw_keys.map_keys(tf.zeros_like, keys)
        table, is_trained = table_of(self.embeddings), self.embeddings.trainable
        key_map: Any = table.keys
        stand_ins = list(map(keras_private.stateless_value, self._key_weights()))
        if tf_private.under_tape():
            key_map.lookups.was_unsure = training is None
            key_map.lookups.was_eager = tf.executing_eagerly()
        if training and is_trained and not tf_private.in_saved_model():
            if keras_private.in_stateless_scope():
                raise ValueError(f"Layer '{self.name}' cannot admit keys in a stateless call.")
            return raw_keys.map_keys(functools.partial(key_map.admit, table), keys)
        pairs = zip(key_map.weights, stand_ins, strict=True)
        weights = KeyWeights(*(own if other is None else other for own, other in pairs))
        with beside(key_map.weights.header):
            if isinstance(stand_ins[0], tf.Variable):  # `Publisher` exports for TensorFlow alone.
                return raw_keys.map_keys(PortableKeys(weights, self._policy).ids, keys)
            return raw_keys.map_keys(functools.partial(self._convertible_ids, weights), keys)

    def _convertible_ids(self, weights: KeyWeights, keys: Tensor) -> Tensor:
        if self.key_dtype == "string":
            keys = converters.refused_by_onnx(
                keys,
                f"Layer `{self.name}` cannot be exported to ONNX, which has no op for the "
                "fingerprint of a string. Export a SavedModel, or give the layer integer keys.",
            )
        return read_ids(weights, self._policy, keys)

    def _output_spec(self, keys: Any, shape: Any) -> Any:
        raw_keys.check_dtype(keys.dtype, self.key_dtype, self.name)
        ragged = {"ragged": True} if getattr(keys, "ragged", False) and len(shape) > 2 else {}
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)
