"""The state that a Keras 3 optimizer keeps for one variable, and how it is created."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import keras
import tensorflow as tf

from tf_sparse_opt.engine import step
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import move_in_chunks, pass_through_host
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage import integer_state
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.shards import parts_of
from tf_sparse_opt.storage.variables import invalidate
from tf_sparse_opt.tables import placement
from tf_sparse_opt.tables.optimizer_state import OptimizerState
from tf_sparse_opt.tables.table import Table


def new_slot(
    strategy: tf.distribute.Strategy,
    parameter: Parameter,
    spec: StateSpec,
    create: Callable[..., keras.Variable],
) -> keras.Variable:
    """Creates the state variable that `spec` describes, on the same devices as its parameter.

    `create` makes a Keras variable from the keywords `shape`, `initializer`, `dtype` and `name`.
    """
    name = f"{parameter.name.replace('/', '_')}_{spec.name}"
    add = functools.partial(
        create,
        shape=spec.shape,
        initializer=lambda shape, dtype: tf.fill(shape, tf.constant(spec.initial, dtype)),
        dtype=spec.dtype.name,
        name=name,
    )
    with keras_private.creating_variables(
        strategy, None if parameter.placed else parameter.variable
    ):
        if parameter.placed:
            slot = keras_private.create_around(
                add, lambda _: placement.state_for(parameter, spec, name)
            )
            pass_through_host(slot)
        else:
            slot = add()
            if Table.of(parameter.variable).state.owned_by_layer:
                move_in_chunks(slot)
    integer_state.adopt(keras_private.tf_variable(slot), spec)
    return slot


class VariableState(OptimizerState):
    """One optimizer's state for one variable, held in Keras variables.

    Attributes:
        variable: The variable that is trained, as `build` received it.
        slots: The Keras variable of each slot, and of each option's state, by name.
    """

    def __init__(
        self,
        variable: keras.Variable,
        parameter: Parameter,
        slots: Mapping[str, keras.Variable],
        rule: Rule,
        options: Options,
        strategy: tf.distribute.Strategy,
    ) -> None:
        self.variable, self.slots = variable, slots
        self._rule, self._options, self._strategy = rule, options, strategy
        idle, specs = rule.idle(), step.state(parameter, rule, options)
        super().__init__(_with_state(parameter, slots), specs, idle.roles if idle else {})

    def _fresh_for(self, variable: tf.Variable) -> tuple[Parameter, Sequence[StateSpec]]:
        new = replace(
            self.parameter, variable=variable, placed=bool(Table.of(variable).state.devices)
        )
        specs = step.state(new, self._rule, self._options)
        create = functools.partial(keras.Variable, trainable=False)
        slots = {spec.name: new_slot(self._strategy, new, spec, create) for spec in specs}
        return _with_state(new, slots), specs

    def _install(self, new: Parameter) -> None:
        for name, slot in self.slots.items():
            keras_private.replace_value(slot, new.state[name])
            for part in parts_of(self.parameter.state[name]):
                invalidate(part)


def _with_state(parameter: Parameter, slots: Mapping[str, keras.Variable]) -> Parameter:
    return replace(parameter, state={n: keras_private.tf_variable(v) for n, v in slots.items()})
