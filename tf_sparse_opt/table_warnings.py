"""The warnings of both front ends' `Embedding` about options that cost table-sized work."""

from __future__ import annotations

import warnings


def warn_of_regularizer(layer: str) -> None:
    warnings.warn(
        f"`embeddings_regularizer` makes every step of layer '{layer}' read the whole table and "
        "makes its gradient dense. To reach only the rows of the batch, use the optimizer's `l2` "
        "(twice the factor of an L2 regularizer) or `weight_decay`, or an `activity_regularizer`.",
        stacklevel=3,
    )
