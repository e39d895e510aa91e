"""`Embedding` for Keras 3."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.frontend.table_warnings import as_integers, warn_of_regularizer
from tf_sparse_opt.gathering import gather
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import RowPenalty, is_zero, note_rows
from tf_sparse_opt.keras3.variables import require_tensorflow
from tf_sparse_opt.layers import table_notes
from tf_sparse_opt.layers.quantized import quantized_rows
from tf_sparse_opt.layers.table_owner import TableOwner
from tf_sparse_opt.tables.placement import check as check_placement


@keras.saving.register_keras_serializable("tf_sparse_opt")
class Embedding(TableOwner, keras.layers.Embedding):
    """`keras.layers.Embedding` that never reads, copies or casts the whole table.

    It has the same arguments, masking and weight files. An id below zero is an error, as is one
    that is too large; the Keras layer counts those from the end of the table.

    Args:
        placement: Where the table and its optimizer's state lie. `"replicated"`: on every device
            of the strategy. `"sharded"`: each device of each worker holds a share of the rows.
            `"host"`: once, in the CPU's memory.
        *args, **kwargs: As for `keras.layers.Embedding`.

    Example:

    >>> layer = tso.layers.Embedding(1_000_000, 8, mask_zero=True)
    >>> layer(tf.constant([[7, 999_999, 0]])).shape
    TensorShape([1, 3, 8])
    """

    #: Whether a softmax layer holds it too.
    _is_tied = False
    #: Until it is built: whether its regularizer is for the rows of the batch alone.
    _confines_regularizer = False
    _table_names, _size_name = ("embeddings", "lora_embeddings_a"), "input_dim"
    _initializer_name = "embeddings_initializer"

    def __init__(self, *args: Any, placement: str = "replicated", **kwargs: Any) -> None:
        require_tensorflow("Embedding")
        self.placement = check_placement(placement)  # Given `weights`, Keras builds at once.
        super().__init__(*args, **kwargs)
        self._place(placement)
        if not is_zero(self.embeddings_regularizer):
            warn_of_regularizer(self.name)

    def build(self, input_shape: Any = None) -> None:
        super().build(input_shape)
        self._declare_table(keras_private.embedding_table(self))
        table_notes.confine_if_noted(self)

    def _clear_losses(self) -> None:
        super()._clear_losses()
        table = keras_private.embedding_table(self)
        if isinstance(penalty := getattr(table, "regularizer", None), RowPenalty):
            penalty.ids.clear()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **table_notes.notes_of(self)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return table_notes.restored(config, super().from_config)

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        super().enable_lora(*args, **kwargs)
        self._declare_table(self.lora_embeddings_a)

    def quantize(self, mode: Any = None, type_check: bool = True, *args: Any, **kwargs: Any) -> Any:
        # Keras refuses subclasses, whose `call` it would bypass. Ours computes the same as its own.
        return super().quantize(mode, type_check and type(self) is not Embedding, *args, **kwargs)

    def quantized_call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = as_integers(inputs, self.name, self.input_dim)
        return quantized_rows(self, inputs, *args, **kwargs)

    def call(self, inputs: Any) -> Any:
        rows = rows_of(self, as_integers(inputs, self.name, self.input_dim))
        return tf.cast(rows, self.compute_dtype)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_form(inputs)
        return super().compute_output_spec(inputs, *args, **kwargs)

    def _note_form(self, ids: Any) -> None:
        """Keeps `compile` from choosing XLA, which would compile anew for each number of ids."""
        if getattr(ids, "sparse", False) or getattr(ids, "ragged", False):
            self.supports_jit = False

    def _table(self) -> tuple[Any, Any]:
        return keras_private.embedding_table(self), self.embeddings_initializer

    def _why_not_resized(self) -> str | None:
        untied = not getattr(self, "tie_weights", True)
        return "it has a second table, for `reverse=True`" if untied else None

    def _why_not_plain(self) -> str | None:
        if self.quantization_mode:
            return "it is quantized"
        return "it has LoRA enabled" if self.lora_enabled else None

    def _declare_table(self, variable: Any) -> None:
        super()._declare_table(variable)
        drop_zero_regularizer(variable)


def drop_zero_regularizer(variable: Any) -> None:
    if is_zero(variable.regularizer):  # It would read the whole table, for nothing.
        variable.regularizer = None


def rows_of(layer: Any, ids: Any) -> Any:
    """The rows of any Keras embedding layer, before they are cast to its compute dtype."""
    if layer.quantization_mode:
        return quantized_rows(layer, ids)
    note_rows(table := keras_private.embedding_table(layer), ids)
    rows = gather(table, ids)
    return (
        with_lora(layer, rows, gather(layer.lora_embeddings_a, ids)) if layer.lora_enabled else rows
    )


def with_lora(layer: Any, rows: Any, factors: Any) -> Any:
    scale = getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank
    b = scale * tf.cast(layer.lora_embeddings_b, factors.dtype)
    change = tf.ragged.map_flat_values(lambda a: tf.tensordot(a, b, 1), factors)
    return tf.cast(rows, change.dtype) + change
