"""The warnings that the embedding layers of Keras 3 and Keras 2 share. Each names a remedy."""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf

_SIGNIFICANT_BITS = {tf.bfloat16: 8, tf.float16: 11, tf.float32: 24}


def warn_of_regularizer(layer: str) -> None:
    """Warns that the regularizer of the layer with this name makes each step read the table."""
    warnings.warn(
        f"`embeddings_regularizer` makes every step of layer '{layer}' read the whole table and "
        "makes its gradient dense. To reach only the rows of the batch, use the optimizer's `l2` "
        "(twice the factor of an L2 regularizer) or `weight_decay`, or an `activity_regularizer`.",
        stacklevel=3,
    )


def as_integers(ids: Any, layer: str, rows: int) -> Any:
    """Returns the ids, cast to int64 unless they are integers already.

    Warns if they are floats with too few bits to tell `rows` rows apart. `layer` is the layer's
    name, for that warning.
    """
    dtype = tf.as_dtype(getattr(ids, "dtype", tf.float64))
    exact = 2 ** _SIGNIFICANT_BITS.get(dtype, 64)
    if rows - 1 > exact:
        warnings.warn(
            f"Layer '{layer}' has {rows} rows, but its ids are {dtype.name}, which rounds those "
            f'above {exact} to other rows. Start the model with `keras.Input(..., dtype="int64")`.',
            stacklevel=3,
        )
    return ids if dtype.is_integer else tf.cast(ids, tf.int64)
