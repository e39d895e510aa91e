"""The state of a stock optimizer, from a file or in memory, as that of its namesake here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Entry(NamedTuple):
    """What one variable of a stock optimizer is for."""

    #: The place of the weight that it belongs to, and its name here. Nadam has one for no weight.
    place: int
    name: str
    shape: tuple[int, ...]


def layouts(optimizer: Any, parameters: Sequence[Parameter]) -> list[list[Entry]]:
    """The orders that its namesake's state has: now, and in files from before Keras 3.10."""
    names = {slot.name for slot in optimizer._make_rule().slots}
    ordered = optimizer._state_in_keras_order(parameters)
    slots = [Entry(i, spec.name, spec.shape) for i, spec in ordered if spec.name in names]
    wanted = [averaging.AVERAGE] * optimizer.use_ema
    wanted += [accumulation.SUM] * bool(optimizer.gradient_accumulation_steps)
    by_name = [Entry(i, name, p.shape) for name in wanted for i, p in enumerate(parameters)]
    by_place = sorted(by_name, key=lambda entry: entry.place)
    scalar = [Entry(-1, "", ())] * optimizer._stock_has_a_scalar
    newer = [e for e in by_name if e.name == accumulation.SUM or not parameters[e.place].overwrite]
    orders = [newer + slots + scalar, by_place + scalar + slots]
    # Inside Keras's loss scaler, Nadam does not track its scalar.
    return orders + [[e for e in order if e not in scalar] for order in orders if scalar]


def described(values: Sequence[Any]) -> Optimizer:
    """A stock optimizer's state tells only the order and the shapes of its variables."""
    entries = (entry(i, f"number {i}", "variable", value.shape) for i, value in enumerate(values))
    return Optimizer("", tuple(entries))


def restore(optimizer: Any, store: Any, first: int) -> bool:
    """As `SavedState._restore`, for a file that a stock optimizer wrote."""
    values, counters = weight_files.Store(store).values(), optimizer._counters()
    saved, orders = described(values), layouts(optimizer, [*optimizer._registry.current().values()])
    # If it was saved before it was built, and no step has been taken here either, nothing is lost.
    is_unused = len(values) == len(counters) and not (values[0] or counters[0].numpy())
    orders = [[]] if is_unused else orders
    fitting = (each for each in orders if not misfit(saved, described([*counters, *each])))
    layout = next(fitting, orders[0])
    if not check_fit(optimizer.name, saved, described([*counters, *layout])):
        return False
    for variable, value in list(zip(counters, values, strict=False))[first:]:
        variable.assign(value)
    if not is_unused:
        take(optimizer, layout, values[len(counters) :])
    return True


def take(optimizer: Any, layout: Sequence[Entry], values: Sequence[Any]) -> None:
    """Gives a built optimizer, whose step count is set, the state of a stock one."""
    calls = int(optimizer._calls())
    for place, state in enumerate(optimizer._registry.states.values()):
        parameter = state.parameter
        own = {e.name: value for e, value in zip(layout, values, strict=True) if e.place == place}
        with tf.device(HOST):  # The device may have no room for a second copy of a slot.
            for each in RowSet.all_of(parameter):
                each.clear(None)
            slots = {name: _tensor(value, parameter) for name, value in own.items()}
            average, total = (
                slots.pop(name, None) for name in (averaging.AVERAGE, accumulation.SUM)
            )
            for name, value in (slots and optimizer._from_stock_slots(slots)).items():
                state.slots[name].assign(value)
            if average is not None and averaging.AVERAGE in state.slots:
                averaging.start_from(parameter, average, calls)
            if total is not None:
                is_waiting = bool(calls % optimizer.gradient_accumulation_steps)
                accumulation.start_from(parameter, total, is_waiting)


def _tensor(value: Any, parameter: Parameter) -> tf.Tensor:
    """Keras keeps the slots of a 16-bit variable in 16 bits."""
    is_read = tf.is_tensor(value) or isinstance(value, np.ndarray)
    value = value if is_read else weight_files.read_whole(value)
    return tf.cast(tf.convert_to_tensor(value), parameter.compute_dtype)
