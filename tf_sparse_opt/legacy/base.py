"""The Keras 2 front end: an `OptimizerV2` whose hooks hand over to the engine."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.engine import step
from tf_sparse_opt.frontend.gradients import standardise
from tf_sparse_opt.frontend.optimizer import as_number
from tf_sparse_opt.legacy import keras_private
from tf_sparse_opt.legacy.gradients import Pairs, describe, unscaled
from tf_sparse_opt.legacy.hooks import Hooks
from tf_sparse_opt.storage import integer_state
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.variables import read
from tf_sparse_opt.tables import bad_ids
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private

#: The options of Keras 3 that Keras 2's base class lacks, with their defaults.
_KERAS_3_OPTIONS = {
    "weight_decay": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
}


def with_gradients(grads_and_vars: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "tf_sparse_opt needs TensorFlow 2 behaviour: eager execution or `tf.function`. It "
            "does not run in a `tf.compat.v1` graph or an Estimator."
        )
    return list(keras_private.filter_empty_gradients(grads_and_vars))


class SparseOptimizer(Hooks):
    """Base class of the Keras 2 optimizers."""

    _HAS_AGGREGATE_GRAD = True
    _keras_2 = True
    _positional = ("name",)

    def __init__(self, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
        keywords = self._take_keywords(args, kwargs)
        for name in ("jit_compile", "is_legacy_optimizer"):
            kwargs.pop(name, None)  # The configs of Keras 2's newer optimizers have these.
        options = {name: kwargs.pop(name, default) for name, default in _KERAS_3_OPTIONS.items()}
        rate = NON_NEGATIVE.check("learning_rate", kwargs.get("lr", learning_rate), may_vary=True)
        super().__init__(kwargs.pop("name", type(self).__name__), **kwargs)
        self._set_hyper("learning_rate", rate)
        self._set_hyper("decay", float(keras_private.initial_decay(self)))
        for name, value in options.items():
            setattr(self, name, value)
        self._set_keywords(keywords)
        self._parameters: dict[Hashable, Parameter] = {}
        self._excluded: Callable[[tf.Variable], bool] = lambda variable: False
        self._taken: tf.Variable | None = None
        #: In a deep copy: for each parameter, the keys of the variables that it may stand for.
        self._candidates: dict[Hashable, set[Hashable]] = {}
        #: Whether this package's LossScaleOptimizer wraps it.
        self._in_own_scaler = False

    def _overridden(self) -> frozenset[str]:
        return keras_private.overridden(self, SparseOptimizer)

    def _ready(self) -> None:
        if self.idle_rows == "defer":
            raise ValueError(
                '`idle_rows="defer"` needs Keras 3. In `legacy`, `idle_rows="update"` gives the '
                "same results at the cost of a pass over the table."
            )

    def exclude_from_weight_decay(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Spares these variables, and those whose names match one of these patterns, from decay."""
        if self._parameters:
            raise ValueError("`exclude_from_weight_decay` must be called before the first step.")
        keys = {keras_private.variable_key(variable) for variable in var_list or ()}
        patterns = list(var_names or ())
        self._excluded = lambda variable: (
            keras_private.variable_key(variable) in keys
            or any(re.search(pattern, variable.name) for pattern in patterns)
        )

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss times `loss_scale_factor`. `minimize` and `fit` call this by themselves."""
        return loss * self.loss_scale_factor if self.loss_scale_factor else loss

    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """With `use_ema`, the weights become their average. Keras 2's `fit` does not call this.

        It first raises for an id out of range that a step under XLA has not yet reported.
        """
        var_list = list(var_list)
        bad_ids.report(var_list)
        self._follow(var_list)
        keys = {keras_private.variable_key(variable) for variable in var_list}
        self._finish_average([p for key, p in self._parameters.items() if key in keys], True)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes one step. Gradients are clipped after their duplicates are summed."""
        pairs, aggregate = list(grads_and_vars), experimental_aggregate_gradients
        self._follow(variable for gradient, variable in pairs if gradient is None)
        pairs = with_gradients(pairs)
        if pairs and self._overridden() & keras_private.VARIABLE_HOOKS:
            self._apply_one_by_one(pairs, name, aggregate)
        elif pairs:
            with tf.name_scope(name or keras_private.name_of(self)):
                step.take(self._plan(pairs, aggregate))
        return self.iterations if tf.executing_eagerly() else tf.no_op()

    def _match(self, pairs: Pairs) -> dict[Hashable, RawGradient]:
        with_gradient = [(g, v) for g, v in pairs if g is not None]
        given = {keras_private.variable_key(v): g for g, v in with_gradient}
        if len(given) < len(with_gradient):
            raise ValueError("A variable was passed twice. Pass it once, with its summed gradient.")
        if given.keys() - self._parameters.keys():
            raise ValueError(
                f"A hook of {type(self).__name__} returned a gradient for a variable that was not "
                "passed to `apply_gradients`."
            )
        return {key: standardise(g, self._parameters[key]) for key, g in given.items()}

    def _plan(
        self, pairs: Pairs, aggregate: bool, guard: bool | None = None, unscale: Number = 1.0
    ) -> step.Step:
        """Only this package's LossScaleOptimizer passes `guard` and `unscale`."""
        keras_private.build(self, [variable for _, variable in pairs])
        context, hooks = self._context(unscale), self._overridden()
        transforms = keras_private.TRANSFORM_HOOK in hooks or self.gradient_transformers
        if transforms or keras_private.has_early_hooks(self, hooks):
            pairs, context.unscale = unscaled(pairs, context.unscale), 1.0
            pairs, aggregate = keras_private.aggregate(self, pairs) if aggregate else pairs, False
        if transforms:
            context.options = self._leave_clipping_to_hook(context.options)
            pairs = list(self._transform_gradients(pairs))
        gradients = self._match(pairs)
        return step.Step(
            context,
            list(self._parameters.values()),
            [gradients.get(key) for key in self._parameters],
            summed=not aggregate,
            guard=self._is_in_stock_scaler() if guard is None else guard,
            counters=[] if self._taken is None else [self._taken],
            call_counters=[self.iterations],  # As in Keras 2, it counts skipped steps too.
        )

    def _is_in_stock_scaler(self) -> bool:
        if self._in_own_scaler or not keras_private.is_wrapped(self):
            return False
        self._notice_stock_wrapper(
            "tso.legacy.LossScaleOptimizer",
            "misses overflows in sums of duplicates, loses its scale in `.keras` files, and "
            "makes `.h5` files that `load_model` cannot compile",
        )
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseOptimizer:
        """The copy's slots belong to the original variables or to their copies: see `_follow`."""
        result = super().__deepcopy__(memo)
        for key, parameter in result._parameters.items():
            new = keras_private.variable_key(parameter.variable)
            keras_private.share_slots(result, key, new)
            result._candidates[key] = result._candidates.get(key, {key}) | {new}
        return result

    def _follow(self, variables: Iterable[Any]) -> None:
        """In a deep copy, a parameter settles on the first of its candidates that it meets."""
        if not self._candidates:
            return
        owners = {key: owner for owner, keys in self._candidates.items() for key in keys}
        renamed = {}
        for variable in variables:
            key = isinstance(variable, tf.Variable) and keras_private.variable_key(variable)
            owner = owners.get(key)
            if owner in self._candidates:
                for other in self._candidates.pop(owner) - {key}:
                    keras_private.forget_slots(self, other)
                renamed[owner] = key
                self._parameters[owner] = replace(
                    self._parameters[owner], variable=variable, constraint=variable.constraint
                )
        self._parameters = {renamed.get(key, key): p for key, p in self._parameters.items()}

    def _create_all_weights(self, var_list: Sequence[tf.Variable]) -> None:
        if self._taken is None and (self.use_ema or self.gradient_accumulation_steps):
            self._taken = keras_private.add_counter(self, "steps_taken")
        super()._create_all_weights(var_list)
        if keras_private.SLOTS_HOOK in self._overridden():
            self._enrol(var_list)  # The hook need not have called `super()`.
            self._create_slots_for_sharded_variables(var_list)
            self._restore_waiting_slots()

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        self._enrol(var_list)

    def _enrol(self, var_list: Sequence[tf.Variable]) -> None:
        """Gives each variable a parameter, with the state that the rule and the options need."""
        self._follow(var_list)
        parameters = {keras_private.variable_key(p.variable): p for p in map(describe, var_list)}
        parameters = {key: p for key, p in parameters.items() if key not in self._parameters}
        if not parameters:
            return
        specs = {key: self._state_specs(p.variable) for key, p in parameters.items()}
        if not self._parameters:
            self._warn_of_fresh_slots([(p.variable, specs[key]) for key, p in parameters.items()])
        for key, parameter in parameters.items():
            Table.of(parameter.variable).set_fused(self.fused)
            self._parameters[key] = replace(
                parameter,
                state={name: self.add_slot(parameter.variable, name) for name in specs[key]},
                index=len(self._parameters),
                decays=not self._excluded(parameter.variable),
            )
        self._restore_waiting_slots()
        # `.h5` files go by position: slot by slot as in Keras 2 and Addons, also when a checkpoint
        # has created the slots in an order of its own.
        states = [parameter.state for parameter in self._parameters.values()]
        names = dict.fromkeys(name for state in states for name in state)
        slots = [state[name] for name in names for state in states if name in state]
        counters = [c for c in (keras_private.step_counter(self), self._taken) if c is not None]
        keras_private.order_weights(self, counters + slots)

    def _state_specs(self, variable: tf.Variable) -> dict[str, StateSpec]:
        parameter = describe(variable)
        specs = step.state(parameter, self._make_rule(), self._options())
        if tf_private.sharded_owner(parameter.variable) is not None:
            # Checkpoints join the slots of shards along an axis, which a scalar lacks.
            specs = [replace(spec, shape=spec.shape or (1,)) for spec in specs]
        return {spec.name: spec for spec in specs}

    def add_slot(
        self, var: tf.Variable, slot_name: str, initializer: Any = None, shape: Any = None
    ) -> tf.Variable:
        """Creates a slot. A checkpoint that is being restored brings its own `initializer`."""
        spec = self._state_specs(var).get(slot_name)
        if spec is None:
            initializer = "zeros" if initializer is None else initializer
            return super().add_slot(var, slot_name, initializer, shape)
        if isinstance(initializer, str):
            initializer = keras_private.keras.initializers.get(initializer)
        if initializer is None:
            initial = functools.partial(tf.fill, spec.shape, tf.constant(spec.initial, spec.dtype))
        elif callable(initializer):
            shape = spec.shape if shape is None else shape
            initial = functools.partial(initializer, shape=shape, dtype=spec.dtype)
        else:
            value = tf.cast(initializer, spec.dtype)
            initial = functools.partial(tf.broadcast_to, value, spec.shape)
        slot = keras_private.add_slot(self, var, slot_name, initial, spec.dtype)
        integer_state.adopt(slot, spec)
        return slot

    def add_weight(self, name: str, shape: Any, dtype: Any = None, **kwargs: Any) -> tf.Variable:
        # Addons keeps `grad_averaging` in a bool variable, and a restore must be told so.
        if isinstance(kwargs.get("initializer"), bool):
            dtype = tf.bool
        return super().add_weight(name, shape, dtype, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "learning_rate": self._serialize_hyperparameter("learning_rate"),
            "decay": keras_private.initial_decay(self),
            **{name: self._argument(name) for name in _KERAS_3_OPTIONS},
            **self._declared_config(),
        }

    def _store_hyperparameter(self, name: str, value: Any) -> None:
        self.__dict__.pop(name, None)  # An attribute would hide it.
        self._set_hyper(name, value)

    def _set_hyper(self, name: str, value: Any) -> None:
        if name == "weight_decay" and name in vars(self):
            # A subclass, such as Addons' decoupled decay, takes the name for a decay of its own.
            self._own_decay = self.__dict__.pop(name)
        super()._set_hyper(name, value)

    def _argument(self, name: str) -> Any:
        if name == "weight_decay" and "_own_decay" in vars(self):
            return self._own_decay
        stored = keras_private.stored_hyperparameters(self)
        return stored[name] if name in stored else getattr(self, name)

    def _fixed(self, name: str) -> float | None:
        return None  # Keras 2 keeps hyper-parameters in variables.

    def _calls(self) -> Tensor:
        return read(self.iterations if self._taken is None else self._taken)

    def _rate(self) -> Number:
        return as_number(self._decayed_lr(tf.float32))
