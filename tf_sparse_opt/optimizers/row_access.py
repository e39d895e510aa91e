"""`get_slot` and `reset_rows`, for the optimizers and for what wraps them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tf_sparse_opt.checks import existing_rows
from tf_sparse_opt.engine.features.averaging import AVERAGE
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import describe, name_of
from tf_sparse_opt.optimizers.variable_state import VariableState
from tf_sparse_opt.storage import rows


def inner_optimizers(optimizer: Any) -> list[Any]:
    """Those directly within a loss scaler, or within an optimizer that consists of several."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer.inner_optimizer]
    inner = getattr(optimizer, "_parts", None) or keras_private.members(optimizer)
    return [each for each in inner if each is not optimizer]


def all_optimizers(optimizer: Any) -> Iterator[Any]:
    """The optimizer and all within it. Each wrapper comes before what it wraps."""
    yield optimizer
    for inner in inner_optimizers(optimizer):
        yield from all_optimizers(inner)


def single_optimizers(optimizer: Any) -> Iterator[Any]:
    """Those of `all_optimizers` that wrap no other."""
    return (each for each in all_optimizers(optimizer) if not inner_optimizers(each))


def trainers_of(optimizer: Any, variable: Any) -> Iterator[Any]:
    """The single optimizers that were built with the variable."""
    key = keras_private.variable_key(optimizer, variable)
    for each in single_optimizers(optimizer):
        variables = keras_private.built_variables(each) if each.built else ()
        if any(keras_private.variable_key(each, v) == key for v in variables):
            yield each


def build_if_loaded(optimizer: Any, variables: Sequence[Any]) -> None:
    """Builds an optimizer that holds loaded state, so that its tables know of that state."""
    if any(getattr(each, "_waiting", None) for each in single_optimizers(optimizer)):
        optimizer.build(variables)


class RowAccess:
    def get_slot(self, variable: Any, name: str) -> Any:
        """The variable that holds one of a weight's slots. `tso.gather` reads some of its rows.

        Args:
            variable: A weight that the optimizer was built with.
            name: A slot of the rule, such as Adam's `"m"` and `"v"`; or with `use_ema`,
                `"average"`, which is brought up to date for this call.

        Example:

        >>> w, optimizer = keras.Variable([1.0, 1.0]), tso.Adam(beta_1=0.5)
        >>> optimizer.apply([tf.IndexedSlices(tf.constant([4.0]), tf.constant([1]))], [w])
        >>> print(optimizer.get_slot(w, "m").numpy())
        [0. 2.]
        """
        optimizer, state = self._state_of(variable)
        names = [*(slot.name for slot in optimizer._make_rule().slots), AVERAGE]
        names = [each for each in names if each in state.slots]
        if name not in names:
            raise ValueError(
                f"{type(optimizer).__name__} has the slots {names}. Received: name={name!r}"
            )
        if name == AVERAGE:
            optimizer._finish_average([state.parameter], overwrite=False)
        return state.slots[name]

    def reset_rows(self, variable: Any, ids: Any) -> None:
        """Puts the state of some rows back to its start, at their cost alone. Weights stay.

        That covers the slots, the moving average, and gradients that wait to be applied. With
        `layer.assign_rows`, it gives an id to a new item. It works in a `tf.function` too.

        The step count is shared, so Adam's bias correction does not start over for them.

        Args:
            variable: A weight that the optimizer was built with.
            ids: The rows, as integers of any shape.

        Example:

        >>> w, optimizer = keras.Variable([1.0, 1.0]), tso.Adam(beta_1=0.5)
        >>> optimizer.apply([tf.constant([4.0, 4.0])], [w])
        >>> optimizer.reset_rows(w, [0])
        >>> print(optimizer.get_slot(w, "m").numpy())
        [0. 2.]
        """
        state = self._state_of(variable)[1]
        parameter = state.parameter
        if not parameter.shape:
            raise ValueError(f"Variable '{parameter.name}' is a scalar, and has no rows.")
        ids = existing_rows(ids, parameter.name, parameter.rows)
        state.table.reset_rows(rows.distinct(ids, parameter.rows), state)

    def _state_of(self, variable: Any) -> tuple[Any, VariableState]:
        if isinstance(variable, keras.Layer):
            raise TypeError("`variable` must be a weight, such as `layer.embeddings`, not a layer.")
        describe(variable)  # Raises if it is none.
        optimizer = next(trainers_of(self, variable), None)
        if optimizer is None:
            raise ValueError(
                f"The optimizer has no state for variable '{name_of(variable)}'. Take a step "
                "first, or call `optimizer.build(model.trainable_variables)`."
            )
        if not isinstance(optimizer, RowAccess):
            raise ValueError(
                f"Variable '{name_of(variable)}' is trained by a stock {type(optimizer).__name__}. "
                "Use one of this package's optimizers."
            )
        ours: Any = optimizer
        return ours, ours._registry.states[keras_private.variable_key(ours, variable)]
