"""Finds the optimizers within a wrapper, and gives users access to their state for rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.checks import existing_rows
from tf_sparse_opt.engine.features.averaging import AVERAGE
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import describe, name_of
from tf_sparse_opt.optimizers.variable_state import VariableState
from tf_sparse_opt.storage import rows


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers directly in a loss scaler, `SplitOptimizer` or `MultiOptimizer`."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer.inner_optimizer]
    inner = getattr(optimizer, "_parts", None) or keras_private.members(optimizer)
    return [each for each in inner if each is not optimizer]


def all_optimizers(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    """Yields the optimizer and all within it. Each wrapper comes before what it wraps."""
    yield optimizer
    for inner in inner_optimizers(optimizer):
        yield from all_optimizers(inner)


def single_optimizers(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    """Yields the optimizers that wrap no other: this one itself, or the innermost within it."""
    return (each for each in all_optimizers(optimizer) if not inner_optimizers(each))


def trainers_of(optimizer: keras.Optimizer, variable: keras.Variable) -> Iterator[keras.Optimizer]:
    """Yields each of `single_optimizers` that was built with the variable."""
    key = keras_private.variable_key(optimizer, variable)
    for each in single_optimizers(optimizer):
        variables = keras_private.built_variables(each) if each.built else ()
        if any(keras_private.variable_key(each, v) == key for v in variables):
            yield each


def build_if_loaded(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    """Builds an optimizer whose loaded state waits for `build`, so that tables can reach it."""
    if any(getattr(each, "_waiting", None) for each in single_optimizers(optimizer)):
        optimizer.build(variables)


def _states_in(optimizer: keras.Optimizer) -> dict[Hashable, VariableState]:
    """Returns a single optimizer's state for each variable, by key. A stock one has none."""
    return optimizer._registry.states if hasattr(optimizer, "_registry") else {}


class RowAccess:
    """Mixin with `flush`, `get_slot` and `reset_rows`, for our optimizers and their wrappers."""

    @tf.autograph.experimental.do_not_convert
    def flush(self) -> None:
        """Applies all deferred idle steps to the stored rows. Does nothing if none are pending.

        You rarely need it: reads and saved files are up to date without it, and the end of `fit`
        calls it. Call it before a save if a resumed run must equal an unbroken one bit for bit. It
        also makes lookups cheaper until the next step.
        `tso.LossScaleOptimizer` and `SplitOptimizer` flush all optimizers within them.

        Example:

        >>> w = keras.Variable([1.0, 1.0])
        >>> optimizer = tso.SGD(0.5, weight_decay=1.0, idle_rows="defer")
        >>> with tf.GradientTape() as tape:
        ...     loss = tf.reduce_sum(tso.gather(w, [0]))
        >>> optimizer.apply(tape.gradient(loss, [w]), [w])
        >>> optimizer.flush()
        >>> print(w.numpy())
        [0.  0.5]
        """
        for optimizer in single_optimizers(self):
            for state in _states_in(optimizer).values():
                state.table.flush()

    def get_slot(self, variable: keras.Variable, name: str) -> keras.Variable:
        """Returns the variable that holds one slot of a weight.

        To read only some rows of a large slot, pass it to `tso.gather`.

        Args:
            variable: A weight that the optimizer was built with.
            name: The name of a slot of the rule, such as Adam's `"m"` or `"v"`. With `use_ema`, it
                may also be `"average"` for the moving average, which this call brings up to date.
                Any other name raises an error that lists the valid ones.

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

    def reset_rows(self, variable: keras.Variable, ids: Any) -> None:
        """Resets the optimizer state of some rows to its initial values. Their weights stay.

        It resets the rows' slots, moving average and accumulated gradients, at a cost that follows
        the number of ids. Together with `layer.assign_rows`, it lets you reuse an id for a new
        item. It also works in a `tf.function`.

        All rows have one step count, so Adam's bias correction does not start over for these rows.

        Args:
            variable: A weight that the optimizer was built with.
            ids: The ids of the rows, as integers of any shape. They may repeat.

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

    def _state_of(self, variable: keras.Variable) -> tuple[keras.Optimizer, VariableState]:
        """Returns the single optimizer that trains the variable, and its state for it."""
        if isinstance(variable, keras.Layer):
            raise TypeError("`variable` must be a weight, such as `layer.embeddings`, not a layer.")
        describe(variable)  # Raises if it is not a variable.
        optimizer = next(trainers_of(self, variable), None)
        if optimizer is None:
            raise ValueError(
                f"The optimizer has no state for variable '{name_of(variable)}'. Take a step "
                "first, or call `optimizer.build(model.trainable_variables)`."
            )
        if not (states := _states_in(optimizer)):
            raise ValueError(
                f"Variable '{name_of(variable)}' is trained by a stock {type(optimizer).__name__}. "
                "Use one of this package's optimizers."
            )
        return optimizer, states[keras_private.variable_key(self, variable)]
