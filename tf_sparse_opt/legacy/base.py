"""The Keras 2 front end: an `OptimizerV2` whose hooks hand over to the engine."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.parameter import Parameter, State
from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.core.slices import RawGradient, Slices, standardise
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.core.variables import read
from tf_sparse_opt.engine import step
from tf_sparse_opt.frontend.optimizer import FrontEnd, as_number
from tf_sparse_opt.legacy import keras_private
from tf_sparse_opt.legacy.saved_state import SavedState

#: The options of Keras 3 that Keras 2's base class lacks, with their defaults.
_KERAS_3_OPTIONS = {
    "weight_decay": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
}


def describe(variable: tf.Variable) -> Parameter:
    if not isinstance(variable, tf.Variable):
        raise TypeError(
            "The optimizers in `legacy` update TensorFlow and Keras 2 variables; those of Keras 3 "
            f"need the top-level classes. Received: {type(variable).__name__}"
        )
    return Parameter(variable.name.removesuffix(":0"), variable, constraint=variable.constraint)


def with_gradients(grads_and_vars: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "tf_sparse_opt needs TensorFlow 2 behaviour: eager execution or `tf.function`. It "
            "does not run in a `tf.compat.v1` graph or an Estimator."
        )
    return list(keras_private.filter_empty_gradients(grads_and_vars))


class SparseOptimizer(FrontEnd, SavedState):
    """Base class of the Keras 2 optimizers."""

    _HAS_AGGREGATE_GRAD = True
    _keras_2 = True
    _positional = ("name",)

    def __init__(self, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
        keywords = self._take_keywords(args, kwargs)
        for name in (
            "jit_compile",
            "is_legacy_optimizer",
        ):  # In configs of Keras 2's newer classes.
            kwargs.pop(name, None)
        options = {name: kwargs.pop(name, default) for name, default in _KERAS_3_OPTIONS.items()}
        rate = NON_NEGATIVE.check("learning_rate", kwargs.get("lr", learning_rate), may_vary=True)
        super().__init__(kwargs.pop("name", type(self).__name__), **kwargs)
        self._set_hyper("learning_rate", rate)
        self._set_hyper("decay", float(self._initial_decay))
        for name, value in options.items():
            setattr(self, name, value)
        self._set_keywords(keywords)
        self._parameters: dict[Hashable, Parameter] = {}
        self._excluded: Callable[[tf.Variable], bool] = lambda variable: False
        self._taken: tf.Variable | None = None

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
        """With `use_ema`, the weights become their average. Keras 2's `fit` does not call this."""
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
        pairs = with_gradients(grads_and_vars)
        if pairs:
            with tf.name_scope(name or self._name):
                step.take(self._plan(pairs, experimental_aggregate_gradients))
        return self.iterations if tf.executing_eagerly() else tf.no_op()

    def _match(
        self, pairs: list[tuple[Any, Any]], aggregate: bool
    ) -> tuple[list[Parameter], list[RawGradient | None], bool]:
        """All known parameters, their gradients, and if those are summed over replicas."""
        with tf.init_scope():
            self._create_all_weights([variable for _, variable in pairs])
        self._warn_of_reset([variable for _, variable in pairs])
        if self.gradient_transformers or not keras_private.has_stock_aggregator(self):
            pairs, aggregate = self._aggregate_gradients(pairs) if aggregate else pairs, False
            for transformer in self.gradient_transformers:
                pairs = transformer(pairs)
        given = {keras_private.variable_key(variable): gradient for gradient, variable in pairs}
        if len(given) < len(pairs):
            raise ValueError("A variable was passed twice. Pass it once, with its summed gradient.")
        parameters = list(self._parameters.values())
        gradients = [
            None if given.get(key) is None else standardise(given[key], parameter)
            for key, parameter in self._parameters.items()
        ]
        return parameters, gradients, not aggregate

    def _plan(
        self,
        pairs: list[tuple[Any, Any]],
        aggregate: bool,
        guard: bool | None = None,
        unscale: Number = 1.0,
    ) -> step.Step:
        """Only this package's LossScaleOptimizer passes `guard` and `unscale`."""
        parameters, gradients, summed = self._match(pairs, aggregate)
        if guard is None and keras_private.is_wrapped(self):
            guard = True
            self._notice_stock_wrapper(
                "tso.legacy.LossScaleOptimizer",
                "misses overflows in sums of duplicates, loses its scale in `.keras` files, and "
                "makes `.h5` files that `load_model` cannot compile",
            )
        return step.Step(
            self._context(unscale),
            parameters,
            gradients,
            summed,
            bool(guard),
            counters=[] if self._taken is None else [self._taken],
            call_counters=[self.iterations],  # As in Keras 2, it counts skipped steps too.
            writer=self._write,
        )

    def _write(
        self, parameter: Parameter, raw: RawGradient | None, write: Callable[[], None]
    ) -> None:
        state = {"write": write}
        if isinstance(raw, Slices):
            self._resource_apply_sparse(raw.values, parameter.variable, raw.indices, state)
        else:
            self._resource_apply_dense(raw, parameter.variable, state)

    def _resource_apply_sparse(
        self, grad: Tensor, var: tf.Variable, indices: Tensor, apply_state: Any = None
    ) -> None:
        """Updates the rows `indices` of one variable. Repeated indices are summed."""
        self._resource_apply(tf.IndexedSlices(grad, indices), var, apply_state)

    def _resource_apply_dense(
        self, grad: Tensor, var: tf.Variable, apply_state: Any = None
    ) -> None:
        self._resource_apply(grad, var, apply_state)

    def _resource_apply(self, gradient: Any, variable: tf.Variable, apply_state: Any) -> None:
        """Within `apply_gradients` the update is already prepared; a wrapper may call it alone."""
        if apply_state and "write" in apply_state:
            apply_state["write"]()
            return
        with tf.init_scope():
            self._create_all_weights([variable])
        parameter = self._parameters[keras_private.variable_key(variable)]
        local = [copy for copy in parameter.copies() if copy.variable is variable] or [parameter]
        raw = standardise(gradient, parameter)
        step.apply(step.Step(self._context(), local, [raw]), [[raw]])

    def _create_all_weights(self, var_list: Sequence[tf.Variable]) -> None:
        if self._taken is None and (self.use_ema or self.gradient_accumulation_steps):
            with self._distribution_strategy_scope():
                self._taken = self.add_weight("steps_taken", [], tf.int64, trainable=False)
            self._weights.append(self._taken)
        super()._create_all_weights(var_list)

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        parameters = {keras_private.variable_key(v): describe(v) for v in var_list}
        parameters = {key: p for key, p in parameters.items() if key not in self._parameters}
        if not parameters:
            return
        specs = {key: self._state_specs(p.variable) for key, p in parameters.items()}
        if not self._parameters:
            self._warn_of_fresh_slots([(p.variable, specs[key]) for key, p in parameters.items()])
        for key, parameter in parameters.items():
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
        counters = [self.iterations] + ([] if self._taken is None else [self._taken])
        keras_private.order_weights(self, counters + slots)

    def _state_specs(self, variable: tf.Variable) -> dict[str, State]:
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
            return super().add_slot(var, slot_name, initializer or "zeros", shape)
        if initializer is None:
            initial = functools.partial(tf.fill, spec.shape, tf.constant(spec.initial, spec.dtype))
        else:
            shape = spec.shape if shape is None else shape
            initial = functools.partial(initializer, shape=shape, dtype=spec.dtype)
        return keras_private.add_slot(self, var, slot_name, initial, spec.dtype)

    def add_weight(self, name: str, shape: Any, dtype: Any = None, **kwargs: Any) -> tf.Variable:
        # Addons keeps `grad_averaging` in a bool variable, and a restore must be told so.
        if isinstance(kwargs.get("initializer"), bool):
            dtype = tf.bool
        return super().add_weight(name, shape, dtype, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "learning_rate": self._serialize_hyperparameter("learning_rate"),
            "decay": self._initial_decay,
            **{name: getattr(self, name) for name in _KERAS_3_OPTIONS},
            **self._declared_config(),
        }

    def _transform_loss(self, loss: Tensor) -> Tensor:
        return self.scale_loss(loss)

    def _store_hyperparameter(self, name: str, value: Any) -> None:
        self.__dict__.pop(name, None)  # An attribute would hide it.
        self._set_hyper(name, value)

    def _fixed(self, name: str) -> float | None:
        return None  # Keras 2 keeps hyper-parameters in variables.

    def _calls(self) -> Tensor:
        return read(self.iterations if self._taken is None else self._taken)

    def _rate(self) -> Number:
        return as_number(self._decayed_lr(tf.float32))
