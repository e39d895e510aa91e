"""The Keras 2 front end: a `keras.optimizers.legacy.Optimizer` that hands steps to the engine."""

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
from tf_sparse_opt.engine import replicas, step
from tf_sparse_opt.frontend.gradients import to_engine_gradient
from tf_sparse_opt.frontend.optimizer import as_number
from tf_sparse_opt.legacy import keras_private
from tf_sparse_opt.legacy.gradients import Pairs, parameter_of, unscaled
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


def pairs_with_gradients(grads_and_vars: Iterable[tuple[Any, tf.Variable]]) -> Pairs:
    """Drops the pairs whose gradient is None, with Keras 2's warning, or its error if all are.

    Also raises in a `tf.compat.v1` graph, which the package does not support.
    """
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
        #: The variables that the optimizer trains, with their state, by `variable_key`.
        self._parameters: dict[Hashable, Parameter] = {}
        self._is_spared_decay: Callable[[tf.Variable], bool] = lambda variable: False
        #: With `use_ema` or accumulation: a step count that, unlike `iterations`, leaves out the
        #: steps that loss scaling has skipped.
        self._steps_taken: tf.Variable | None = None
        #: In a deep copy: for each parameter that is not yet bound, the keys of the variables that
        #: it may belong to. See `_bind_copied_state`.
        self._candidates: dict[Hashable, set[Hashable]] = {}
        #: Whether this package's LossScaleOptimizer wraps this optimizer.
        self._in_own_scaler = False

    def _overridden(self) -> frozenset[str]:
        """Returns the names of the Keras 2 hooks that a subclass or this object overrides."""
        return keras_private.overridden(self, SparseOptimizer)

    def _check_combination(self) -> None:
        if self.idle_rows == "defer":
            raise ValueError(
                '`idle_rows="defer"` needs Keras 3. In `legacy`, `idle_rows="update"` gives the '
                "same results at the cost of a pass over the table."
            )

    def exclude_from_weight_decay(
        self, var_list: Iterable[tf.Variable] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Turns weight decay off for `var_list`, and for names that match one of `var_names`."""
        if self._parameters:
            raise ValueError("`exclude_from_weight_decay` must be called before the first step.")
        keys = {keras_private.variable_key(variable) for variable in var_list or ()}
        patterns = list(var_names or ())
        self._is_spared_decay = lambda variable: (
            keras_private.variable_key(variable) in keys
            or any(re.search(pattern, variable.name) for pattern in patterns)
        )

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Returns the loss times `loss_scale_factor`. `minimize` and `fit` scale it for you."""
        return loss * self.loss_scale_factor if self.loss_scale_factor else loss

    def finalize_variable_values(self, var_list: Iterable[tf.Variable]) -> None:
        """With `use_ema`, replaces the variables' values by their moving averages.

        Keras 2's `fit` does not call this method. It first raises for any id out of range that a
        step under XLA has not yet reported.
        """
        var_list = list(var_list)
        bad_ids.report(var_list)
        self._bind_copied_state(var_list)
        keys = {keras_private.variable_key(variable) for variable in var_list}
        self._finish_average([p for key, p in self._parameters.items() if key in keys], True)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, tf.Variable]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes one step. Gradients are clipped after their duplicates are summed."""
        pairs, aggregate = list(grads_and_vars), experimental_aggregate_gradients
        self._bind_copied_state(variable for gradient, variable in pairs if gradient is None)
        pairs = pairs_with_gradients(pairs)
        if pairs and self._overridden() & keras_private.VARIABLE_HOOKS:
            self._apply_one_by_one(pairs, name, aggregate)
        elif pairs:
            with tf.name_scope(name or keras_private.name_of(self)):
                step.take(self._make_step(pairs, aggregate))
        if tf.executing_eagerly():
            return self.iterations
        if not (pairs and replicas.are_several()):
            return tf.no_op()
        # Keras's own LossScaleOptimizer needs all replicas to return the same op.
        return tf.distribute.get_replica_context().merge_call(lambda _: tf.no_op())

    def _by_parameter(self, pairs: Pairs) -> dict[Hashable, RawGradient]:
        """Returns the gradients that are not None, in the engine's form, by `variable_key`."""
        with_gradient = [(g, v) for g, v in pairs if g is not None]
        given = {keras_private.variable_key(v): g for g, v in with_gradient}
        if len(given) < len(with_gradient):
            raise ValueError("A variable was passed twice. Pass it once, with its summed gradient.")
        if given.keys() - self._parameters.keys():
            raise ValueError(
                f"A hook of {type(self).__name__} returned a gradient for a variable that was not "
                "passed to `apply_gradients`."
            )
        return {key: to_engine_gradient(g, self._parameters[key]) for key, g in given.items()}

    def _make_step(
        self,
        pairs: Pairs,
        aggregate: bool,
        skips_nonfinite: bool | None = None,
        unscale: Number = 1.0,
    ) -> step.Step:
        """Returns the engine's `Step` for these gradients, after any hooks that transform them.

        `aggregate` says whether they are yet to be summed over the replicas. Only this package's
        LossScaleOptimizer passes `skips_nonfinite`, whether to skip a step that is not finite, and
        `unscale`, the factor that removes its loss scale.
        """
        keras_private.build(self, [variable for _, variable in pairs])
        context, hooks = self._context(unscale), self._overridden()
        transforms = keras_private.TRANSFORM_HOOK in hooks or self.gradient_transformers
        if transforms or keras_private.has_early_hooks(self, hooks):
            pairs, context.unscale = unscaled(pairs, context.unscale), 1.0
            pairs = keras_private.aggregate(self, pairs) if aggregate else pairs
            aggregate = False
        if transforms:
            context.options = self._leave_clipping_to_hook(context.options)
            pairs = list(self._transform_gradients(pairs))
        gradients = self._by_parameter(pairs)
        if skips_nonfinite is None:
            skips_nonfinite = self._is_in_stock_scaler()
        return step.Step(
            context,
            list(self._parameters.values()),
            [gradients.get(key) for key in self._parameters],
            summed=not aggregate,
            skips_nonfinite=skips_nonfinite,
            counters=[] if self._steps_taken is None else [self._steps_taken],
            # As in Keras 2, `iterations` counts skipped steps too.
            call_counters=[self.iterations],
        )

    def _is_in_stock_scaler(self) -> bool:
        """Whether Keras's own LossScaleOptimizer wraps this optimizer. If so, it warns once."""
        if self._in_own_scaler or not keras_private.is_wrapped(self):
            return False
        self._notice_stock_wrapper(
            "tso.legacy.LossScaleOptimizer",
            "misses overflows in sums of duplicates, loses its scale in `.keras` files, and "
            "makes `.h5` files that `load_model` cannot compile",
        )
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseOptimizer:
        """Copies the optimizer. `_bind_copied_state` later decides which variables it trains."""
        result = super().__deepcopy__(memo)
        for key, parameter in result._parameters.items():
            new = keras_private.variable_key(parameter.variable)
            keras_private.share_slots(result, key, new)
            result._candidates[key] = result._candidates.get(key, {key}) | {new}
        return result

    def _bind_copied_state(self, variables: Iterable[tf.Variable]) -> None:
        """In a deep copy, binds each parameter to the first of its candidates in `variables`.

        `deepcopy` does not tell whether the user also copied the variables, and so whether the new
        optimizer is to train the originals or the duplicates. Its slots therefore serve both, until
        it is given one of them.
        """
        if not self._candidates:
            return
        old_keys = {key: old_key for old_key, keys in self._candidates.items() for key in keys}
        renamed = {}
        for variable in variables:
            key = isinstance(variable, tf.Variable) and keras_private.variable_key(variable)
            old_key = old_keys.get(key)
            if old_key in self._candidates:
                for other in self._candidates.pop(old_key) - {key}:
                    keras_private.forget_slots(self, other)
                renamed[old_key] = key
                self._parameters[old_key] = replace(
                    self._parameters[old_key], variable=variable, constraint=variable.constraint
                )
        self._parameters = {renamed.get(key, key): p for key, p in self._parameters.items()}

    def _create_all_weights(self, var_list: Sequence[tf.Variable]) -> None:
        if self._steps_taken is None and (self.use_ema or self.gradient_accumulation_steps):
            self._steps_taken = keras_private.add_counter(self, "steps_taken")
        super()._create_all_weights(var_list)
        if keras_private.SLOTS_HOOK in self._overridden():
            self._add_parameters(var_list)  # The hook need not have called `super()`.
            self._create_slots_for_sharded_variables(var_list)
            self._restore_waiting_slots()

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        self._add_parameters(var_list)

    def _add_parameters(self, var_list: Sequence[tf.Variable]) -> None:
        """Makes a parameter for each new variable, with the state that the optimizer needs."""
        self._bind_copied_state(var_list)
        given = {keras_private.variable_key(p.variable): p for p in map(parameter_of, var_list)}
        parameters = {key: p for key, p in given.items() if key not in self._parameters}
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
                decays=not self._is_spared_decay(parameter.variable),
            )
        self._restore_waiting_slots()
        # `.h5` files match `weights` by position. So these are grouped by slot name, as in Keras 2
        # and Addons, even if a checkpoint has created the slots in another order.
        states = [parameter.state for parameter in self._parameters.values()]
        names = dict.fromkeys(name for state in states for name in state)
        slots = [state[name] for name in names for state in states if name in state]
        counters = [keras_private.step_counter(self), self._steps_taken]
        keras_private.order_weights(self, counters + slots)

    def _state_specs(self, variable: tf.Variable) -> dict[str, StateSpec]:
        """Returns, by slot name, the state that the rule and the options keep for a variable."""
        parameter = parameter_of(variable)
        specs = step.state(parameter, self._make_rule(), self._options())
        if tf_private.partitioned_variable_of(parameter.variable) is not None:
            # A checkpoint joins the slots of a partitioned variable along an axis, which a
            # scalar lacks.
            specs = [replace(spec, shape=spec.shape or (1,)) for spec in specs]
        return {spec.name: spec for spec in specs}

    def add_slot(
        self, var: tf.Variable, slot_name: str, initializer: Any = None, shape: Any = None
    ) -> tf.Variable:
        """Creates a slot. While a checkpoint is restored, `initializer` reads the saved value."""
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
        # Addons' checkpoints hold `grad_averaging` as a bool, so its variable must be one too.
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
        self.__dict__.pop(name, None)  # A plain attribute would hide the hyper-parameter.
        self._set_hyper(name, value)

    def _set_hyper(self, name: str, value: Any) -> None:
        if name == "weight_decay" and name in vars(self):
            # A subclass, such as Addons' decoupled decay, uses this name for a decay that it
            # applies itself. The package's own `weight_decay` must stay apart from that.
            self._own_decay = self.__dict__.pop(name)
        super()._set_hyper(name, value)

    def _argument(self, name: str) -> Any:
        if name == "weight_decay" and "_own_decay" in vars(self):
            return self._own_decay
        stored = keras_private.stored_hyperparameters(self)
        return stored[name] if name in stored else getattr(self, name)

    def _fixed(self, name: str) -> float | None:
        return None  # Keras 2 keeps hyper-parameters in variables.

    def _step_count(self) -> Tensor:
        return read(self.iterations if self._steps_taken is None else self._steps_taken)

    def _rate(self) -> Number:
        return as_number(self._decayed_lr(tf.float32))
