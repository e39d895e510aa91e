"""The Keras 3 front end: `keras.Optimizer`, with the engine in place of its `apply`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core import integer_state, tf_private
from tf_sparse_opt.core.parameter import Parameter, State
from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.core.slices import RawGradient, standardise
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.core.variables import read
from tf_sparse_opt.engine import step
from tf_sparse_opt.engine.features import averaging, deferral
from tf_sparse_opt.frontend.optimizer import FrontEnd, as_number
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import describe, ledgers, name_of, require_tensorflow, watch
from tf_sparse_opt.optimizers import converted_tables
from tf_sparse_opt.optimizers.registry import Registry
from tf_sparse_opt.optimizers.row_access import RowAccess
from tf_sparse_opt.optimizers.saving import SavedState
from tf_sparse_opt.optimizers.swapped_averages import Averages
from tf_sparse_opt.rules.idle import Idle
from tf_sparse_opt.tables import ledger, placement
from tf_sparse_opt.tables.debtor import Debtor
from tf_sparse_opt.tables.lookup import missed_kernels
from tf_sparse_opt.tables.table import Table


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


class SparseOptimizer(FrontEnd, SavedState, RowAccess, keras.optimizers.Optimizer):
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
        self._registry = Registry(converted)

    def _ready(self) -> None:
        if self._deferring()[0]:
            ledger.expected[self._registry.token] = self.fused

    def _deferring(self) -> tuple[Idle | None, Hashable]:
        """The closed form and its terms, as the arguments are now. Raises if there is none."""
        if self.idle_rows != "defer":
            return None, None
        idle = self._closed_form(self._registry.converted.largest_l2())
        return idle, idle.terms(self._fixed_arguments())

    def _closed_form(self, table_l2: float) -> Idle:
        """Raises if there is none. `table_l2` is the largest `l2` that a table has for itself."""
        idle, reason = self._make_rule().idle(), self._obstacle_to_deferring(table_l2)
        if reason or idle is None:
            raise ValueError(
                f'{type(self).__name__} cannot use `idle_rows="defer"`: {reason}. '
                '`idle_rows="update"` gives the dense optimizer\'s results for any arguments, at '
                "the cost of a pass over the table."
            )
        return idle

    def _obstacle_to_deferring(self, table_l2: float) -> str | None:
        options = replace(self._options(), l2=self.l2 + table_l2)
        return deferral.obstacle(self._make_rule(), options, self._fixed_arguments())

    def _fixed_arguments(self) -> dict[str, float | None]:
        return {name: self._fixed(name) for name in self._declared.is_flag}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "loss_scale_factor" and hasattr(self, "_registry"):
            self._registry.scaling_taken_over = value is None
        if name == "fused" and hasattr(self, "_registry"):
            for _, parameter in self._registry.entries.values():
                Table.of(parameter.variable).note_optimizer(value)

    def _may_be_in_stock_scaler(self) -> bool:
        """Whether Keras's own LossScaleOptimizer may be the caller. Raises where that is unsafe.

        It leaves two signs. It sets `loss_scale_factor` to None, as `MultiOptimizer` does too. And
        it calls `apply` in a branch of `tf.cond`, which shows only in a traced function. Before
        Keras 3.10 there is only the second sign.
        """
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        if self._registry.in_our_scaler:
            return False
        if not self._registry.scaling_taken_over:
            unsure = replicas > 1 and not keras_private.SCALER_TAKES_OVER
            return unsure and (tf.executing_eagerly() or tf_private.in_branch())
        if not tf_private.in_branch():
            return bool(tf.executing_eagerly())
        if replicas > 1:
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
        self._deferring()  # It may raise, which is best done first.
        parameters = [describe(variable) for variable in variables]
        self._registry.converted.match(variables)
        # The base class would create dense state of its own for these two.
        asked = self.use_ema, self.gradient_accumulation_steps
        self.use_ema, self.gradient_accumulation_steps = False, None
        try:
            super().build(variables)
        finally:
            self.use_ema, self.gradient_accumulation_steps = asked

        states: list[dict[str, Any]] = [{} for _ in variables]
        for i, spec in self._state_in_keras_order(parameters):
            states[i][spec.name] = slot = self._add_state(parameters[i], spec)
            self._registry.state.setdefault(i, {})[spec.name] = spec, slot
        for i, (variable, state) in enumerate(zip(variables, states, strict=True)):
            self._registry.entries[self._var_key(variable)] = (
                variable,
                replace(
                    parameters[i],
                    state={name: keras_private.tf_variable(slot) for name, slot in state.items()},
                    index=i,
                    decays=keras_private.decays(self, variable),
                ),
            )
        # A step that builds its optimizer has traced its lookups without knowing of `fused`.
        if self.fused and tf.inside_function() and any(map(missed_kernels, parameters)):
            with keras_private.creating_variables(self):
                tf_private.trace_again()
        self._take_over_all()
        ledger.expected.pop(self._registry.token, None)
        if self.use_ema:
            # `keras.callbacks.SwapEMAWeights` reads this.
            averages = [state.get(averaging.AVERAGE) for state in states]
            self._model_variables_moving_average = Averages(self, averages)
        self._load_waiting_state()

    def _take_over_all(self) -> None:
        """Also serves for a change to `idle_rows="defer"` after the build."""
        if not any(debtor.ledger for debtor in self._registry.debtors):
            self._registry.debtors_of.clear()
            idle = self._deferring()[0]
            for variable, parameter in self._registry.entries.values():
                self._take_over(variable, parameter, idle)

    def _take_over(self, variable: Any, parameter: Parameter, idle: Idle | None) -> None:
        Table.of(parameter.variable).note_optimizer(self.fused)
        if averaging.AVERAGE in parameter.state:
            Table.of(parameter.variable).note_average(parameter.state[averaging.AVERAGE])
        # Whoever deferred the variable so far gets its slots back, so that they are freed with it.
        with tf.init_scope():
            for earlier in ledgers(variable):
                earlier.give_seat(None)
        if idle is None:
            return
        obstacle = "it is not a float32 or float64 table on this machine. Make it one"
        if not isinstance(variable, keras.Variable):
            obstacle = "it is not a `keras.Variable`. Make it one"
        is_watched = isinstance(variable, keras.Variable) and not parameter.overwrite
        if is_watched:
            watch(variable)
        self._registry.debtors_of[parameter.index] = debtors = []
        for shard in parameter.shards():
            if kept := Table.of(shard.variable).ledger if is_watched else None:
                kept.convertible |= parameter.index in self._registry.converted
            debtors.append(Debtor(shard, idle, kept, self.fused, obstacle))

    def _state_in_keras_order(self, parameters: list[Parameter]) -> list[tuple[int, State]]:
        """Files name an optimizer's variables by position, so this order is part of the format."""
        rule, options = self._make_rule(), self._options()
        rounds: dict[str, int] = {}
        for place, slot in enumerate(rule.slots):
            rounds[slot.name] = place - (slot.name in self._paired_slots)
        specs = [(i, s) for i, p in enumerate(parameters) for s in step.state(p, rule, options)]
        return sorted(specs, key=lambda item: rounds.get(item[1].name, len(rule.slots)))

    def _add_state(self, parameter: Parameter, spec: State) -> Any:
        self._registry.roles.append(spec.name)
        return self._new_state(parameter, spec, self.add_variable)

    def _new_state(self, parameter: Parameter, spec: State, create: Callable[..., Any]) -> Any:
        """`create` makes a Keras variable."""
        name = f"{parameter.name.replace('/', '_')}_{spec.name}"
        add = functools.partial(
            create,
            shape=spec.shape,
            initializer=lambda shape, dtype: tf.fill(shape, tf.constant(spec.initial, dtype)),
            dtype=spec.dtype.name,
            name=name,
        )
        with keras_private.creating_variables(
            self, None if parameter.placed else parameter.variable
        ):
            if parameter.placed:
                variable = keras_private.made_by(
                    add, lambda _: placement.state_for(parameter, spec, name)
                )
            else:
                variable = add()
        integer_state.adopt(keras_private.tf_variable(variable), spec)
        return variable

    def _roles(self) -> list[str]:
        return self._registry.roles

    def _by_rows(self) -> set[int]:
        tables = (Table.of(p.variable) for _, p in self._registry.entries.values())
        places = [
            i for i, table in enumerate(tables) if table.owned_by_layer or table.sparse_access
        ]
        slots = (each for i in places for each in self._registry.state.get(i, {}).values())
        return {id(slot) for _, slot in slots}

    def _from_stock(self, values: list[Any]) -> tuple[list[Any], list[str]]:
        values, roles = super()._from_stock(values)
        own, start = keras_private.own_variables(self), len(self._counters())
        shapes = [tuple(variable.shape) for variable in own]
        candidates = [values]
        if self._stock_has_a_scalar:  # Depending on the release, it is after the slots or before.
            candidates = [values[:-1], values[:start] + values[start + 1 :]]
        fitting = next((c for c in candidates if [value.shape for value in c] == shapes), None)
        if fitting is None:
            return values, roles
        places = {id(keras_private.tf_variable(variable)): i for i, variable in enumerate(own)}
        for _, parameter in self._registry.entries.values():
            where = {name: places[id(slot)] for name, slot in parameter.state.items()}
            slots = {name: np.asarray(fitting[i]) for name, i in where.items()}
            for name, value in (slots and self._from_stock_slots(slots)).items():
                fitting[where[name]] = np.asarray(value)
        return fitting, roles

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
        deferring = self._deferring()
        if deferring[0] and not self._registry.debtors:
            obstacle = "`idle_rows` was set after the optimizer was built. Pass it to a new one"
            for p in parameters:
                self._registry.debtors_of[p.index] = [
                    Debtor(shard, deferring[0], None, self.fused, obstacle) for shard in p.shards()
                ]
        return step.Step(
            self._context(unscale),
            parameters,
            gradients,
            guard=guard,
            counters=[counter],
            debtors=self._registry.debtors,
            deferring=deferring,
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
        """Applies the steps that `idle_rows="defer"` has put off. In other modes, does nothing.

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
        for debtor in self._registry.debtors:
            debtor.flush()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Ends training, as `fit` does by itself: with `use_ema`, weights become their average."""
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

    def _var_key(self, variable: Any) -> Hashable:
        return keras_private.variable_key(self, variable)

    def _store_hyperparameter(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def _calls(self) -> Tensor:
        counter = keras_private.tf_variable(keras_private.call_counter(self))
        return tf.cast(read(counter), tf.int64)

    def _rate(self) -> Number:
        return as_number(self.learning_rate)
