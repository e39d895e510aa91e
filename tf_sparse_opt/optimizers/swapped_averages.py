"""The lists of moving averages that `keras.callbacks.SwapEMAWeights` reads from an optimizer."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private


class Averages:
    """The moving averages, brought up to date whenever someone goes through them."""

    def __init__(self, optimizer: Any, averages: list[Any]) -> None:
        self._optimizer, self._averages = optimizer, averages

    def _current(self) -> list[Any]:
        optimizer, parameters = self._optimizer, self._optimizer._registry.current().values()
        mirrors = isinstance(keras_private.strategy(optimizer), tf.distribute.MirroredStrategy)
        if placed := [p.name for p in parameters if p.placed and mirrors]:
            raise ValueError(
                f"Under MirroredStrategy, `SwapEMAWeights` cannot swap {placed}, because of their "
                '`placement`. Leave the callback out, or use `optimizer.get_slot(w, "average")`.'
            )
        optimizer._finish_average(parameters, overwrite=False)
        return self._averages

    def __len__(self) -> int:
        return len(self._averages)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._current())

    def __getitem__(self, index: int) -> Any:
        return self._current()[index]


class SplitAverages:
    """The moving average of each variable, in order. One that has none gets a copy of itself."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __iter__(self) -> Iterator[Any]:
        optimizer = self._optimizer
        averages: dict[Hashable, Any] = {}
        for part in (optimizer.tables, optimizer.dense):
            if part.use_ema:
                keys = map(optimizer._var_key, keras_private.built_variables(part))
                averages.update(zip(keys, keras_private.averages(part), strict=True))
        for variable in keras_private.built_variables(optimizer):
            average = averages.get(optimizer._var_key(variable))
            if average is None:
                inner = keras_private.tf_variable(variable)
                with keras_private.creating_variables(
                    keras_private.strategy(optimizer), colocated_with=inner
                ):
                    average = tf.Variable(tf.convert_to_tensor(inner), trainable=False)
            yield average
