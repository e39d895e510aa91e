"""Reading the keys and rows of a Keras lookup layer and the embedding after it."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np


class Vocabulary(NamedTuple):
    keys: list[Any]
    rows: Any
    #: The out-of-vocabulary rows. There may be none.
    unknown: Any
    #: Those of a keyed layer that follow from the pair.
    arguments: dict[str, Any]


def read(lookup: Any, embedding: Any) -> Vocabulary:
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
    return Vocabulary(
        [token.encode(lookup.encoding) for token in tokens] if is_text else tokens,
        rows,
        unknown,
        {
            "output_dim": table.shape[1],
            "key_dtype": "string" if is_text else "int64",
            "mask_key": lookup.mask_token if embedding.mask_zero else None,
        },
    )


def _check(lookup: Any, embedding: Any) -> None:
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
