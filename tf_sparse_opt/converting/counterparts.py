"""Our optimizer in the place of a stock one, with its settings and its state."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt import optimizers
from tf_sparse_opt.engine.features import accumulation, averaging
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import describe
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.loss_scale_optimizer import STATE, LossScaleOptimizer
from tf_sparse_opt.storage.parameter import State
from tf_sparse_opt.storage.variables import assign, read


def class_for(stock: Any) -> Any:
    """Our class of the same name. None if there is none, as for a subclass."""
    name = type(stock).__name__
    ours = getattr(optimizers, name, None)
    return ours if type(stock) is getattr(keras.optimizers, name, None) else None


def like(stock: Any) -> SparseOptimizer:
    """An optimizer that is not built. Raises ValueError, with the reason, if none will do."""
    kind = class_for(stock)
    if kind is None:
        raise ValueError(
            f"{type(stock).__name__} has no counterpart. Compile with another, such as Adam"
        )
    optimizer = kind(**{**stock.get_config(), "learning_rate": keras_private.rate(stock)})
    keras_private.copy_exclusions(stock, optimizer)
    if stock.built:
        expected = [spec.shape for _, spec in _slots(optimizer, stock)]
        if expected != [tuple(slot.shape) for slot in keras_private.stock_slots(stock)]:
            raise ValueError("its slots are not those that its arguments call for")
    return optimizer


def _slots(optimizer: SparseOptimizer, stock: Any) -> list[tuple[int, State]]:
    """The rule's slots, each with its variable's place, in the order of the stock class."""
    parameters = list(map(describe, keras_private.built_variables(stock)))
    names = {slot.name for slot in optimizer._make_rule().slots}
    return [
        (i, spec) for i, spec in optimizer._state_in_keras_order(parameters) if spec.name in names
    ]


def take_state(optimizer: SparseOptimizer, stock: Any) -> None:
    """For an optimizer that has just been built, with the stock one's variables if it has any."""
    calls = int(keras_private.call_counter(stock).numpy())
    keras_private.call_counter(optimizer).assign(calls)
    if not stock.built:
        return
    parameters = list(optimizer._registry.current().values())
    slots: dict[int, dict[str, Any]] = {}
    pairs = zip(_slots(optimizer, stock), keras_private.stock_slots(stock), strict=True)
    for (place, spec), slot in pairs:
        slots.setdefault(place, {})[spec.name] = slot
    for place, parameter in enumerate(parameters):
        if place in slots:
            dtype = parameter.compute_dtype
            values = {name: tf.cast(_value(slot), dtype) for name, slot in slots[place].items()}
            for name, value in optimizer._from_stock_slots(values).items():
                assign(parameter.state[name], value)
        if averaging.AVERAGE in parameter.state:
            averaging.start_from(parameter, _value(keras_private.averages(stock)[place]), calls)
        if calls % (stock.gradient_accumulation_steps or 1):
            accumulation.start_from(parameter, _value(keras_private.accumulators(stock)[place]))


def scaler_like(old: Any, inner: Any) -> LossScaleOptimizer:
    scaler = LossScaleOptimizer(inner, old.initial_scale, old.dynamic_growth_steps, old.name)
    if inner.built:
        scaler.build(keras_private.built_variables(inner))
    for name in STATE:
        if hasattr(old, name):
            getattr(scaler, name).assign(getattr(old, name).numpy())
    return scaler


def _value(variable: Any) -> tf.Tensor:
    return read(keras_private.tf_variable(variable))
