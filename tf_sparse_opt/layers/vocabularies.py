"""Reading the keys and rows of a Keras lookup layer and the embedding after it."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np

from tf_sparse_opt.core.types import Array


class Vocabulary(NamedTuple):
    """The keys of a lookup layer, and the rows that an embedding layer has for them."""

    keys: list[int] | list[bytes]
    rows: Array
    #: The out-of-vocabulary rows. There may be none.
    unknown: Array
    #: The arguments for a keyed layer that is to replace the two layers.
    arguments: dict[str, Any]


def read(lookup: keras.Layer, embedding: keras.layers.Embedding) -> Vocabulary:
    """Reads an `IntegerLookup` or a `StringLookup`, and the embedding layer that takes its ids."""
    _check(lookup, embedding)
    tokens = lookup.get_vocabulary(include_special_tokens=False)
    table, is_text = np.asarray(embedding.embeddings), isinstance(lookup, keras.layers.StringLookup)
    has_mask = lookup.mask_token is not None
    first = has_mask + lookup.num_oov_indices
    if len(table) < first + len(tokens):
        raise ValueError(
            f"Layer '{lookup.name}' gives {first + len(tokens)} ids, and layer '{embedding.name}' "
            f"has only {len(table)} rows."
        )
    rows, unknown = table[first : first + len(tokens)], table[has_mask:first]
    if has_mask and not embedding.mask_zero:  # Then the padding has a row like any key.
        tokens, rows = [lookup.mask_token, *tokens], np.concatenate([table[:1], rows])
    keys = [token.encode(lookup.encoding) for token in tokens] if is_text else tokens
    arguments = {
        "capacity": max(2 * len(keys), 1),
        "output_dim": table.shape[1],
        "key_dtype": "string" if is_text else "int64",
        "mask_key": lookup.mask_token if embedding.mask_zero else None,
        "dtype": embedding.dtype_policy,
    }
    return Vocabulary(keys, rows, unknown, arguments)


def _check(lookup: keras.Layer, embedding: keras.layers.Embedding) -> None:
    """Raises unless a keyed layer can give what these two layers give."""
    for name, layer, kinds in (
        ("lookup", lookup, (keras.layers.IntegerLookup, keras.layers.StringLookup)),
        ("embedding", embedding, (keras.layers.Embedding,)),
    ):
        if not isinstance(layer, kinds):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"`{name}` must be an {wanted}. Received: {type(layer).__name__}")
    problems = {
        f"layer '{lookup.name}' does not map keys to ids": lookup.invert
        or lookup.output_mode != "int",
        f"layer '{lookup.name}' has no vocabulary": not lookup.get_vocabulary(False),
        f"layer '{embedding.name}' is not built": not embedding.built,
        f"layer '{embedding.name}' is quantized": embedding.quantization_mode,
        f"layer '{embedding.name}' masks id 0, but layer '{lookup.name}' has no `mask_token`": (
            embedding.mask_zero and lookup.mask_token is None
        ),
    }
    for problem in filter(problems.get, problems):
        raise ValueError(f"Cannot make a keyed layer: {problem}.")
