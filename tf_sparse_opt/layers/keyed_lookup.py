"""How a keyed layer turns the keys of a call into the ids of rows."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.backends.portable.convertible_keys import read_ids
from tf_sparse_opt.backends.portable.keys import PortableKeys
from tf_sparse_opt.core.keys import FIRST, KeyWeights
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.keyed_tables import key_map_of
from tf_sparse_opt.keras3.variables import table_of
from tf_sparse_opt.layers import raw_keys
from tf_sparse_opt.layers.keyed_table import KeyedTable
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tables.stores.protocol import Preparation
from tf_sparse_opt.tf_compat import converters, tf_private

#: A key map gives no id that is out of range.
_VALID = Preparation(ids_are_valid=True)


class KeyedLookup(KeyedTable):
    """A keyed table with its lookups, and with the checks that distinct keys stay distinct."""

    # Dtypes.

    @property
    def compute_dtype(self) -> str:
        """The keys' dtype, as in Keras's lookup layers. A `Sequential` uses it for its input."""
        return self.key_dtype

    @property
    def _row_dtype(self) -> str:
        """The dtype of the layer's output, which other layers call their `compute_dtype`."""
        return str(self.dtype_policy.compute_dtype)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Outside such a scope, Keras would open one that casts the table to `compute_dtype`.
        with keras_private.without_autocast():
            return super().__call__(*args, **kwargs)

    def _checked(self, keys: Any) -> Any:
        """The keys of a call as a dense, ragged or sparse tensor. Raises on a wrong dtype."""
        keras_private.note_shape_inference()
        return raw_keys.checked(keys, self.key_dtype, self.name)

    def _refuse_narrow_input(self, dtype: tf.DType) -> None:
        """Raises if the keys of an eager call come from a `keras.Input` of fewer than 64 bits.

        Keras casts keys to the input's dtype, and nothing shows whether that has changed any.
        """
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
        """Raises if a dense `keras.Input` has filled the gaps of sparse keys.

        It fills them with 0 or "", which are keys as well, unless that is the `mask_key`.
        """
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
    def _ids(
        self, keys: Any, training: Any, may_wait: bool = True
    ) -> tuple[Any, Preparation, bool]:
        """Returns the id of each key's row. In training, it first admits keys.

        The ids have the shape of the keys, and are ragged or sparse if the keys are. It also
        returns the preparation that their lookup must be given, and whether the rows at those ids
        must go through `_unadmitted`. With `may_wait`, that lookup may write the new rows.
        """
        keys = self._checked(keys)
        if tf_private.in_dry_run():  # The weights may have no values yet.
            return raw_keys.map_keys(tf.zeros_like, keys), _VALID, False
        if tf.executing_eagerly():
            self._refuse_narrow_input(keys.dtype)
        else:
            raw_keys.check_source(keys, self.name)
            self._refuse_filled_gaps(keys)
        key_map = key_map_of(self.embeddings)
        if tf_private.under_tape():
            key_map.lookups.was_eager = tf.executing_eagerly()
        if training and self.embeddings.trainable and not tf_private.in_saved_model():
            if keras_private.in_stateless_scope():
                raise ValueError(f"Layer '{self.name}' cannot admit keys in a stateless call.")
            key_map.lookups.note_admission()
            # Replicas take turns while they join their keys, and must not replace each other's
            # added losses meanwhile.
            model = keras_private.outermost_layer()
            if model is not None and tf_private.local_replica() is not None:
                keras_private.keep_losses_apart(model)
            return *self._ids_in_training(keys, may_wait), False
        return self._ids_in_inference(keys), _VALID, not tf_private.in_saved_model()

    @tf.autograph.experimental.do_not_convert
    def _unadmitted(self, rows: Any) -> Any:
        """Returns the result of a call that admitted no keys. A step that trains it will raise."""
        return tf.ragged.map_flat_values(key_map_of(self.embeddings).lookups.unadmitted, rows)

    def _ids_in_training(self, keys: Any, may_wait: bool) -> tuple[Any, Preparation]:
        """Counts keys as seen, and admits those that are due. The results are as for `_ids`."""
        table, key_map, writer = table_of(self.embeddings), key_map_of(self.embeddings), None

        def ids_of(keys: Tensor) -> Tensor:
            nonlocal writer
            if self.admit:
                ids, writer = key_map.admit(table, keys, may_wait)
            else:
                ids = PortableKeys(key_map.weights, self._policy).ids(keys)
                # The keys that have rows still count as seen, so that they do not expire.
                key_map.admit(table, keys[ids >= FIRST], may_wait)
            return ids

        with on_device_of(key_map.weights.header):
            ids = raw_keys.map_keys(ids_of, keys)
        return ids, replace(_VALID, first=writer)

    def _ids_in_inference(self, keys: Any) -> Any:
        """The ids of the keys' rows, by stock ops that change nothing.

        In a stateless call, the map is read from the values that stand in for its variables.
        """
        key_map = key_map_of(self.embeddings)
        stand_ins = list(map(keras_private.stateless_value, self._key_weights()))
        pairs = zip(key_map.weights, stand_ins, strict=True)
        weights = KeyWeights(*(own if other is None else other for own, other in pairs))
        with on_device_of(key_map.weights.header):
            # Only `Publisher` uses variables as stand-ins, and it exports for TensorFlow alone.
            if isinstance(stand_ins[0], tf.Variable):
                return raw_keys.map_keys(PortableKeys(weights, self._policy).ids, keys)
            return raw_keys.map_keys(functools.partial(self._convertible_ids, weights), keys)

    def _convertible_ids(self, weights: KeyWeights, keys: Tensor) -> Tensor:
        """The ids of a vector of keys, by a graph that can also be converted to ONNX or TFLite."""
        if self.key_dtype == "string":
            keys = converters.refused_by_onnx(
                keys,
                f"Layer `{self.name}` cannot be exported to ONNX, which has no op for the "
                "fingerprint of a string. Export a SavedModel, or give the layer integer keys.",
            )
        return read_ids(weights, self._policy, keys)

    def _output_spec(self, keys: keras.KerasTensor, shape: Any) -> keras.KerasTensor:
        """Checks the dtype of symbolic keys, and returns a symbolic output of that shape."""
        # Layers such as `Concatenate` declare floats whatever they give, so only a call can tell.
        if not tf.as_dtype(keys.dtype).is_floating or keras_private.comes_from_input(keys):
            raw_keys.check_dtype(keys.dtype, self.key_dtype, self.name)
        ragged = getattr(keys, "ragged", False) and len(shape) > 2
        return keras.KerasTensor(shape, self._row_dtype, ragged=ragged)
