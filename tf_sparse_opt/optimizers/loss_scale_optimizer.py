"""`LossScaleOptimizer` for Keras 3."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.engine import step
from tf_sparse_opt.engine.loss_scale import DynamicScale
from tf_sparse_opt.frontend import scaling
from tf_sparse_opt.frontend.scale_tracker import GET_SCALED_LOSS, SCALE_LOSS, ScaleTracker
from tf_sparse_opt.frontend.wrappers import forwarded_fused
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import describe, require_tensorflow
from tf_sparse_opt.optimizers.base import SparseOptimizer, Variables, variables_to_update
from tf_sparse_opt.optimizers.layout import Layout
from tf_sparse_opt.optimizers.row_access import RowAccess
from tf_sparse_opt.optimizers.rule_names import SCALER
from tf_sparse_opt.optimizers.saving import SavedState
from tf_sparse_opt.optimizers.split_optimizer import SplitOptimizer
from tf_sparse_opt.tables import bad_ids

_OURS = (SparseOptimizer, SplitOptimizer)
#: The names of the scaler's state variables, in the order of files.
STATE = ("step_counter", "dynamic_scale", "skipped_steps", "skips_at_floor")


class LossScaleOptimizer(SavedState, RowAccess, keras.optimizers.LossScaleOptimizer):
    """Dynamic loss scaling that keeps gradients sparse and replicas identical.

    The gradients are checked once, after they are summed over replicas and duplicate ids. If any is
    not finite, the step is skipped: no weight or slot changes, and the scale halves, down to 1.
    After `dynamic_growth_steps` steps in a row without a skip, the scale doubles, up to 2**32.

    - A skipped step does not count in `iterations`. In `tso.legacy` it does, as in Keras 2.
    - After 50 skips in a row at a scale of 1 there is a warning, which may be as many as 16 steps
      late.
    - The scale and the counters are saved with the optimizer.
    - A stock inner optimizer gets sparse gradients as `tf.IndexedSlices` without duplicate ids.
    - A training loop may clip or change the gradients before it applies them. If such a loop calls
      both `scale_loss` and `get_unscaled_gradients`, it must pass `scaled` to `apply` or
      `apply_gradients`: True if the gradients still carry the scale, and False if not.

    Keras's own `LossScaleOptimizer` around one of this package's optimizers gives a warning, or on
    several replicas an error. In an eager step it cannot be detected, so it gives neither, and a
    step that is not finite is just skipped.

    Args:
        inner_optimizer: One of this package's optimizers, or any other Keras optimizer that is not
            a loss scaler.
        initial_scale: The scale of the first step, at least 1.
        dynamic_growth_steps: The number of steps in a row without a skip after which the scale
            doubles.
        name: The optimizer's name.

    Attributes:
        dynamic_scale: The variable that holds the scale.
        skipped_steps: The variable that counts the steps skipped so far.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> optimizer = tso.LossScaleOptimizer(tso.SGD(0.5))
    >>> with tf.GradientTape() as tape:
    ...     loss = optimizer.scale_loss(tf.reduce_sum(tso.gather(w, [0])))
    >>> optimizer.apply(tape.gradient(loss, [w]), [w])
    >>> print(w.numpy(), int(optimizer.skipped_steps))
    [0.5 1. ] 0
    """

    fused = forwarded_fused("inner_optimizer")

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        require_tensorflow("LossScaleOptimizer")
        if not isinstance(inner_optimizer, keras.optimizers.Optimizer) or isinstance(
            inner_optimizer, keras.optimizers.LossScaleOptimizer
        ):
            raise TypeError(
                "`inner_optimizer` must be a Keras 3 optimizer that does no loss scaling of its "
                f"own. Received: {inner_optimizer!r}"
            )
        super().__init__(
            inner_optimizer,
            scaling.INITIAL_SCALE.check("initial_scale", initial_scale),
            int(scaling.GROWTH_STEPS.check("dynamic_growth_steps", dynamic_growth_steps)),
            name=name,
            **kwargs,
        )
        if isinstance(inner_optimizer, _OURS):
            inner_optimizer._registry.scaling_taken_over = False
        # Create the state now, not in `build`, so that a loss which is scaled before the first step
        # already uses a restored scale.
        for role in STATE:
            is_scale = role == "dynamic_scale"
            initial = keras.initializers.Constant(self.initial_scale if is_scale else 0)
            dtype = "float32" if is_scale else "int64"
            with keras_private.creating_variables(keras_private.strategy(self)):
                setattr(self, role, self.add_variable((), initial, dtype, name=role))
        order = ("dynamic_scale", "step_counter", "skipped_steps", "skips_at_floor")
        self._scale = DynamicScale(
            *(keras_private.tf_variable(getattr(self, role)) for role in order)
        )
        self._scale_tracker = ScaleTracker(default=True)

    def build(self, var_list: Variables) -> None:
        if not self.built:
            inner, strategy = self.inner_optimizer, keras_private.strategy(self)
            # Our optimizers enter the scope themselves, after they have looked at the function that
            # is being traced. The scope would hide that function from them.
            has_scope = isinstance(inner, _OURS) and keras_private.strategy(inner) is strategy
            if not inner.built:
                with nullcontext() if has_scope else keras_private.creating_variables(strategy):
                    inner.build(list(var_list))
            keras.optimizers.Optimizer.build(self, list(var_list))

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Returns the loss times the scale. As in Keras 3, `apply` then unscales the gradients."""
        self._scale_tracker.note(SCALE_LOSS)
        return scaling.multiply(loss, self._scale.scale)

    def get_scaled_loss(self, loss: Tensor) -> Tensor:
        """Returns the loss times the scale. As in Keras 2, call `get_unscaled_gradients` next."""
        self._scale_tracker.note(GET_SCALED_LOSS)
        return scaling.multiply(loss, self._scale.scale)

    def get_unscaled_gradients(self, grads: Sequence[Any]) -> list[Any]:
        """Returns the gradients divided by the scale. Sparse gradients stay sparse."""
        return self._scale_tracker.unscale(grads, 1 / tf.convert_to_tensor(self._scale.scale))

    def apply_gradients(self, grads_and_vars: Any, *, scaled: bool | None = None) -> keras.Variable:
        """Works like `apply`, but takes pairs of a gradient and its variable."""
        grads, variables = zip(*grads_and_vars, strict=True)
        self.apply(grads, variables, **({} if scaled is None else {"scaled": scaled}))
        return keras_private.call_counter(self)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Variables | None = None,
        *,
        scaled: bool | None = None,
    ) -> None:
        """Takes one step, or skips it if a gradient is not finite, and adjusts the scale.

        Args:
            grads: One gradient for each variable: a tensor, `tf.IndexedSlices`, `ColumnSlices`, or
                None if the variable has no gradient.
            trainable_variables: The variables to update. None stands for all that the optimizer was
                built with, in that order.
            scaled: True if the gradients still carry the scale, and False if they were unscaled.
                None infers it from the methods that the loop calls. That fails only in a loop that
                calls both `scale_loss` and `get_unscaled_gradients`, and changes the gradients.
        """
        if not len(grads):
            return
        variables, inner = (
            variables_to_update(self, grads, trainable_variables),
            self.inner_optimizer,
        )
        scaled = self._scale_tracker.are_scaled(grads, scaled)
        unscale = scaling.inverse(self._scale.scale) if scaled else 1.0
        if isinstance(inner, _OURS):
            plan = inner._plan(grads, variables, skips_nonfinite=True, unscale=unscale)
            step.take(replace(plan, scale=(self._scale, self.dynamic_growth_steps)))
            return
        parameters = [describe(variable) for variable in variables]
        bad_ids.share(parameter.variable for parameter in parameters)
        for member in keras_private.members(inner):
            if isinstance(member, _OURS):
                member._registry.in_our_scaler = True

        def adjust(taken: Tensor) -> None:
            self._scale.adjust(taken, self.dynamic_growth_steps)

        apply = functools.partial(scaling.apply_in_keras_3, inner, variables, parameters)
        scaling.step_external(parameters, grads, unscale, apply, adjust)

    def finalize_variable_values(self, var_list: Variables) -> None:
        # A stock inner optimizer would not report bad ids.
        bad_ids.report(map(keras_private.tf_variable, var_list))
        if tf.executing_eagerly():
            self._scale.warn_if_stuck()
        super().finalize_variable_values(var_list)

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        """Exempts variables from the inner optimizer's weight decay. The arguments are Keras's."""
        self.inner_optimizer.exclude_from_weight_decay(*args, **kwargs)

    def set_weights(self, weights: Sequence[Any]) -> None:
        own = keras_private.own_variables(self)
        self.inner_optimizer.set_weights(weights[len(own) :])
        for variable, value in zip(own, weights, strict=False):
            variable.assign(value)

    def load_own_variables(self, store: Any) -> None:
        inner, saved = self.inner_optimizer, Layout.of(store)
        if isinstance(inner, _OURS) and saved.rule != SCALER and (saved.rule or not saved.stock):
            inner.load_own_variables(store)  # The saved optimizer had no loss scaler around it.
            inner._skips_next_load = True
        elif store.keys():  # If the file has no state, the inner optimizer warns of that.
            self._restore(store)

    def _layout(self) -> Layout:
        return Layout(SCALER, STATE, [None] * len(STATE))

    def _read(self, store: Any) -> tuple[Layout, list[Any]]:
        # Keras's scaler saves its counters, the first two variables of `STATE`, and then a copy of
        # its inner optimizer's variables. The other two of `STATE` start at 0.
        (layout, values), kept = super()._read(store), len(self._counters()) + 2
        if not layout.stock or len(values) < kept or any(value.shape for value in values[:kept]):
            return layout, values
        zero = tf.zeros([], tf.int64).numpy()
        return self._layout(), [*values[:kept], zero, zero]
