"""`LossScaleOptimizer` for Keras 2."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Array, Number, Tensor
from tf_sparse_opt.engine import step
from tf_sparse_opt.engine.loss_scale import DynamicScale
from tf_sparse_opt.frontend import scaling
from tf_sparse_opt.frontend.scale_tracker import GET_SCALED_LOSS, SCALE_LOSS, ScaleTracker
from tf_sparse_opt.frontend.wrappers import forwarded_fused
from tf_sparse_opt.legacy import keras_private
from tf_sparse_opt.legacy.base import SparseOptimizer, pairs_with_gradients
from tf_sparse_opt.legacy.gradients import Pairs, parameter_of, unscaled
from tf_sparse_opt.legacy.saved_state import scalar_value
from tf_sparse_opt.storage.variables import assign, increment

#: The entry of a saved model's config that holds the scale and its counters.
_SAVED_SCALE = "scale_when_saved"


@keras_private.register
class LossScaleOptimizer(keras_private.LossScaleOptimizer):
    """Loss scaling for Keras 2 that keeps gradients sparse and replicas identical.

    Whether a step is finite is decided once, on the gradients summed over replicas and
    duplicates. If it is not, no weight or slot changes and the scale halves, down to 1. As in
    Keras 2, `iterations` counts skipped steps too.

    Args:
        inner_optimizer: One of the optimizers in `legacy`, or in `keras.optimizers.legacy`.
        dynamic: Whether the scale adapts. A fixed scale never skips a step.
        initial_scale: The first scale, at least 1; 2**15 by default if `dynamic`.
        dynamic_growth_steps: The number of finite steps in a row after which the scale doubles;
            2000 by default. The scale grows no further than 2**32.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> optimizer = tso.legacy.LossScaleOptimizer(tso.legacy.SGD(0.5))
    >>> _ = optimizer.minimize(lambda: tf.reduce_sum(tso.gather(w, [0])), [w])
    >>> print(w.numpy(), int(optimizer.skipped_steps))
    [0.5 1. ] 0
    """

    fused = forwarded_fused("inner_optimizer")

    def __init__(
        self,
        inner_optimizer: keras_private.Optimizer,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
    ) -> None:
        if dynamic and initial_scale is not None:
            scaling.INITIAL_SCALE.check("initial_scale", initial_scale)
        if dynamic_growth_steps is not None:
            scaling.GROWTH_STEPS.check("dynamic_growth_steps", dynamic_growth_steps)
        super().__init__(inner_optimizer, dynamic, initial_scale, dynamic_growth_steps)
        if isinstance(inner_optimizer, SparseOptimizer):
            inner_optimizer.loss_scale_factor = None
            inner_optimizer._in_own_scaler = True
        self._tracker_of_scale = ScaleTracker(default=False)
        self._scale = None
        if dynamic:
            self._scale = DynamicScale(
                *keras_private.scale_variables(self),
                keras_private.add_scale_counter(self, "skipped_steps"),
                keras_private.add_scale_counter(self, "skips_at_floor"),
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> LossScaleOptimizer:
        result = memo[id(self)] = object.__new__(type(self))
        result.__dict__.update(copy.deepcopy(vars(self), memo))
        return result

    @property
    def skipped_steps(self) -> tf.Variable | Tensor:
        """The number of steps skipped so far."""
        return self._scale.skipped_steps if self._scale else tf.zeros([], tf.int64)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Returns the loss times the scale. As in Keras 3, `apply_gradients` then unscales."""
        self._tracker_of_scale.note(SCALE_LOSS)
        return scaling.multiply(loss, self.loss_scale)

    def get_scaled_loss(self, loss: Any) -> Any:
        """Returns the loss times the scale. Unscale the gradients by `get_unscaled_gradients`."""
        if callable(loss):
            return lambda: self.get_scaled_loss(loss())
        self._tracker_of_scale.note(GET_SCALED_LOSS)
        return scaling.multiply(loss, self.loss_scale)

    def get_unscaled_gradients(self, grads: Sequence[Any]) -> list[Any]:
        """Returns the gradients divided by the scale. Sparse ones stay sparse."""
        return self._tracker_of_scale.unscale(grads, 1 / self.loss_scale)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, tf.Variable]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
        *,
        scaled: bool | None = None,
    ) -> Any:
        """Takes one step, or skips it if a gradient is not finite, and adjusts the scale.

        `scaled=True` says that the gradients still carry the loss scale, and `False` that they have
        been unscaled. By default, that is inferred from the methods that the training loop calls:
        `scale_loss` or `get_unscaled_gradients`.
        """
        pairs, inner = list(grads_and_vars), self.inner_optimizer
        if isinstance(inner, SparseOptimizer):
            inner._bind_copied_state(variable for gradient, variable in pairs if gradient is None)
        pairs = pairs_with_gradients(pairs)
        if not pairs:
            return tf.no_op()
        scaled = self._tracker_of_scale.are_scaled([gradient for gradient, _ in pairs], scaled)
        aggregate = experimental_aggregate_gradients
        unscale = scaling.inverse(self.loss_scale) if scaled else 1.0
        if isinstance(inner, SparseOptimizer) and not inner._has_late_hooks():
            plan = inner._make_step(pairs, aggregate, skips_nonfinite=self.dynamic, unscale=unscale)
            scale = (self._scale, self.dynamic_growth_steps) if self._scale else None
            step.take(replace(plan, scale=scale))
        else:
            self._step_in_branch(pairs, name, aggregate, unscale)
        return self.iterations if tf.executing_eagerly() else tf.no_op()

    def _step_in_branch(
        self, pairs: Pairs, name: str | None, aggregate: bool, unscale: Number
    ) -> None:
        """Takes the step inside a `tf.cond`, for a stock optimizer or one with overridden hooks.

        Their writes obey no gate, so a skipped step must not run them at all.
        """
        inner = self.inner_optimizer
        is_ours = isinstance(inner, SparseOptimizer)
        keras_private.build(inner, [variable for _, variable in pairs])
        hooks = keras_private.overridden(inner, keras_private.Optimizer)
        if is_ours or keras_private.has_early_hooks(inner, hooks):
            pairs, unscale = unscaled(pairs, unscale), 1.0
            pairs = keras_private.aggregate(inner, pairs) if aggregate else pairs
            aggregate = False
        gradients, variables = [g for g, _ in pairs], [v for _, v in pairs]

        def apply(sums: list[Any]) -> None:
            # The package's optimizers sum duplicates later, since some hooks must see them first.
            given = list(zip(gradients if is_ours else sums, variables, strict=True))
            inner.apply_gradients(given, name=name, experimental_aggregate_gradients=False)

        def count(taken: Tensor) -> None:
            increment(inner.iterations, tf.logical_not(taken))
            if self._scale:
                self._scale.adjust(taken, self.dynamic_growth_steps)

        parameters = [parameter_of(variable) for variable in variables]
        scaling.step_external(
            parameters,
            gradients,
            unscale,
            apply,
            count,
            summed=not aggregate,
            may_skip=self.dynamic,
        )

    def finalize_variable_values(self, var_list: Iterable[tf.Variable]) -> None:
        """Calls the inner optimizer's `finalize_variable_values`."""
        self.inner_optimizer.finalize_variable_values(var_list)

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        """Calls the inner optimizer's `exclude_from_weight_decay`."""
        self.inner_optimizer.exclude_from_weight_decay(*args, **kwargs)

    # `load_model` restores only an optimizer's config from a `.keras` file or a SavedModel. So a
    # config that goes into a file holds the scale and its counters. Any other must start afresh.

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if keras_private.is_saving_model():
            config[_SAVED_SCALE] = [scalar_value(variable) for variable in self._scale_weights()]
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> LossScaleOptimizer:
        config = dict(config)
        values = config.pop(_SAVED_SCALE, ())
        inner = config["inner_optimizer"]
        if isinstance(inner, dict):
            # In an `.h5` file, Keras 2 would find the inner class by its name without the package,
            # and so take a stock class or none.
            kind = keras_private.keras.utils.get_registered_object(inner.get("registered_name"))
            if isinstance(kind, type) and issubclass(kind, SparseOptimizer):
                config["inner_optimizer"] = kind.from_config(inner["config"], custom_objects)
        optimizer = super().from_config(config, custom_objects)
        optimizer._set_scale_weights(values)
        return optimizer

    # An `.h5` model holds the optimizer's `weights`, so these include the scale and its counters.

    def _scale_weights(self) -> list[tf.Variable]:
        return list(self._scale.variables) if self._scale else []

    @property
    def weights(self) -> list[tf.Variable]:
        return [*self.inner_optimizer.weights, *self._scale_weights()]

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def get_weights(self) -> list[Array]:
        return [variable.numpy() for variable in self.weights]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets the state. It also takes that of Keras's own class, which lacks the scale."""
        inner = len(self.inner_optimizer.weights)
        if len(weights) != len(self.weights):
            inner = len(weights)
        self.inner_optimizer.set_weights(weights[:inner])
        self._set_scale_weights(weights[inner:])

    def _set_scale_weights(self, values: Sequence[Any]) -> None:
        for variable, value in zip(self._scale_weights(), values, strict=False):
            assign(variable, tf.constant(np.asarray(value), variable.dtype))
