"""Sets the learning rates of both parts of a `SplitOptimizer` from one number."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.core.types import Array
from tf_sparse_opt.keras3 import private as keras_private

#: The value of the variable `ratio` until the rates are first set together.
UNKNOWN = -1.0

_FIX = "Set `optimizer.tables.learning_rate` and `optimizer.dense.learning_rate` instead."


def set_rates(
    tables: keras.Optimizer, dense: keras.Optimizer, ratio: keras.Variable, value: Any
) -> None:
    """Sets the learning rate of `dense` to `value`, and scales that of `tables` alike.

    The variable `ratio` holds the rate of `tables` divided by that of `dense`. It preserves the
    proportion while both rates are 0, and keeps rounding errors from adding up. It is computed anew
    if a part's rate has been set directly.
    """
    if callable(value):
        raise TypeError(
            "The learning rate of a SplitOptimizer can only be set to a number. Give a schedule "
            "to each part when you create it."
        )
    rates = {"tables": keras_private.rate_variable(tables)}
    rates["dense"] = keras_private.rate_variable(dense)
    for name, rate in rates.items():
        if rate is None:
            raise TypeError(
                f"The learning rate of this SplitOptimizer cannot be set, because `{name}` follows "
                "a schedule. Give both parts a number, or leave out the callback that sets it."
            )
    if not tf.executing_eagerly():
        raise RuntimeError(
            f"The learning rate of a SplitOptimizer cannot be set in a `tf.function`. {_FIX}"
        )
    value = NON_NEGATIVE.check("learning_rate", value.numpy() if hasattr(value, "numpy") else value)
    of_tables, of_dense = (np.asarray(rate.numpy()) for rate in rates.values())

    def tables_rate_for(rate: Array, factor: float) -> Array:
        return np.asarray(float(rate) * factor, of_tables.dtype)

    factor = float(ratio.numpy())
    if factor == UNKNOWN or of_tables != tables_rate_for(of_dense, factor):
        if not of_dense:
            raise ValueError(
                "The learning rate of this SplitOptimizer cannot be set: that of `dense` is 0, so "
                "the parts have no proportion to keep. For a warm-up, create them with their full "
                f"rates. Otherwise: {_FIX}"
            )
        factor = float(of_tables) / float(of_dense)
    new = np.asarray(value, of_dense.dtype)
    ratio.assign(np.float64(factor))
    rates["dense"].assign(new)
    rates["tables"].assign(tables_rate_for(new, factor))
