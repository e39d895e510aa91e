"""`Embedding` for Keras 3."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.frontend.table_warnings import as_integers, warn_of_regularizer
from tf_sparse_opt.gathering import gather
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import RowPenalty, is_zero, note_rows, penalize_rows
from tf_sparse_opt.keras3.variables import adopt
from tf_sparse_opt.layers.quantized import quantized_rows
from tf_sparse_opt.layers.table_owner import TableOwner

#: The entry of a config that says what the constructor's arguments do not. Most layers have none.
#: Within it, "tie" is a number that is the same wherever one file repeats one layer, and "penalty"
#: is there if the regularizer covers only the rows of the batch.
_NOTES = "table_notes"


@keras.saving.register_keras_serializable("tf_sparse_opt")
class Embedding(TableOwner, keras_private.NoticesModelCalls, keras.layers.Embedding):
    """`keras.layers.Embedding` that never reads, copies or casts the whole table.

    It has the same arguments, masking and weight files. An id that is too large is an error. So is
    an id below zero, which the Keras layer counts from the end of the table.

    Args:
        placement: Where the table and its optimizer state lie. `"replicated"`: on every device of
            the strategy. `"sharded"`: each device of each worker holds some of the rows.
            `"host"`: once, in the CPU's memory.
        *args, **kwargs: As for `keras.layers.Embedding`.

    Example:

    >>> layer = tso.layers.Embedding(1_000_000, 8, mask_zero=True)
    >>> layer(tf.constant([[7, 999_999, 0]])).shape
    TensorShape([1, 3, 8])
    """

    #: Whether a `SampledSoftmax` holds this layer too.
    _is_tied = False
    #: Whether `build` is to confine the regularizer to the rows of the batch, as a config asked.
    _confines_regularizer = False
    _table_names, _size_name = ("embeddings", "lora_embeddings_a"), "input_dim"
    _initializer_name = "embeddings_initializer"

    def __init__(self, *args: Any, placement: str = "replicated", **kwargs: Any) -> None:
        super().__init__(*args, placement=placement, **kwargs)
        if not is_zero(self.embeddings_regularizer):
            warn_of_regularizer(self.name)

    def build(self, input_shape: Any = None) -> None:
        super().build(input_shape)
        adopt(self._table_variable())
        drop_zero_regularizer(self._table_variable())
        self._confine_regularizer_if_asked()

    def _confine_regularizer_if_asked(self) -> None:
        if self._confines_regularizer and not self.quantization_mode:
            penalize_rows(self._table_variable(), confined=True)
        self._confines_regularizer = False

    def _row_penalty(self) -> RowPenalty | None:
        """The table's regularizer, if that is confined to the rows of the batch."""
        regularizer = getattr(self._table_variable(), "regularizer", None)
        return regularizer if isinstance(regularizer, RowPenalty) else None

    def _on_model_call(self) -> None:
        if penalty := self._row_penalty():
            penalty.ids.clear()

    def get_config(self) -> dict[str, Any]:
        notes: dict[str, Any] = {}
        if self._is_tied:  # Keras loses track of a layer that also occurs in a nested model.
            notes["tie"] = id(self)
        if self._row_penalty() or self._confines_regularizer:
            notes["penalty"] = "rows"
        return super().get_config() | ({_NOTES: notes} if notes else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Embedding:
        return from_config_with_notes(config, super().from_config)

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        super().enable_lora(*args, **kwargs)
        adopt(self.lora_embeddings_a)
        drop_zero_regularizer(self.lora_embeddings_a)

    def quantize(self, mode: Any = None, type_check: bool = True, *args: Any, **kwargs: Any) -> Any:
        # Keras refuses to quantize a subclass, whose `call` it would bypass. That is safe for this
        # class, which has a `quantized_call` of its own.
        return super().quantize(mode, type_check and type(self) is not Embedding, *args, **kwargs)

    def quantized_call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = as_integers(inputs, self.name, self.input_dim)
        return quantized_rows(self, inputs, *args, **kwargs)

    def call(self, inputs: Any) -> Any:
        rows = rows_of(self, as_integers(inputs, self.name, self.input_dim))
        return tf.cast(rows, self.compute_dtype)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._avoid_xla_for(inputs)
        return super().compute_output_spec(inputs, *args, **kwargs)

    def _avoid_xla_for(self, ids: keras.KerasTensor) -> None:
        """Keeps `compile` from choosing XLA if the symbolic ids are sparse or ragged.

        XLA would compile the step anew for each number of ids.
        """
        if getattr(ids, "sparse", False) or getattr(ids, "ragged", False):
            self.supports_jit = False

    def prepare_resize(self, size: int) -> Callable[[], None]:
        if not getattr(self, "tie_weights", True):  # A converted `ReversibleEmbedding`.
            raise ValueError(
                f"Cannot resize layer '{self.name}': it has a second table, for `reverse=True`."
            )
        return super().prepare_resize(size)

    def _table_variable(self) -> keras.Variable:
        return keras_private.embedding_table(self)

    def _why_not_plain(self) -> str | None:
        if self.quantization_mode:
            return "it is quantized"
        return "it has LoRA enabled" if self.lora_enabled else None


def from_config_with_notes(
    config: dict[str, Any], from_config: Callable[[dict[str, Any]], Embedding]
) -> Embedding:
    """Creates a layer with a stock `from_config`, and then applies the config's `_NOTES` to it.

    A tied layer that the file being loaded has created already is returned as it is.
    """
    arguments = dict(config)
    notes = arguments.pop(_NOTES, None) or {}
    # The regularizer is set afterwards, since the constructor would warn of a pass over the table.
    regularizer = arguments.pop("embeddings_regularizer", None) if "penalty" in notes else None
    if "l2" in notes:  # In format 1, `convert` moved a regularizer into the optimizer.
        regularizer = keras.regularizers.L2(notes["l2"] / 2)

    def create() -> Embedding:
        layer = from_config(arguments)
        if regularizer is not None:
            layer.embeddings_regularizer = keras.regularizers.get(regularizer)
            layer._confines_regularizer = "penalty" in notes
            if layer.built:
                layer._table_variable().regularizer = layer.embeddings_regularizer
                layer._confine_regularizer_if_asked()
        return layer

    return keras_private.once_per_load(notes["tie"], create) if "tie" in notes else create()


def drop_zero_regularizer(variable: keras.Variable) -> None:
    """Removes a regularizer whose factors are zero, which would read the table for nothing."""
    if is_zero(variable.regularizer):
        variable.regularizer = None


def rows_of(layer: keras.layers.Embedding, ids: Any) -> Any:
    """Looks up ids in an embedding layer, stock or ours, with no cast to its compute dtype."""
    if layer.quantization_mode:
        return quantized_rows(layer, ids)
    note_rows(table := keras_private.embedding_table(layer), ids)
    rows = gather(table, ids)
    if layer.lora_enabled:
        return with_lora(layer, rows, gather(layer.lora_embeddings_a, ids))
    return rows


def with_lora(layer: keras.layers.Embedding, rows: Any, factors: Any) -> Any:
    """Adds LoRA's correction to rows. `factors` are the matching rows of `lora_embeddings_a`."""
    scale = getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank
    b = scale * tf.cast(layer.lora_embeddings_b, factors.dtype)
    change = tf.ragged.map_flat_values(lambda a: tf.tensordot(a, b, 1), factors)
    return tf.cast(rows, change.dtype) + change
