"""Turns a stock optimizer, in place, into its counterpart: our class of the same name."""

from __future__ import annotations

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


def class_for(stock: keras.Optimizer) -> type[SparseOptimizer] | None:
    """Returns our class with the name of a stock optimizer's, or None, as for any subclass."""
    name = type(stock).__name__
    ours = getattr(optimizers, name) if name in optimizers.__all__ else None
    return ours if type(stock) is getattr(keras.optimizers, name, None) else None


def create(stock: keras.Optimizer) -> SparseOptimizer:
    """Returns a new, unbuilt counterpart with the stock optimizer's settings.

    Raises ValueError if there is none that can take over. Its message goes into the report.
    """
    kind = class_for(stock)
    if kind is None:
        raise ValueError(
            f"{type(stock).__name__} has no counterpart. Compile with another, such as Adam"
        )
    optimizer = kind(**{**stock.get_config(), "learning_rate": keras_private.rate(stock)})
    if stock.built and _slot_order(stock, optimizer) is None:
        raise ValueError("its slots are not those that its arguments call for")
    return optimizer


def _slots(stock: keras.Optimizer) -> list[tf.Variable]:
    """Returns a stock optimizer's variables, without the step count and the learning rate."""
    counters = 1 + (keras_private.rate_variable(stock) is not None)
    return [keras_private.tf_variable(v) for v in keras_private.own_variables(stock)[counters:]]


def _slot_order(
    stock: keras.Optimizer, counterpart: SparseOptimizer
) -> list[stock_state.StockSlot] | None:
    """Returns the meaning of each of a built stock optimizer's `_slots`; None if no order fits."""
    parameters = list(map(describe, keras_private.built_variables(stock)))
    saved = stock_state.described(_slots(stock))
    orders = stock_state.possible_orders(counterpart, parameters)
    return next((each for each in orders if not misfit(saved, stock_state.described(each))), None)


def turn_into(optimizer: keras.Optimizer, counterpart: SparseOptimizer) -> None:
    """Gives a stock optimizer the class and settings of its counterpart, and converts its state.

    It stays the same object. `counterpart` comes from `create`, and must not be used afterwards.
    """
    if not optimizer.built:
        variable_list = keras_private.variable_list(optimizer)
        waiting = restores.SavedObject.waiting_for(optimizer, variable_list)
        restores.forget_waiting(optimizer, variable_list)
        keras_private.convert_in_place(optimizer, counterpart)
        if waiting is not None:
            # A checkpoint has restored the step count, which must stay only if the slots fit too.
            keras_private.call_counter(optimizer).assign(0)
            rate = keras_private.rate(optimizer)
            optimizer._take_checkpoint(waiting)
            # The program may have set the rate since the restore.
            if keras_private.rate_variable(optimizer) is not None:
                optimizer.learning_rate = rate
        return
    order, slots = _slot_order(optimizer, counterpart), _slots(optimizer)
    variables = keras_private.built_variables(optimizer)
    assert order is not None
    keras_private.convert_in_place(optimizer, counterpart)
    optimizer.build(variables)
    for slot in slots:
        for copy in copies(slot):  # Keeps a read of the slot from duplicating its memory.
            tf.raw_ops.DisableCopyOnRead(resource=copy.handle)
    stock_state.assign_slots(optimizer, order, list(map(read, slots)))
    # Empty the old slots, so that a step that was traced earlier raises instead of using them.
    for slot in slots:
        assign(slot, tf.zeros([0] * (len(slot.shape) + 1), slot.dtype))
    # Such a step must not increase the step count before it raises, either.
    if slots and fused_available():
        table_of(keras_private.call_counter(optimizer)).cut_off_traces()


def turn_into_scaler(scaler: keras.optimizers.LossScaleOptimizer) -> None:
    """Turns Keras's LossScaleOptimizer into ours, in place. Convert the inner optimizer first."""
    counterpart = LossScaleOptimizer(
        scaler.inner_optimizer, scaler.initial_scale, scaler.dynamic_growth_steps, scaler.name
    )
    for name in STATE:
        if hasattr(scaler, name):
            getattr(counterpart, name).assign(getattr(scaler, name).numpy())
    keras_private.convert_in_place(scaler, counterpart)
    if scaler.inner_optimizer.built:
        scaler.build(keras_private.built_variables(scaler.inner_optimizer))
