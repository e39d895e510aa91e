"""Lookups in a quantized `Embedding`: they read only the batch's rows, which Keras decodes."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.checks import in_range, zeros_or_nan
from tf_sparse_opt.gathering import gather
from tf_sparse_opt.tables.lookup import to_dense
from tf_sparse_opt.tf_compat import converters, tf_private

#: A quantized layer's variables that are no tables, even if their length happens to be `input_dim`.
_SHARED = frozenset({"g_idx", "lora_embeddings_b"})


def quantized_rows(layer: keras.layers.Embedding, ids: Any, *args: Any, **kwargs: Any) -> Any:
    """The rows that a stock quantized layer gives for integer ids. An id out of range raises."""
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(quantized_rows(layer, ids.flat_values, *args, **kwargs))
    if isinstance(ids, tf.SparseTensor):
        ids = to_dense(ids)
    ids = tf.cast(ids, tf.int64)
    flat = tf.reshape(ids, [-1])
    places = tf.range(tf.size(flat))
    rows = keras.layers.Embedding.quantized_call(_excerpt(layer, flat), places, *args, **kwargs)
    if layer.quantization_mode == "int4":
        rows = converters.refused_by_onnx(
            rows,
            f"Layer `{layer.name}` cannot be exported to ONNX, whose default opset lacks the "
            "bitwise ops with which Keras unpacks int4. Quantize it to int8 instead.",
        )
    if tf_private.in_xla():
        others = zeros_or_nan(flat, rows.dtype)[:, None]
        rows = tf.where(in_range(flat, layer.input_dim)[:, None], rows, others)
    rows = tf.reshape(rows, tf.concat([tf.shape(ids), [layer.output_dim]], 0))
    rows.set_shape(ids.shape.concatenate([layer.output_dim]))
    return rows


def _excerpt(layer: keras.layers.Embedding, ids: tf.Tensor) -> keras.layers.Embedding:
    """A stand-in for the layer whose tables hold just the rows of these ids, in their order."""
    excerpt = object.__new__(type(layer))
    for name, value in vars(layer).items():
        is_table = isinstance(value, keras.Variable) and value.shape[:1] == (layer.input_dim,)
        vars(excerpt)[name] = gather(value, ids) if is_table and name not in _SHARED else value
    return excerpt
