"""The classes that `convert` gives to stock embedding layers.

A converted layer's class derives from its stock class and from this package's `Embedding`, whose
lookup replaces Keras's. It keeps the name of the stock class, by which weight files find a layer.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.frontend.table_warnings import as_integers
from tf_sparse_opt.gathering import pool
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import note_rows
from tf_sparse_opt.keras3.variables import adopt_converted
from tf_sparse_opt.layers import embedding
from tf_sparse_opt.tf_compat import tf_private

_register = keras.saving.register_keras_serializable("tf_sparse_opt", "ConvertedEmbedding")
#: The entry of a converted subclass's config that holds the registered name of its stock class.
_STOCK = "converted_from"


@_register
class Embedding(embedding.Embedding):
    """A converted `keras.layers.Embedding`. As in that, a negative id counts from the end."""

    def call(self, inputs: Any) -> Any:
        return super().call(self._from_start(inputs))

    def quantized_call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().quantized_call(self._from_start(inputs), *args, **kwargs)

    def quantize(self, mode: Any = None, type_check: bool = True, *args: Any, **kwargs: Any) -> Any:
        return super().quantize(mode, type_check and type(self) is not Embedding, *args, **kwargs)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> embedding.Embedding:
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
        """The ids as int64, with each negative one replaced by the id of the row that it means."""
        if isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            return ids.with_values(self._from_start(ids.values))
        ids = tf.cast(as_integers(ids, self.name, self.input_dim), tf.int64)
        return tf.where(ids < 0, ids + tf.constant(self.input_dim, tf.int64), ids)


class _Pooling:
    """A mixin that makes KerasRS's `EmbedReduce` pool as `EmbeddingBag` does.

    Like the stock layer, it pools id 0 too, whatever `mask_zero` is.
    """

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
    """Whether `pool` can serve: the ids have an axis to pool, and one weight each or none."""
    if len(ids.shape) < 2:
        return False
    if weights is None:
        return True
    forms = (tf.RaggedTensor, tf.SparseTensor)
    alike = all(isinstance(ids, form) == isinstance(weights, form) for form in forms)
    return alike and weights.dtype != tf.float64 and ids.shape.is_compatible_with(weights.shape)


@functools.cache
def _class_for(stock: type) -> type[Embedding]:
    """The class that a layer of a stock class has once it is converted."""
    if stock is keras.layers.Embedding:
        return Embedding
    bases: tuple[type, ...] = (stock, Embedding)
    # KerasRS is optional. If it has not been imported, no layer can derive from it.
    reducer = getattr(sys.modules.get("keras_rs.layers"), "EmbedReduce", None)
    if reducer is not None and issubclass(stock, reducer):
        pooling = type(reducer.__name__, (_Pooling, reducer, Embedding), {})
        bases = (pooling,) if stock is reducer else (stock, pooling)

    class Converted(*bases):  # type: ignore[misc]
        """A converted subclass of `keras.layers.Embedding`, whose config names that subclass."""

        def get_config(self) -> dict[str, Any]:
            return {**super().get_config(), _STOCK: keras.saving.get_registered_name(stock)}

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> embedding.Embedding:
            rest = {key: config[key] for key in config if key != _STOCK}
            return embedding.from_config_with_notes(rest, super().from_config)

        def __reduce__(self) -> Any:
            # Pickle cannot import this class, so it is told to call a method of `Embedding`.
            return keras_private.unpickler(Embedding), *super().__reduce__()[1:]

    Converted.__name__ = Converted.__qualname__ = stock.__name__
    # Both classes are saved under one name. It must load as `Embedding`, which is registered last,
    # because a process that loads a file has no `Converted` class yet.
    _register(Converted)
    _register(Embedding)
    return Converted


def obstacle(layer: keras.layers.Embedding) -> str | None:
    """The reason why a stock layer cannot be converted, for the report. None if it can be."""
    if layer.quantization_mode:
        return "it is quantized, so its table is not trained"
    if keras_private.has_own_table(type(layer)):
        return "it computes its own `embeddings`"
    # Only the names in its code show whether a `call` uses `super().call`. A wrong guess costs only
    # speed: the table's value is right however it is read.
    calls_super = all({"super", "call"} <= names for names in _names_in_own_calls(layer))
    if "call" in vars(layer) or not calls_super:
        return "its `call` does its own lookup. Use `super().call` or `tso.gather` in it"
    table = keras_private.embedding_table(layer)
    if layer.built and not (
        isinstance(table, keras.Variable) and table.shape == (layer.input_dim, layer.output_dim)
    ):
        return "it builds its own table"
    if tf_private.is_sharded(keras_private.tf_variable(table)):
        return "its table is partitioned"
    return None


def _names_in_own_calls(layer: keras.layers.Embedding) -> list[set[str]]:
    """For each `call` that overrides Keras's, the global and attribute names that its code uses."""
    kinds = (kind for kind in type(layer).__mro__ if kind not in keras.layers.Embedding.__mro__)
    calls = (inspect.unwrap(vars(kind)["call"]) for kind in kinds if "call" in vars(kind))
    return [set(call.__code__.co_names) if hasattr(call, "__code__") else set() for call in calls]


def also_reads_table(layer: keras.layers.Embedding) -> bool:
    """Whether a stock layer's `call` can use all rows, as `ReversibleEmbedding` does in reverse."""
    return any(names & keras_private.TABLE_ATTRIBUTES for names in _names_in_own_calls(layer))


def convert(layer: keras.layers.Embedding, defers: Callable[[keras.Variable], bool]) -> None:
    """Changes the class of a stock layer for which `obstacle` gives None, and adopts its tables.

    `defers` says of a table whether an optimizer may come to defer its idle steps.
    """
    stock: type = type(layer)
    keras_private.change_class(layer, _class_for(stock))
    for ids in keras_private.symbolic_inputs(layer):
        layer._avoid_xla_for(ids)
    if layer.built:
        factors = [layer.lora_embeddings_a] if layer.lora_enabled else []
        for table in (keras_private.embedding_table(layer), *factors):
            adopt_converted(table, defers(table))
            embedding.drop_zero_regularizer(table)
