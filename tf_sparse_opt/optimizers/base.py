"""The Keras 3 front end: `keras.Optimizer`, with the engine in place of its `apply`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.engine import idle_rows, step
from tf_sparse_opt.engine.features import accumulation, averaging
from tf_sparse_opt.frontend.gradients import standardise
from tf_sparse_opt.frontend.optimizer import FrontEnd, as_number
from tf_sparse_opt.keras3 import private as keras_private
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
from tf_sparse_opt.tables.lookup import is_traced_otherwise
from tf_sparse_opt.tf_compat import tf_private


def pair_up(optimizer: Any, grads: Sequence[Any], variables: Any) -> list[Any]:
    """The variables that `apply` is to update, building the optimizer if need be."""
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
    missing = [name_of(v) for g, v in zip(grads, variables, strict=True) if g is None]
    if len(missing) == len(grads):
        raise ValueError(f"No gradients provided for any variable: {missing}")
    if not optimizer.built:
        optimizer.build(variables)
    return variables


class SparseOptimizer(FrontEnd, CheckpointedState, RowAccess, keras.optimizers.Optimizer):
    """Base class of the Keras 3 optimizers."""

    _keras_2 = False
    # The signature provides these.
    _paired_slots: ClassVar[tuple[str, ...]]
    _stock_has_a_scalar: ClassVar[bool]
    _from_stock_slots: Callable[[dict[str, Any]], dict[str, Any]]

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

    def _ready(self) -> None:
        if self.idle_rows == "defer":
            self._require_closed_form()

    def _require_closed_form(self) -> None:
        if reason := idle_rows.no_closed_form(self._make_rule(), self._options()):
            raise ValueError(
                f'{type(self).__name__} cannot use `idle_rows="defer"`: {reason}. '
                '`idle_rows="update"` gives the dense optimizer\'s results for any arguments, at '
                "the cost of a pass over the table."
            )

    def _fixed_arguments(self) -> dict[str, float | None]:
        fixed = {name: self._fixed(name) for name in ("weight_decay", *self._declared.is_flag)}
        return fixed | ({"weight_decay": 0.0} if self.weight_decay is None else {})

    def _choice_for(self, variable: Any, axis: int | None = 0) -> idle_rows.Choice:
        """What a step would do with the idle rows of a variable, built or not."""
        parameter = self._registry.current().get(self._var_key(variable)) or describe(variable)
        return idle_rows.choose(parameter.shards()[0], self._make_rule(), self._options(), axis)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "loss_scale_factor" and hasattr(self, "_registry"):
            self._registry.scaling_taken_over = value is None
        if name == "fused" and hasattr(self, "_registry"):
            for state in self._registry.states.values():
                state.table.set_fused(value)

    def _may_be_in_stock_scaler(self) -> bool:
        """Whether Keras's own LossScaleOptimizer may be the caller. Raises where that is unsafe.

        It leaves two signs. It sets `loss_scale_factor` to None, as `MultiOptimizer` does too. And
        it calls `apply` in a branch of `tf.cond`, which shows only in a traced function.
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

    def build(self, variables: Sequence[Any]) -> None:
        """Creates the optimizer's state for these variables. `apply` calls it if need be."""
        if self.built:
            return
        variables = list(variables)
        self._ready()  # It may raise, which is best done first.
        parameters = [describe(variable) for variable in variables]
        self._registry.converted.match(variables, self._options().idle_rows == "skip")
        # The base class would create dense state of its own for these two.
        asked = self.use_ema, self.gradient_accumulation_steps
        self.use_ema, self.gradient_accumulation_steps = False, None
        try:
            super().build(variables)
        finally:
            self.use_ema, self.gradient_accumulation_steps = asked

        strategy = keras_private.strategy(self)
        slots: list[dict[str, Any]] = [{} for _ in variables]
        for i, spec in self._state_in_keras_order(parameters):
            self._registry.roles.append(spec.name)
            self._registry.owners.append(i)
            slots[i][spec.name] = new_slot(strategy, parameters[i], spec, self.add_variable)
        # A step that builds its optimizer has traced its lookups without knowing of `fused=False`.
        if any(is_traced_otherwise(parameter, self.fused) for parameter in parameters):
            with keras_private.creating_variables(strategy):
                tf_private.trace_again()
        made_for = self._make_rule(), self._options(), strategy
        counter = keras_private.tf_variable(keras_private.call_counter(self))
        for i, variable in enumerate(variables):
            parameter = replace(parameters[i], index=i, decays=keras_private.decays(self, variable))
            state = VariableState(variable, parameter, slots[i], made_for)
            self._registry.states[self._var_key(variable)] = state
            state.attach(self.fused)
            state.table.watch_steps(counter)
            export_private_variables(variable)
        if self.use_ema:
            # `keras.callbacks.SwapEMAWeights` reads this.
            averages = [each.get(averaging.AVERAGE) for each in slots]
            self._model_variables_moving_average = Averages(self, averages)
        self._load_waiting_state()

    def _state_in_keras_order(self, parameters: list[Parameter]) -> list[tuple[int, StateSpec]]:
        """Files name an optimizer's variables by position, so this order is part of the format."""
        rule, options = self._make_rule(), self._options()
        rounds: dict[str, int] = {}
        for place, slot in enumerate(rule.slots):
            rounds[slot.name] = place - (slot.name in self._paired_slots)
        specs = [(i, s) for i, p in enumerate(parameters) for s in step.state(p, rule, options)]
        return sorted(specs, key=lambda item: rounds.get(item[1].name, len(rule.slots)))

    def _layout(self) -> Layout:
        return Layout(rule_names.rule_of(self), self._registry.roles, self._registry.owners)

    def _by_rows(self) -> set[int]:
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
            states = self._registry.states.values()
            self._registry.converted.complete_sums(
                [state.variable for state in states],
                [state.slots.get(accumulation.SUM) for state in states],
                int(self._calls()) % (self.gradient_accumulation_steps or 1),
            )
        return fits

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Takes one step.

        Args:
            grads: For each variable a tensor, `tf.IndexedSlices`, `ColumnSlices` or None.
            trainable_variables: By default, those that the optimizer was built with.
        """
        if len(grads):
            variables = pair_up(self, grads, trainable_variables)
            step.take(self._plan(grads, variables, guard=self._may_be_in_stock_scaler()))

    def _plan(
        self, grads: Sequence[Any], variables: Sequence[Any], guard: bool, unscale: Number = 1.0
    ) -> step.Step:
        parameters, gradients = self._match(grads, variables)
        self._registry.converted.warn_of_stock_layers(keras_private.built_variables(self))
        counter = keras_private.tf_variable(keras_private.call_counter(self))
        self._ready()
        states = self._registry.states.values()
        return step.Step(
            self._context(unscale),
            parameters,
            gradients,
            guard=guard,
            counters=[counter],
            deferred_slots=[slots for state in states for slots in state.deferred_slots()],
            keyed=[
                (s, g is not None) for s, g in zip(states, gradients, strict=True) if s.table.keys
            ],
        )

    def _match(
        self, grads: Sequence[Any], variables: Sequence[Any]
    ) -> tuple[list[Parameter], list[RawGradient | None]]:
        """All of the optimizer's parameters, each with its gradient or None."""
        known, missing = self._registry.current(), []
        given: dict[Hashable, RawGradient | None] = {}
        for gradient, variable in zip(grads, variables, strict=True):
            key = self._var_key(describe(variable).variable)
            if key not in known:
                raise ValueError(
                    f"Unknown variable: '{name_of(variable)}'. An optimizer updates only the "
                    "variables that it was built with. Build it with all of them, or use another."
                )
            if key in given:
                raise ValueError(
                    f"Variable '{name_of(variable)}' was passed twice. Pass it once, with the sum "
                    "of its gradients."
                )
            given[key] = None if gradient is None else standardise(gradient, known[key])
            missing += [name_of(variable)] * (gradient is None)
        if missing:
            warnings.warn(
                f"Gradients do not exist for variables {missing}. If you use `model.compile`, "
                "check that the loss depends on them.",
                stacklevel=2,
            )
        return list(known.values()), [given.get(key) for key in known]

    @tf.autograph.experimental.do_not_convert
    def flush(self) -> None:
        """Applies the idle steps that have been deferred, if there are any.

        Reads and saved files are up to date without it. It makes a resumed run equal an unbroken
        one bit for bit, and lookups cheaper until the next step. The end of `fit` calls it.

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
        for state in self._registry.states.values():
            state.table.flush()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Ends training, as `fit` does by itself: with `use_ema`, weights become their average.

        It first raises for an id out of range that a step under XLA has not yet reported.
        """
        bad_ids.report(map(keras_private.tf_variable, var_list))
        self.flush()
        known = self._registry.current()
        keys = (self._var_key(variable) for variable in var_list)
        self._finish_average([known[key] for key in keys if key in known], overwrite=True)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **self._declared_config(),
            **self._registry.converted.config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        optimizer = super().from_config(config, custom_objects)
        optimizer._registry.is_from_config = True
        return optimizer

    def _var_key(self, variable: Any) -> Hashable:
        return keras_private.variable_key(self, variable)

    def _store_hyperparameter(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def _calls(self) -> Tensor:
        counter = keras_private.tf_variable(keras_private.call_counter(self))
        return tf.cast(read(counter), tf.int64)

    def _rate(self) -> Number:
        return as_number(self.learning_rate)
