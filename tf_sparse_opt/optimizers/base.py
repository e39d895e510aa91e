"""The Keras 3 front end: `keras.Optimizer`, with the engine in place of its `apply`."""

from __future__ import annotations

import warnings
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.engine import idle_rows, step
from tf_sparse_opt.frontend.gradients import to_engine_gradient
from tf_sparse_opt.frontend.optimizer import FrontEnd, as_number
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.private import KeyedByInnerVariable, variable_key
from tf_sparse_opt.keras3.variables import (
    describe,
    export_private_variables,
    name_of,
    require_tensorflow,
)
from tf_sparse_opt.optimizers import converted_tables, rule_names, stock_state
from tf_sparse_opt.optimizers.checkpoints import CheckpointedState
from tf_sparse_opt.optimizers.layout import Layout
from tf_sparse_opt.optimizers.registry import Registry
from tf_sparse_opt.optimizers.row_access import RowAccess
from tf_sparse_opt.optimizers.swapped_averages import Averages
from tf_sparse_opt.optimizers.variable_state import VariableState, new_slot
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.variables import read
from tf_sparse_opt.tables import bad_ids
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private

Variables: TypeAlias = Sequence[keras.Variable | tf.Variable]


def step_counter(optimizer: keras.Optimizer) -> tf.Variable:
    """Returns the variable that counts all steps, also those that only accumulate gradients."""
    return keras_private.tf_variable(keras_private.call_counter(optimizer))


def variables_to_update(
    optimizer: keras.Optimizer, grads: Sequence[Any], variables: Variables | None
) -> list[keras.Variable]:
    """Returns the variable for each gradient of an `apply`, and builds the optimizer if needed.

    With `variables=None`, they are the variables that the optimizer was built with.
    """
    if variables is None and not optimizer.built:
        raise ValueError(
            "`apply` was given no variables, and the optimizer is not built. Pass the variables, "
            "or call `optimizer.build(variables)` first."
        )
    variables = keras_private.built_variables(optimizer) if variables is None else list(variables)
    if len(grads) != len(variables):
        raise ValueError(
            f"Expected one gradient for each of {len(variables)} variables. Received: {len(grads)}"
        )
    if all(gradient is None for gradient in grads):
        raise ValueError(f"No gradients provided for any variable: {list(map(name_of, variables))}")
    if not optimizer.built:
        optimizer.build(variables)
    return variables


def checked_keys(
    optimizer: keras.Optimizer, variables: Variables, known: Container[Hashable]
) -> list[Hashable]:
    """Returns Keras's key for each variable. Raises for one that is not `known`, or is repeated."""
    keys: dict[Hashable, None] = {}  # A set that keeps its order.
    for variable in variables:
        key = variable_key(optimizer, describe(variable).variable)
        if key not in known:
            raise ValueError(
                f"Unknown variable: '{name_of(variable)}'. An optimizer updates only the "
                "variables that it was built with. Build it with all of them, or use another."
            )
        if key in keys:
            raise ValueError(
                f"Variable '{name_of(variable)}' was passed twice. Pass it once, with the sum "
                "of its gradients."
            )
        keys[key] = None
    return list(keys)


def warn_of_missing_gradients(grads: Sequence[Any], variables: Variables) -> None:
    if missing := [name_of(v) for g, v in zip(grads, variables, strict=True) if g is None]:
        warnings.warn(
            f"Gradients do not exist for variables {missing}. If you use `model.compile`, "
            "check that the loss depends on them.",
            stacklevel=3,
        )


class SparseOptimizer(
    FrontEnd, CheckpointedState, RowAccess, KeyedByInnerVariable, keras.optimizers.Optimizer
):
    """Base class of the Keras 3 optimizers. A subclass also derives from a `Signature`."""

    _keras_2 = False
    _positional = (
        "weight_decay",
        "clipnorm",
        "clipvalue",
        "global_clipnorm",
        "use_ema",
        "ema_momentum",
        "ema_overwrite_frequency",
        "loss_scale_factor",
        "gradient_accumulation_steps",
        "name",
    )

    def __init__(self, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
        require_tensorflow(type(self).__name__)
        if type(self).update_step is not keras.optimizers.Optimizer.update_step:
            raise TypeError(
                f"{type(self).__name__} overrides `update_step`, which this optimizer never calls. "
                "To change the gradients, override `apply`."
            )
        converted = converted_tables.ConvertedTables(kwargs.pop(converted_tables.KEY, ()))
        keywords = self._take_keywords(args, kwargs)
        rate = NON_NEGATIVE.check("learning_rate", learning_rate, may_vary=True)
        if tf.is_tensor(rate):
            rate = float(rate) if isinstance(rate, tf.Tensor) else (lambda: learning_rate)
        super().__init__(learning_rate=rate, **kwargs)
        self._set_keywords(keywords)
        self._registry = Registry(converted, None if callable(rate) else float(rate))

    def _check_combination(self) -> None:
        if self.idle_rows == "defer":
            self._require_closed_form()

    def _require_closed_form(self) -> None:
        """Raises if these arguments give idle steps no closed form, which deferring needs."""
        if reason := idle_rows.no_closed_form(self._make_rule(), self._options()):
            raise ValueError(
                f'{type(self).__name__} cannot use `idle_rows="defer"`: {reason}. '
                '`idle_rows="update"` gives the dense optimizer\'s results for any arguments, at '
                "the cost of a pass over the table."
            )

    def _fixed_arguments(self) -> dict[str, float | None]:
        fixed = {name: self._fixed(name) for name in ("weight_decay", *self._declared.is_flag)}
        return fixed | ({"weight_decay": 0.0} if self.weight_decay is None else {})

    def _choice_for(self, variable: keras.Variable, axis: int = 0) -> idle_rows.Choice:
        """Returns what a step would do with a variable's idle rows. It works before `build`.

        `axis` is the axis along which the variable's gradient would be sparse.
        """
        parameter = self._registry.parameters().get(variable_key(self, variable)) or describe(
            variable
        )
        return idle_rows.choose(parameter.shards()[0], self._make_rule(), self._options(), axis)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "loss_scale_factor" and hasattr(self, "_registry"):
            self._registry.scaling_taken_over = value is None
        if name == "fused" and hasattr(self, "_registry"):
            for state in self._registry.states.values():
                state.table.set_fused(value)

    def _may_be_in_stock_scaler(self) -> bool:
        """Returns whether Keras's own LossScaleOptimizer may be the caller of `apply`.

        That class leaves two signs. It sets `loss_scale_factor` to None, as `MultiOptimizer` does
        too. And it calls `apply` in a branch of `tf.cond`, which shows only in a traced function.
        With both signs this method warns or, on several replicas, raises. In an eager step the
        first sign must suffice, and there is no warning.
        """
        if self._registry.in_our_scaler or not self._registry.scaling_taken_over:
            return False
        if not tf_private.in_branch():
            return bool(tf.executing_eagerly())
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "Keras's own LossScaleOptimizer, which `compile` adds under `mixed_float16`, looks "
                "for overflows on the first replica only. Fix: "
                "`model.compile(optimizer=tso.LossScaleOptimizer(optimizer), ...)`."
            )
        self._notice_stock_wrapper("tso.LossScaleOptimizer", "does table-sized work on every step")
        return True

    def build(self, variables: Variables) -> None:
        """Creates the optimizer's state for these variables. `apply` calls it if need be."""
        if self.built:
            return
        variables = list(variables)
        self._check_combination()  # It may raise, so it comes before any change.
        parameters = [describe(variable) for variable in variables]
        self._registry.converted.match(variables, self._options().idle_rows == "skip")
        # The base class would create dense state of its own for these two options.
        asked = self.use_ema, self.gradient_accumulation_steps
        self.use_ema, self.gradient_accumulation_steps = False, None
        try:
            super().build(variables)
        finally:
            self.use_ema, self.gradient_accumulation_steps = asked

        strategy = keras_private.strategy(self)
        slots: list[dict[str, keras.Variable]] = [{} for _ in variables]
        for i, spec in self._state_in_keras_order(parameters):
            self._registry.roles.append(spec.name)
            self._registry.owners.append(i)
            slots[i][spec.name] = new_slot(strategy, parameters[i], spec, self.add_variable)
        # A step that builds its optimizer has traced its lookups already, without knowing of
        # `fused=False`. It must then be traced again.
        if any(Table.of(p.variable).is_traced_otherwise(p.name, self.fused) for p in parameters):
            with keras_private.creating_variables(strategy):
                tf_private.trace_again()
        rule, options = self._make_rule(), self._options()
        for i, variable in enumerate(variables):
            parameter = replace(parameters[i], index=i, decays=keras_private.decays(self, variable))
            state = VariableState(variable, parameter, slots[i], rule, options, strategy)
            self._registry.states[variable_key(self, variable)] = state
            state.attach(self.fused)
            state.table.watch_steps(step_counter(self))
            export_private_variables(variable)
        if self.use_ema:
            keras_private.set_averages(self, Averages(self))
        self._load_waiting_state()

    def _state_in_keras_order(self, parameters: list[Parameter]) -> list[tuple[int, StateSpec]]:
        """Returns each state variable to create, with the position of its parameter.

        The rule's slots come in the stock class's order, and then the options' state. Files name an
        optimizer's variables by position, so this order is part of the file format.
        """
        rule, options = self._make_rule(), self._options()
        # A paired slot has the rank of the slot before it. The sort is stable.
        ranks = {s.name: i - (s.name in self._paired_slots) for i, s in enumerate(rule.slots)}
        specs = [(i, s) for i, p in enumerate(parameters) for s in step.state(p, rule, options)]
        return sorted(specs, key=lambda item: ranks.get(item[1].name, len(rule.slots)))

    def _layout(self) -> Layout:
        return Layout(rule_names.rule_of(self), self._registry.roles, self._registry.owners)

    def _table_slot_ids(self) -> set[int]:
        states = self._registry.states.values()
        tables = (s for s in states if s.table.state.owned_by_layer or s.table.state.by_rows)
        return {id(slot) for state in tables for slot in state.slots.values()}

    def _note_loaded(self, source: Hashable) -> None:
        for state in self._registry.states.values():
            state.table.note_loaded(state, source)

    def set_weights(self, weights: Sequence[Any]) -> None:
        super().set_weights(weights)
        self._note_loaded(None)

    def _restore(self, store: Any, first: int = 0) -> bool:
        if Layout.of(store).stock:
            return stock_state.restore(self, store, first)
        if fits := super()._restore(store, first):
            waiting = int(self._step_count()) % (self.gradient_accumulation_steps or 1)
            self._registry.converted.complete_sums(list(self._registry.states.values()), waiting)
        return fits

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Variables | None = None) -> None:
        """Takes one step.

        Args:
            grads: One gradient for each variable: a tensor, `tf.IndexedSlices`, `ColumnSlices`, or
                None if the variable has no gradient.
            trainable_variables: The variables to update. None stands for all that the optimizer was
                built with, in that order.
        """
        if len(grads):
            variables = variables_to_update(self, grads, trainable_variables)
            step.take(self._plan(grads, variables, skips_nonfinite=self._may_be_in_stock_scaler()))

    def _plan(
        self,
        grads: Sequence[Any],
        variables: Variables,
        skips_nonfinite: bool,
        unscale: Number = 1.0,
    ) -> step.Step:
        """Returns the step for the engine to take. It covers all variables, with gradient or not.

        With `skips_nonfinite`, a gradient that is not finite skips the step. `unscale` is the
        factor that takes a wrapper's loss scale out of the gradients.
        """
        parameters = self._registry.parameters()
        given = dict(zip(checked_keys(self, variables, parameters), grads, strict=True))
        gradients = [
            None if given.get(key) is None else to_engine_gradient(given[key], parameter)
            for key, parameter in parameters.items()
        ]
        warn_of_missing_gradients(grads, variables)
        self._registry.converted.warn_of_stock_layers(keras_private.built_variables(self))
        self._check_combination()
        states = self._registry.states.values()
        return step.Step(
            self._context(unscale),
            list(parameters.values()),
            gradients,
            skips_nonfinite=skips_nonfinite,
            counters=[step_counter(self)],
            deferred_slots=[slots for state in states for slots in state.deferred_slots()],
            keyed=[
                (s, g is not None) for s, g in zip(states, gradients, strict=True) if s.table.keys
            ],
        )

    def finalize_variable_values(self, var_list: Variables) -> None:
        """Flushes and, with `use_ema`, overwrites these variables with their moving averages.

        `fit` calls it when it ends. It first raises for any id out of range that a step under XLA
        has met and not yet reported.
        """
        bad_ids.report(map(keras_private.tf_variable, var_list))
        self.flush()
        known = self._registry.parameters()
        keys = (variable_key(self, variable) for variable in var_list)
        self._finish_average([known[key] for key in keys if key in known], overwrite=True)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **self._declared_config(),
            **self._registry.converted.config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> SparseOptimizer:
        optimizer = super().from_config(config, custom_objects)
        optimizer._registry.is_from_config = True
        return optimizer

    def _step_count(self) -> Tensor:
        return tf.cast(read(step_counter(self)), tf.int64)

    def _rate(self) -> Number:
        return as_number(self.learning_rate)
