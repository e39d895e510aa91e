"""Setting the learning rates of both parts of a `SplitOptimizer` with one number."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.keras3 import private as keras_private

#: The ratio until the rates are first set together.
UNKNOWN = -1.0

_FIX = "Set `optimizer.tables.learning_rate` and `optimizer.dense.learning_rate` instead."


def set_rates(tables: Any, dense: Any, ratio: Any, value: Any) -> None:
    """Gives `dense` this rate, and `tables` the one in proportion.

    The variable `ratio` keeps the proportion while both rates are 0, and keeps rounding errors from
    adding up. It is taken afresh if a part's rate was set by itself.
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

    def following(rate: Any, factor: float) -> Any:
        return np.asarray(float(rate) * factor, of_tables.dtype)

    factor = float(ratio.numpy())
    if factor == UNKNOWN or of_tables != following(of_dense, factor):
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
    rates["tables"].assign(following(new, factor))
