"""What `convert` makes of a stock embedding layer: its class, with our lookup mixed in beneath.

Each such class keeps the name of the stock one, by which weight files find a layer.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.frontend.table_warnings import as_integers
from tf_sparse_opt.gathering import pool
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import note_rows
from tf_sparse_opt.keras3.variables import adopt_converted
from tf_sparse_opt.layers import embedding, table_notes
from tf_sparse_opt.tf_compat import tf_private

_register = keras.saving.register_keras_serializable("tf_sparse_opt", "ConvertedEmbedding")
#: In the config of a subclass, the name under which Keras knows the stock class.
_STOCK = "converted_from"


@_register
class Embedding(embedding.Embedding):
    """As in the stock layer, an id below zero counts from the end of the table."""

    def call(self, inputs: Any) -> Any:
        return super().call(self._from_start(inputs))

    def quantized_call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().quantized_call(self._from_start(inputs), *args, **kwargs)

    def quantize(self, mode: Any = None, type_check: bool = True, *args: Any, **kwargs: Any) -> Any:
        return super().quantize(mode, type_check and type(self) is not Embedding, *args, **kwargs)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if _STOCK not in config:
            return super().from_config(config)
        name = config[_STOCK]
        stock = keras.saving.get_registered_object(name) or getattr(keras.layers, name, None)
        if stock is None:
            raise ValueError(
                f"Layer '{config.get('name')}' was converted from '{config[_STOCK]}', which Keras "
                "does not know. Import the module that registers it, or pass `custom_objects`."
            )
        return _class_for(stock).from_config(config)

    def _from_start(self, ids: Any) -> Any:
        if isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            return ids.with_values(self._from_start(ids.values))
        ids = tf.cast(as_integers(ids, self.name, self.input_dim), tf.int64)
        return tf.where(ids < 0, ids + tf.constant(self.input_dim, tf.int64), ids)


class _Pooling:
    """KerasRS's `EmbedReduce` through the fused bag. It pools id 0 too, whatever `mask_zero` is."""

    def call(self: Any, inputs: Any, weights: Any = None) -> Any:
        if self.lora_enabled or not _is_plain_pooling(inputs, weights):
            return super().call(inputs, weights)  # type: ignore[misc]
        ids, dtype = self._from_start(inputs), self.compute_dtype
        if weights is not None:
            dtype = keras.backend.result_type(dtype, weights.dtype)
        if isinstance(weights, tf.SparseTensor):  # The weights say which entries count.
            padded = tf.sparse.to_dense(ids, validate_indices=False)
            ids = weights.with_values(tf.gather_nd(padded, weights.indices))
            ids.set_shape(inputs.shape)
        table = keras_private.embedding_table(self)
        note_rows(table, ids)
        return tf.cast(pool(table, ids, weights, self.combiner, mask_zero=False), dtype)


def _is_plain_pooling(ids: Any, weights: Any) -> bool:
    """Whether there is an axis to pool, and a weight for each id if any."""
    if len(ids.shape) < 2:
        return False
    if weights is None:
        return True
    forms = (tf.RaggedTensor, tf.SparseTensor)
    alike = all(isinstance(ids, form) == isinstance(weights, form) for form in forms)
    return alike and weights.dtype != tf.float64 and ids.shape.is_compatible_with(weights.shape)


def _is_embed_reduce(kind: type) -> bool:
    return kind.__name__ == "EmbedReduce" and kind.__module__.startswith("keras_rs.")


@functools.cache
def _class_for(stock: type) -> Any:
    if stock is keras.layers.Embedding:
        return Embedding
    bases: tuple[type, ...] = (stock, Embedding)
    if reducer := next(filter(_is_embed_reduce, stock.__mro__), None):
        pooling = type(reducer.__name__, (_Pooling, reducer, Embedding), {})
        bases = (pooling,) if stock is reducer else (stock, pooling)

    class Converted(*bases):  # type: ignore[misc]
        def get_config(self) -> dict[str, Any]:
            return {**super().get_config(), _STOCK: keras.saving.get_registered_name(stock)}

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            rest = {key: config[key] for key in config if key != _STOCK}
            return table_notes.restored(rest, super().from_config)

        def __reduce__(self) -> Any:
            return Embedding._unpickle_model, *super().__reduce__()[1:]  # This class has no name.

    Converted.__name__ = Converted.__qualname__ = stock.__name__
    # Files are to name `Embedding`, since a process that loads them has no such class yet.
    _register(Converted)
    _register(Embedding)
    return Converted


def obstacle(layer: keras.layers.Embedding) -> str | None:
    """Why a stock layer cannot read through this package, if so."""
    if layer.quantization_mode:
        return "it is quantized, so its table is not trained"
    if keras_private.has_own_table(type(layer)):
        return "it computes its own `embeddings`"
    # A wrong guess costs only speed: the table's value is right however it is read.
    if "call" in vars(layer) or not all(
        {"super", "call"} <= _names_in(c) for c in _own_calls(layer)
    ):
        return "its `call` does its own lookup. Use `super().call` or `tso.gather` in it"
    table = keras_private.embedding_table(layer)
    if layer.built and not (
        isinstance(table, keras.Variable) and table.shape == (layer.input_dim, layer.output_dim)
    ):
        return "it builds its own table"
    if tf_private.is_sharded(keras_private.tf_variable(table)):
        return "its table is partitioned"
    return None


def _names_in(call: Any) -> set[str]:
    return set(getattr(getattr(inspect.unwrap(call), "__code__", None), "co_names", ()))


def _own_calls(layer: keras.layers.Embedding) -> list[Any]:
    """The `call` of each subclass that the layer has."""
    kinds = (kind for kind in type(layer).__mro__ if kind not in keras.layers.Embedding.__mro__)
    return [vars(kind)["call"] for kind in kinds if "call" in vars(kind)]


def also_reads_table(layer: keras.layers.Embedding) -> bool:
    """Whether a stock layer's `call` can use all rows, as `ReversibleEmbedding` does in reverse."""
    return any(_names_in(call) & {"embeddings", "_embeddings"} for call in _own_calls(layer))


def convert(layer: keras.layers.Embedding, defers: Callable[[Any], bool]) -> None:
    """Changes the class of a stock layer that has no obstacle.

    `defers` says whether a table's steps may come to be deferred.
    """
    stock: type = type(layer)
    keras_private.change_class(layer, _class_for(stock))
    for ids in keras_private.symbolic_inputs(layer):
        layer._note_form(ids)
    if layer.built:
        factors = [layer.lora_embeddings_a] if layer.lora_enabled else []
        for table in (keras_private.embedding_table(layer), *factors):
            adopt_converted(table, defers(table))
            embedding.drop_zero_regularizer(table)
