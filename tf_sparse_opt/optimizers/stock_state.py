"""Converts the state of a stock optimizer into that of this package's class of the same name.

The state comes from a file, or from memory during `convert`. It records no roles, so each variable
is recognised by its position and shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.engine.features import accumulation, averaging
from tf_sparse_opt.keras3 import weight_files
from tf_sparse_opt.optimizers.layout import entry
from tf_sparse_opt.optimizers.saving import check_fit
from tf_sparse_opt.state.description import Optimizer
from tf_sparse_opt.state.fitting import misfit
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tables.row_set import RowSet


class StockSlot(NamedTuple):
    """The meaning of one state variable of a stock optimizer."""

    #: The position of the weight that it belongs to; -1 for Nadam's scalar, which has no weight.
    place: int
    #: The name of the matching state variable in this package.
    name: str
    shape: tuple[int, ...]


def possible_orders(
    optimizer: keras.Optimizer, parameters: Sequence[Parameter]
) -> list[list[StockSlot]]:
    """Returns the orders in which the stock counterpart of our `optimizer` may keep its state.

    The first is that of current Keras, and the second that of files from before Keras 3.10. None
    includes the step count or the learning rate.
    """
    names = {slot.name for slot in optimizer._make_rule().slots}
    ordered = optimizer._state_in_keras_order(parameters)
    slots = [StockSlot(i, spec.name, spec.shape) for i, spec in ordered if spec.name in names]
    wanted = [averaging.AVERAGE] * optimizer.use_ema
    wanted += [accumulation.SUM] * bool(optimizer.gradient_accumulation_steps)
    by_name = [StockSlot(i, name, p.shape) for name in wanted for i, p in enumerate(parameters)]
    by_place = sorted(by_name, key=lambda entry: entry.place)
    scalar = [StockSlot(-1, "", ())] * optimizer._stock_has_a_scalar
    newer = [e for e in by_name if e.name == accumulation.SUM or not parameters[e.place].overwrite]
    orders = [newer + slots + scalar, by_place + scalar + slots]
    # Inside Keras's loss scaler, Nadam does not track its scalar.
    return orders + [[e for e in order if e not in scalar] for order in orders if scalar]


def described(values: Sequence[Any]) -> Optimizer:
    """Describes variables by their order and shapes, which is all that stock state tells."""
    entries = (entry(i, f"number {i}", "variable", value.shape) for i, value in enumerate(values))
    return Optimizer("", tuple(entries))


def restore(optimizer: keras.Optimizer, store: Any, first: int) -> bool:
    """Does the work of `SavedState._restore` for a store that a stock optimizer wrote."""
    values, counters = weight_files.Store(store).values(), optimizer._counters()
    saved, parameters = described(values), list(optimizer._registry.parameters().values())
    # If it was saved before it was built, and no step has been taken here either, nothing is lost.
    is_unused = len(values) == len(counters) and not (values[0] or counters[0].numpy())
    orders = [[]] if is_unused else possible_orders(optimizer, parameters)
    fitting = (each for each in orders if not misfit(saved, described([*counters, *each])))
    order = next(fitting, orders[0])
    if not check_fit(optimizer.name, saved, described([*counters, *order])):
        return False
    for variable, value in list(zip(counters, values, strict=False))[first:]:
        variable.assign(value)
    if not is_unused:
        assign_slots(optimizer, order, values[len(counters) :])
    return True


def assign_slots(
    optimizer: keras.Optimizer, order: Sequence[StockSlot], values: Sequence[Any]
) -> None:
    """Gives our optimizer the state of a stock one. `order` has the meaning of each value.

    The optimizer must be built, and have the right step count already.
    """
    calls = int(optimizer._step_count())
    for place, state in enumerate(optimizer._registry.states.values()):
        parameter = state.parameter
        own = {e.name: value for e, value in zip(order, values, strict=True) if e.place == place}
        with tf.device(HOST):  # The device may have no room for a second copy of a slot.
            for each in RowSet.all_of(parameter):
                each.clear(None)
            slots = {name: _tensor(value, parameter) for name, value in own.items()}
            average = slots.pop(averaging.AVERAGE, None)
            total = slots.pop(accumulation.SUM, None)
            for name, value in (slots and optimizer._from_stock_slots(slots)).items():
                state.slots[name].assign(value)
            if average is not None and averaging.AVERAGE in state.slots:
                averaging.start_from(parameter, average, calls)
            if total is not None:
                is_waiting = bool(calls % optimizer.gradient_accumulation_steps)
                accumulation.start_from(parameter, total, is_waiting)


def _tensor(value: Any, parameter: Parameter) -> tf.Tensor:
    """Reads a value in the compute dtype. Keras keeps the slots of 16-bit weights in 16 bits."""
    is_read = tf.is_tensor(value) or isinstance(value, np.ndarray)
    value = value if is_read else weight_files.read_whole(value)
    return tf.cast(tf.convert_to_tensor(value), parameter.compute_dtype)
