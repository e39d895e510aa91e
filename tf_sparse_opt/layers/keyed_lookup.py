"""How a keyed layer turns the keys of a call into the ids of rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.backends.portable.convertible_keys import read_ids
from tf_sparse_opt.backends.portable.keys import PortableKeys
from tf_sparse_opt.core.keys import FIRST, KeyWeights
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import added_losses
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import table_of
from tf_sparse_opt.layers import raw_keys
from tf_sparse_opt.layers.keyed_table import KeyedTable
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tf_compat import converters, tf_private


class KeyedLookup(KeyedTable):
    # Dtypes.

    @property
    def compute_dtype(self) -> str:
        """That of the keys, as in Keras's lookup layers: a `Sequential` gives it to its input."""
        return self.key_dtype

    @property
    def _row_dtype(self) -> str:
        return str(self.dtype_policy.compute_dtype)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Outside such a scope, Keras would open one that casts the table to `compute_dtype`.
        with keras_private.without_autocast():
            return super().__call__(*args, **kwargs)

    def _checked(self, keys: Any) -> Any:
        keras_private.note_shape_inference()
        return raw_keys.checked(keys, self.key_dtype, self.name)

    def _refuse_narrow_input(self, dtype: tf.DType) -> None:
        """In an eager call, nothing shows whether Keras has cut keys down to an input's dtype."""
        if not dtype.is_integer or dtype.size == tf.int64.size:
            return
        for keys in keras_private.symbolic_inputs(self):
            if keys.dtype == dtype.name and keras_private.comes_from_input(keys):
                raise TypeError(
                    f"The keys of layer '{self.name}' come from an input of dtype {dtype.name}, to "
                    "which Keras cuts them down, so distinct ones may have become one. Give "
                    '`keras.Input` the dtype "int64".'
                )

    def _refuse_filled_gaps(self, keys: Any) -> None:
        """A dense input fills the gaps of sparse keys with 0 or "", which are keys as well."""
        is_filled = tf.is_symbolic_tensor(keys) and keys.op.type == "SparseToDense"
        if not is_filled or self.mask_key in (0, ""):
            return
        for symbolic in keras_private.symbolic_inputs(self):
            if isinstance(keras_private.call_behind(symbolic)[0], keras.layers.InputLayer):
                raise TypeError(
                    f"The keys of layer '{self.name}' are sparse, and Keras has filled their gaps "
                    "with a key. Begin the model with a `keras.Input` that has `sparse=True`."
                )

    # Lookups.

    @tf.autograph.experimental.do_not_convert
    def _look_up(self, keys: Any, training: Any, read: Callable[[Any], Any]) -> Any:
        """What `read` makes of the ids of the keys' rows, which have the form of the keys."""
        keys = self._checked(keys)
        if tf_private.in_dry_run():  # The weights may have no values yet.
            return read(raw_keys.map_keys(tf.zeros_like, keys))
        if tf.executing_eagerly():
            self._refuse_narrow_input(keys.dtype)
        else:
            raw_keys.check_source(keys, self.name)
            self._refuse_filled_gaps(keys)
        key_map: Any = table_of(self.embeddings).keys
        if tf_private.under_tape():
            key_map.lookups.was_eager = tf.executing_eagerly()
        if training and self.embeddings.trainable and not tf_private.in_saved_model():
            if keras_private.in_stateless_scope():
                raise ValueError(f"Layer '{self.name}' cannot admit keys in a stateless call.")
            key_map.lookups.note_admission()
            added_losses.before_merge_call()
            return read(raw_keys.map_keys(self._ids_in_training, keys))
        rows = read(self._ids_in_inference(key_map, keys))
        if tf_private.in_saved_model():
            return rows
        if isinstance(rows, tf.RaggedTensor):
            return rows.with_flat_values(key_map.lookups.unadmitted(rows.flat_values))
        return key_map.lookups.unadmitted(rows)

    def _ids_in_training(self, keys: Tensor) -> Tensor:
        table = table_of(self.embeddings)
        key_map: Any = table.keys
        if self.admit:
            return key_map.admit(table, keys)
        with on_device_of(key_map.weights.header):
            ids = PortableKeys(key_map.weights, self._policy).ids(keys)
            key_map.admit(table, keys[ids >= FIRST])  # These count as seen, and do not expire.
        return ids

    def _ids_in_inference(self, key_map: Any, keys: Any) -> Any:
        stand_ins = list(map(keras_private.stateless_value, self._key_weights()))
        pairs = zip(key_map.weights, stand_ins, strict=True)
        weights = KeyWeights(*(own if other is None else other for own, other in pairs))
        with on_device_of(key_map.weights.header):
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
        # Layers such as `Concatenate` declare floats, whatever they give. The call will tell.
        if not tf.as_dtype(keys.dtype).is_floating or keras_private.comes_from_input(keys):
            raw_keys.check_dtype(keys.dtype, self.key_dtype, self.name)
        ragged = getattr(keys, "ragged", False) and len(shape) > 2
        return keras.KerasTensor(shape, self._row_dtype, ragged=ragged)
