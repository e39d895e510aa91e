"""The moving averages as `keras.callbacks.SwapEMAWeights` reads them from our optimizers.

That callback iterates over a private attribute of the optimizer, and expects an average for each
variable that the optimizer was built with, in that order.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import keras
import tensorflow as tf

from tf_sparse_opt.engine.features.averaging import AVERAGE
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.private import variable_key


class Averages:
    """An iterable of a `SparseOptimizer`'s moving averages. Iterating brings them up to date."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer

    def __iter__(self) -> Iterator[keras.Variable | None]:
        optimizer = self._optimizer
        parameters = optimizer._registry.parameters().values()
        mirrors = isinstance(keras_private.strategy(optimizer), tf.distribute.MirroredStrategy)
        if placed := [p.name for p in parameters if p.placed and mirrors]:
            raise ValueError(
                f"Under MirroredStrategy, `SwapEMAWeights` cannot swap {placed}, because of their "
                '`placement`. Leave the callback out, or use `optimizer.get_slot(w, "average")`.'
            )
        optimizer._finish_average(parameters, overwrite=False)
        return (state.slots.get(AVERAGE) for state in optimizer._registry.states.values())


class SplitAverages:
    """The moving averages of both parts of a `SplitOptimizer`.

    A variable without an average gets a temporary copy of itself, so a swap leaves it as it is.
    """

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer

    def __iter__(self) -> Iterator[keras.Variable | tf.Variable]:
        optimizer = self._optimizer
        averages: dict[Hashable, keras.Variable | None] = {}
        for part in (optimizer.tables, optimizer.dense):
            if part.use_ema:
                keys = (variable_key(part, each) for each in keras_private.built_variables(part))
                averages.update(zip(keys, keras_private.averages(part), strict=True))
        for variable in keras_private.built_variables(optimizer):
            average = averages.get(variable_key(optimizer, variable))
            if average is None:
                inner = keras_private.tf_variable(variable)
                with keras_private.creating_variables(
                    keras_private.strategy(optimizer), colocated_with=inner
                ):
                    average = tf.Variable(tf.convert_to_tensor(inner), trainable=False)
            yield average
