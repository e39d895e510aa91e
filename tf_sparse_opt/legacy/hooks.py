"""The hooks of Keras 2's optimizers: the methods that subclasses override and wrappers call.

A class that overrides none of `VARIABLE_HOOKS` hands the engine its whole step at once. If it
overrides one, Keras 2's own `apply_gradients` runs instead. Each call that then reaches
`_resource_apply_dense` or `_resource_apply_sparse` here is a step of the engine for that variable
alone.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Set
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.protocol import Ungrouped
from tf_sparse_opt.checks import after_checks
from tf_sparse_opt.core.slices import ColumnSlices, RawGradient, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.engine import norms, replicas, step
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.features import averaging
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.frontend.gradients import to_engine_gradient
from tf_sparse_opt.frontend.optimizer import FrontEnd
from tf_sparse_opt.legacy import apply_state as states
from tf_sparse_opt.legacy import gradients, keras_private
from tf_sparse_opt.legacy.gradients import Pairs
from tf_sparse_opt.legacy.keras_private import DENSE_HOOK, DUPLICATES_HOOK, SPARSE_HOOK
from tf_sparse_opt.legacy.repeats import Repeats
from tf_sparse_opt.legacy.saved_state import SavedState
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import WHOLE
from tf_sparse_opt.storage.variables import increment, on_device_of, read
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.rewrites import as_written

_CLIPPING = ("clipvalue", "clipnorm", "global_clipnorm")


@dataclass(frozen=True)
class _HookCall:
    """A call in progress of one variable's hook, made by the optimizer and not by a wrapper."""

    optimizer: Hooks
    #: Whether the gradient that the hook was given is sparse.
    sparse: bool
    #: Set if a subclass's hook was given indices that may repeat.
    repeats: Repeats | None = None


_CURRENT_CALL: ContextVar[_HookCall | None] = ContextVar("call", default=None)


def _clipping_property(option: str) -> property:
    """Returns a property that replaces Keras 2's function for one clipping option.

    Keras 2's `_transform_gradients` then clips as the engine does. Keras assigns its own function
    whenever the option is set, so the property ignores assignments.
    """

    def get(optimizer: Hooks) -> Callable[[Pairs], Pairs]:
        limit = getattr(optimizer._options(), option)
        options = Options(**{option: limit})
        return functools.partial(gradients.clipped, options=options) if limit else list

    return property(get, lambda optimizer, function: None)


def _unclipped(options: Options) -> Options:
    return replace(options, clipvalue=None, clipnorm=None, global_clipnorm=None)


class Hooks(FrontEnd, SavedState):
    """The part of the optimizers' base class that implements Keras 2's hooks."""

    _steps_taken: tf.Variable | None
    _by_parameter: Callable[[Pairs], dict[Hashable, RawGradient]]
    _is_in_stock_scaler: Callable[[], bool]
    _warned_of_clipping = False

    def _has_late_hooks(self) -> bool:
        """Whether a step runs user code that a skipped step must not reach."""
        return bool(self._overridden() & keras_private.LATE_HOOKS or self.gradient_transformers)

    def _refuse(self, hooks: Set[str], subject: str, reason: str) -> None:
        """Raises if any of `hooks` is overridden, saying why it cannot work with `subject`."""
        names = ", ".join(f"`{name}`" for name in sorted(hooks & self._overridden()))
        if names:
            raise ValueError(
                f"{type(self).__name__} overrides {names}, which cannot work with {subject}: "
                f"{reason}."
            )

    # The hooks for the loss. If a subclass transforms it, `loss_scale_factor` applies afterwards.

    def _transform_loss(self, loss: Tensor) -> Tensor:
        if keras_private.LOSS_HOOK not in self._overridden():
            return self.scale_loss(loss)
        return super()._transform_loss(loss)

    def _get_gradients(self, tape: Any, loss: Tensor, var_list: Any, grad_loss: Any = None) -> Any:
        if self.loss_scale_factor and keras_private.LOSS_HOOK in self._overridden():
            with tape:
                loss = self.scale_loss(loss)
        return super()._get_gradients(tape, loss, var_list, grad_loss)

    def _compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        both = {keras_private.LOSS_HOOK, keras_private.GRADIENTS_HOOK}
        if self.loss_scale_factor and both <= self._overridden():
            self._refuse(both, "`loss_scale_factor`", "the loss is scaled between the two")
        return super()._compute_gradients(*args, **kwargs)

    # The hooks that are given all gradients at once.

    def _aggregate_gradients(self, grads_and_vars: Any) -> Any:
        if not keras_private.has_stock_aggregator(self):
            return super()._aggregate_gradients(grads_and_vars)
        return gradients.summed_over_replicas(list(grads_and_vars))

    _clipvalue_fn, _clipnorm_fn, _global_clipnorm_fn = map(_clipping_property, _CLIPPING)

    def _leave_clipping_to_hook(self, options: Options) -> Options:
        """Returns the options without clipping, which `_transform_gradients` is to do."""
        if options.accumulation_steps > 1 and any(getattr(options, name) for name in _CLIPPING):
            self._refuse(
                {keras_private.TRANSFORM_HOOK},
                "clipping and `gradient_accumulation_steps` together",
                "it is given each call's gradient, and their mean is what must be clipped",
            )
        return _unclipped(options)

    # The hooks that update one variable after another.

    def _apply_one_by_one(self, pairs: Pairs, name: str | None, aggregate: bool) -> None:
        """Takes a step through Keras 2's own `apply_gradients`, which calls every hook."""
        keras_private.build(self, [variable for _, variable in pairs])
        hooks, strategy = keras_private.VARIABLE_HOOKS, tf.distribute.get_strategy()
        if self.gradient_accumulation_steps:
            self._refuse(hooks, "`gradient_accumulation_steps`", "most calls update nothing")
        if strategy.num_replicas_in_sync > 1 and not tf_private.can_merge_replicas():
            self._refuse(hooks, "XLA on several replicas", "use `jit_compile=False`")
        is_partitioned = any(tf_private.partitioned_variable_of(v) is not None for _, v in pairs)
        if is_partitioned and self._make_rule().slot_names("variable"):
            self._refuse(hooks, "a partitioned variable", "its shards share one norm")
        if any(isinstance(gradient, ColumnSlices) for gradient, _ in pairs):
            self._refuse({SPARSE_HOOK, DUPLICATES_HOOK}, "`ColumnSlices`", "its indices are rows")
        pairs = gradients.unscaled(pairs, 1 / float(self.loss_scale_factor or 1))
        super().apply_gradients(pairs, name, aggregate)

    def _prepare_local(self, var_device: str, var_dtype: tf.DType, apply_state: Any) -> None:
        entries = states.make_entries(self._numbers(), self._step_count(), var_dtype)
        apply_state[var_device, var_dtype].update(entries)

    def _distributed_apply(
        self,
        distribution: tf.distribute.Strategy,
        grads_and_vars: Pairs,
        apply_state: Any,
        name: str | None,
    ) -> Any:
        """Checks every gradient, then calls the hooks for each copy of each variable."""
        pairs = [(distribution.experimental_local_results(g)[0], v) for g, v in grads_and_vars]
        given = [(self._parameters[key], raw) for key, raw in self._by_parameter(pairs).items()]
        grouped = []
        for parameter, raw in given:
            first = parameter.copies()[0]
            backend = choose(parameter.variable, parameter.name, self._make_rule(), self.fused)
            with on_device_of(first.variable):
                grouped.append((first, backend.group([Ungrouped(raw, first, False)])[0]))

        def write() -> None:
            # A hook may write to any row, so every row's moving average must be up to date first.
            self._finish_average(self._parameters.values(), overwrite=False)
            for parameter, raw in given:
                update = self._hook_caller(parameter, raw, apply_state)
                distribution.extended.update(parameter.variable, update, group=False)
            if self.use_ema and self.ema_overwrite_frequency:
                self._overwrite_with_average(self.ema_overwrite_frequency)
            if self._steps_taken is not None:
                increment(self._steps_taken, 1)

        checks = [check for _, gradient in grouped for check in gradient.checks]
        with after_checks(checks), as_written(replicas.are_several()):
            if grouped and self._is_in_stock_scaler():
                tf.cond(norms.all_finite(grouped), write, lambda: None)
            else:
                write()
            increment(self.iterations, 1)
        return tf.no_op()

    def _hook_caller(
        self, parameter: Parameter, raw: RawGradient, apply_state: Any
    ) -> Callable[[tf.Variable], None]:
        """Returns a function that updates one copy of the variable by calling its hook."""
        hooks, sparse = self._overridden(), isinstance(raw, Slices)
        keyword = keras_private.state_keyword(self, sparse, apply_state)
        values, call = raw.values if sparse else raw, _HookCall(self, sparse)
        hook: Any = self._resource_apply_sparse_duplicate_indices
        # The hook gets each row once if the subclass has slots of its own, into which it will
        # scatter, and under XLA, which could not raise for a repeat that counts.
        wants_distinct = hooks & {DUPLICATES_HOOK, keras_private.SLOTS_HOOK} or tf_private.in_xla()
        if sparse and SPARSE_HOOK in hooks and not wants_distinct:
            with on_device_of(parameter.copies()[0].variable):
                values, first = gradients.sum_duplicates(raw, parameter)
            hook = self._resource_apply_sparse
            call = _HookCall(self, sparse, Repeats(type(self).__name__, raw.indices, first))
        if hooks & ({SPARSE_HOOK, DUPLICATES_HOOK} if sparse else {DENSE_HOOK}):
            values = tf.cast(values, parameter.dtype)

        def update(variable: tf.Variable) -> None:
            token = _CURRENT_CALL.set(call)
            try:
                with call.repeats.watched() if call.repeats else contextlib.nullcontext():
                    if not sparse:
                        self._resource_apply_dense(values, variable, **keyword)
                    elif raw.axis:
                        self._apply_rule(ColumnSlices(values, raw.indices), variable, apply_state)
                    else:
                        hook(values, variable, raw.indices, **keyword)
            finally:
                _CURRENT_CALL.reset(token)
            if not sparse and parameter.constraint is not None:
                constrained = parameter.constraint(read(variable))
                WHOLE.write(variable, tf.cast(constrained, parameter.dtype))

        return update

    def _overwrite_with_average(self, frequency: int) -> None:
        """On every `frequency`-th step, replaces the weights by their moving averages."""
        options, calls = self._options(), self._step_count() + 1
        due = tf.equal(calls % frequency, 0)
        for parameter in self._parameters.values():
            backend = choose(parameter.variable, parameter.name)
            for copy in parameter.copies():
                with on_device_of(copy.variable):
                    averaging.catch_up(copy, backend, WHOLE, options, calls, due, overwrite=True)

    def _resource_apply_sparse_duplicate_indices(
        self, grad: Tensor, var: tf.Variable, indices: Tensor, **kwargs: Any
    ) -> Any:
        if SPARSE_HOOK in self._overridden():
            return super()._resource_apply_sparse_duplicate_indices(grad, var, indices, **kwargs)
        return self._resource_apply_sparse(grad, var, indices, **kwargs)

    def _resource_apply_sparse(
        self, grad: Tensor, var: tf.Variable, indices: Tensor, apply_state: Any = None
    ) -> Any:
        """Updates the rows `indices` of one variable. Repeated indices are summed."""
        if repeats := self._repeats():
            grad, indices = repeats.without_repeats(grad, indices)
        return self._apply_rule(tf.IndexedSlices(grad, indices), var, apply_state)

    def _resource_apply_dense(self, grad: Tensor, var: tf.Variable, apply_state: Any = None) -> Any:
        return self._apply_rule(grad, var, apply_state)

    def _resource_scatter_add(self, x: tf.Variable, i: Tensor, v: Tensor) -> Tensor:
        if (repeats := self._repeats()) and i is repeats.indices:
            v, i = repeats.without_repeats(v, i)
        return super()._resource_scatter_add(x, i, v)

    def _resource_scatter_update(self, x: tf.Variable, i: Tensor, v: Tensor) -> Tensor:
        if (repeats := self._repeats()) and i is repeats.indices:
            v, i = repeats.without_repeats(v, i)
        return super()._resource_scatter_update(x, i, v)

    def _own_call(self) -> _HookCall | None:
        """Returns this optimizer's hook call in progress, or None if a wrapper calls the hook."""
        call = _CURRENT_CALL.get()
        return call if call and call.optimizer is self else None

    def _repeats(self) -> Repeats | None:
        call = self._own_call()
        return call.repeats if call else None

    def _apply_rule(self, gradient: Any, variable: tf.Variable, apply_state: Any) -> Any:
        """Applies the rule to one copy of a variable. The caller unscales, clips and counts."""
        call, key = self._own_call(), keras_private.variable_key(variable)
        if call is None:
            self._check_wrapped()
        if key not in self._parameters:
            keras_private.build(self, [variable])
        parameter = _copy_for(self._parameters[key], variable)
        raw = to_engine_gradient(gradient, parameter)
        sparse = isinstance(raw, Slices)
        if isinstance(raw, Slices) and raw.axis == 0 and tf_private.in_xla():
            raw = gradients.of_static_length(raw)
        if not (call.sparse if call else sparse):
            # As in Keras 2, the caller of the dense hook applies the constraint afterwards.
            parameter = replace(parameter, constraint=None)

        hyper, calls = self._numbers(), self._step_count()
        place = variable.device, variable.dtype.base_dtype
        entries = (apply_state or {}).get(place)
        if not entries and "_prepare_local" in self._overridden():
            entries = keras_private.prepare_apply_state(self, *place)
        hyper = states.hyperparameters_from(entries or {}, hyper, calls, sparse)
        options = replace(_unclipped(self._options()), ema_overwrite_frequency=None)
        plan = step.Step(Context(self._make_rule(), options, hyper, calls), [parameter], [raw])
        repeats = self._repeats()
        with repeats.unwatched() if repeats else contextlib.nullcontext():
            step.apply(plan, [[raw]])
        return tf.no_op()

    def _check_wrapped(self) -> None:
        """Raises or warns for options that a wrapper bypasses by calling the hooks itself."""
        subject = f"{type(self).__name__} is called variable by variable, as by Addons' wrappers"
        for name in ("use_ema", "gradient_accumulation_steps", "loss_scale_factor"):
            if getattr(self, name):
                raise ValueError(f"{subject}, but `{name}` needs its own `apply_gradients`.")
        ignored = [name for name in _CLIPPING if getattr(self, name)]
        if ignored and not self._warned_of_clipping:
            self._warned_of_clipping = True
            warnings.warn(
                f"{subject}, so as in Keras 2 its `{ignored[0]}` has no effect. Pass that to the "
                "wrapper.",
                stacklevel=2,
            )


def _copy_for(parameter: Parameter, variable: tf.Variable) -> Parameter:
    """Returns the parameter for the variable that a hook was given, which may be one copy."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return parameter
    copies = parameter.copies()
    own = next((copy for copy in copies if copy.variable.device == variable.device), copies[0])
    return replace(own, variable=variable)
