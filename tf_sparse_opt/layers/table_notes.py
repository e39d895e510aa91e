"""What the config of an embedding layer says about its table, besides the layer's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.tables.table import Table

_KEY = "table_notes"


def notes_of(layer: Any) -> dict[str, Any]:
    """Entries for the config. Most layers have none."""
    notes: dict[str, Any] = {}
    if layer._is_tied:  # Keras loses track of a layer that also occurs in a nested model.
        notes["tie"] = id(layer)
    table = keras_private.tf_variable(keras_private.embedding_table(layer))
    if table is not None and Table.of(table).l2 and layer.embeddings_regularizer is None:
        notes["l2"] = Table.of(table).l2  # For a model that is loaded without its optimizer.
    return {_KEY: notes} if notes else {}


def restored(config: dict[str, Any], make: Callable[[dict[str, Any]], Any]) -> Any:
    """The layer that `make` creates from the rest of the config, unless it is loaded already."""
    notes, arguments = config.get(_KEY), {key: config[key] for key in config if key != _KEY}
    if not notes:
        return make(arguments)
    if "tie" in notes:
        layer = keras_private.once_per_load(notes["tie"], lambda: make(arguments))
    else:
        layer = make(arguments)
    layer._l2_when_saved = notes.get("l2", 0.0)
    return layer
