"""A stock optimizer becomes its namesake here, with its settings and its state."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt import optimizers
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import describe, table_of
from tf_sparse_opt.kernels import fused_available
from tf_sparse_opt.optimizers import stock_state
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.loss_scale_optimizer import STATE, LossScaleOptimizer
from tf_sparse_opt.state.fitting import misfit
from tf_sparse_opt.storage.variables import assign, copies, read
from tf_sparse_opt.tf_compat import restores


def class_for(stock: Any) -> Any:
    """Our class of the same name. None if there is none, as for a subclass."""
    name = type(stock).__name__
    ours = getattr(optimizers, name) if name in optimizers.__all__ else None
    return ours if type(stock) is getattr(keras.optimizers, name, None) else None


def like(stock: Any) -> SparseOptimizer:
    """An optimizer that is not built. Raises ValueError, with the reason, if none will do."""
    kind = class_for(stock)
    if kind is None:
        raise ValueError(
            f"{type(stock).__name__} has no counterpart. Compile with another, such as Adam"
        )
    optimizer = kind(**{**stock.get_config(), "learning_rate": keras_private.rate(stock)})
    if stock.built and _layout(stock, optimizer) is None:
        raise ValueError("its slots are not those that its arguments call for")
    return optimizer


def _slots(stock: Any) -> list[Any]:
    counters = 1 + (keras_private.rate_variable(stock) is not None)
    return [keras_private.tf_variable(v) for v in keras_private.own_variables(stock)[counters:]]


def _layout(stock: Any, fresh: SparseOptimizer) -> list[stock_state.Entry] | None:
    parameters = list(map(describe, keras_private.built_variables(stock)))
    saved, layouts = stock_state.described(_slots(stock)), stock_state.layouts(fresh, parameters)
    return next((each for each in layouts if not misfit(saved, stock_state.described(each))), None)


def turn_into(optimizer: Any, fresh: SparseOptimizer) -> None:
    """The object stays the same. `fresh` is from `like`, and is used up."""
    if not optimizer.built:
        variable_list = keras_private.variable_list(optimizer)
        waiting = restores.SavedObject.waiting_for(optimizer, variable_list)
        restores.forget_waiting(optimizer, variable_list)
        keras_private.convert_in_place(optimizer, fresh)
        if waiting is not None:  # Its count has arrived, but holds only if its slots fit too.
            keras_private.call_counter(optimizer).assign(0)
            rate = keras_private.rate(optimizer)
            optimizer._take_checkpoint(waiting)
            if keras_private.rate_variable(optimizer) is not None:  # It may have been set since.
                optimizer.learning_rate = rate
        return
    layout, slots = _layout(optimizer, fresh), _slots(optimizer)
    variables = keras_private.built_variables(optimizer)
    assert layout is not None
    keras_private.convert_in_place(optimizer, fresh)
    optimizer.build(variables)
    for slot in slots:
        for copy in copies(slot):  # So that reading it makes no copy.
            tf.raw_ops.DisableCopyOnRead(resource=copy.handle)
    stock_state.take(optimizer, layout, list(map(read, slots)))
    for slot in slots:  # A step that was traced earlier raises, and does not go on with stale ones.
        assign(slot, tf.zeros([0] * (len(slot.shape) + 1), slot.dtype))
    if slots and fused_available():  # Nor does it count itself before it raises.
        table_of(keras_private.call_counter(optimizer)).cut_off_traces()


def turn_into_scaler(scaler: Any) -> None:
    """For Keras's own LossScaleOptimizer, whose inner optimizer has been converted if it can be."""
    fresh = LossScaleOptimizer(
        scaler.inner_optimizer, scaler.initial_scale, scaler.dynamic_growth_steps, scaler.name
    )
    for name in STATE:
        if hasattr(scaler, name):
            getattr(fresh, name).assign(getattr(scaler, name).numpy())
    keras_private.convert_in_place(scaler, fresh)
    if scaler.inner_optimizer.built:
        scaler.build(keras_private.built_variables(scaler.inner_optimizer))
