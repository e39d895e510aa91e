"""What the config of an embedding layer says about its table, besides the layer's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import RowPenalty, penalize_rows

_KEY = "table_notes"


def notes_of(layer: Any) -> dict[str, Any]:
    """Entries for the config. Most layers have none."""
    notes: dict[str, Any] = {}
    if layer._is_tied:  # Keras loses track of a layer that also occurs in a nested model.
        notes["tie"] = id(layer)
    table = keras_private.embedding_table(layer)
    if isinstance(getattr(table, "regularizer", None), RowPenalty) or layer._confines_regularizer:
        notes["penalty"] = "rows"
    return {_KEY: notes} if notes else {}


def restored(config: dict[str, Any], make: Callable[[dict[str, Any]], Any]) -> Any:
    """The layer that `make` creates from the rest of the config, unless it is loaded already."""
    notes, arguments = config.get(_KEY), {key: config[key] for key in config if key != _KEY}
    if not notes:
        return make(arguments)
    # These are set afterwards, since the constructor would warn of a pass over the table.
    regularizer = arguments.pop("embeddings_regularizer", None) if "penalty" in notes else None
    if "l2" in notes:  # In format 1, `convert` moved a regularizer into the optimizer.
        regularizer = keras.regularizers.L2(notes["l2"] / 2)

    def create() -> Any:
        layer = make(arguments)
        if regularizer is not None:
            layer.embeddings_regularizer = keras.regularizers.get(regularizer)
            layer._confines_regularizer = "penalty" in notes
            if layer.built:
                keras_private.embedding_table(layer).regularizer = layer.embeddings_regularizer
                confine_if_noted(layer)
        return layer

    return keras_private.once_per_load(notes["tie"], create) if "tie" in notes else create()


def confine_if_noted(layer: Any) -> None:
    """For a layer that has just been built."""
    if layer._confines_regularizer and not layer.quantization_mode:
        penalize_rows(keras_private.embedding_table(layer), True)
    layer._confines_regularizer = False
