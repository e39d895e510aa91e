"""Dynamic loss scaling, for both front ends."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.engine import replicas, step, tf_private
from tf_sparse_opt.engine.parameter import Parameter, assign, beside, increment, read
from tf_sparse_opt.engine.portable import PortableGradient
from tf_sparse_opt.engine.slices import RawGradient, map_values
from tf_sparse_opt.engine.transform import Transform, cast_fields
from tf_sparse_opt.rules.base import Number, Tensor
from tf_sparse_opt.rules.signature import Range

FLOOR, CEILING = 1.0, 2.0**32
INITIAL_SCALE = Range("a number from 1 to 2**126", lambda x: 1 <= x <= 2.0**126)
GROWTH_STEPS = Range("a whole number of at least 1", lambda x: x >= 1 and x.is_integer())

#: How many skips in a row at the floor bring a warning, and how often a traced step looks.
_STUCK_AFTER, _LOOK_EVERY = 50, 16


def multiply(values: Tensor, factor: Number) -> Tensor:
    """Scales in at least 32 bits, where neither the factor nor the product overflows."""
    values = tf.convert_to_tensor(values)
    values = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
    return values * tf.cast(factor, values.dtype)


class DynamicScale:
    """The variables of a loss scale, and how they change."""

    def __init__(
        self,
        scale: tf.Variable,
        good_steps: tf.Variable,
        skipped_steps: tf.Variable,
        skips_at_floor: tf.Variable,
    ) -> None:
        self.scale, self.good_steps = scale, good_steps
        self.skipped_steps, self.skips_at_floor = skipped_steps, skips_at_floor
        self._calls, self._warned = itertools.count(), False

    def unscale(self) -> Tensor:
        return 1 / tf.cast(read(self.scale), tf.float64)

    def adjust(self, finite: Tensor, growth_steps: int) -> None:
        scale, good = read(self.scale), tf.cast(finite, tf.int64)
        streak = (read(self.good_steps) + 1) * good
        grow = streak >= growth_steps
        larger = tf.maximum(scale, tf.minimum(scale * 2, CEILING))
        smaller = tf.maximum(scale / 2, FLOOR)
        assign(self.scale, tf.where(finite, tf.where(grow, larger, scale), smaller))
        assign(self.good_steps, streak * tf.cast(~grow, tf.int64))
        increment(self.skipped_steps, 1 - good)
        stuck = tf.cast(scale <= FLOOR, tf.int64) * (1 - good)
        assign(self.skips_at_floor, (read(self.skips_at_floor) + 1) * stuck)

    def watch(self) -> None:
        """Arranges for the warning, without a device having to wait for the host on each step."""

        def look() -> None:
            if next(self._calls) % _LOOK_EVERY == 0:
                self.warn_if_stuck()

        tf_private.before_each_call(("tso_loss_scale", id(self)), look)

    def warn_if_stuck(self) -> None:
        skips = int(read(self.skips_at_floor))
        if skips >= _STUCK_AFTER and not self._warned:
            warnings.warn(
                f"The last {skips} steps were all skipped with the loss scale at its floor of 1, "
                "so the model is not training. Its gradients are not finite even unscaled: look "
                "for NaN or inf in the data and the loss, or lower the learning rate.",
                stacklevel=2,
            )
        self._warned = skips >= _STUCK_AFTER


class ScaleTracker:
    """Knows whether the gradients that reach `apply` still carry the scale.

    Keras 3 unscales in `apply`, and Keras 2 in `get_unscaled_gradients`. Either way of writing a
    loop must unscale exactly once.
    """

    def __init__(self, scaled: bool) -> None:
        self.scaled = scaled
        #: The gradients that went into or came out of `unscale`, and whether each is scaled.
        self._known: list[tuple[weakref.ref[Any], bool]] = []

    def unscale(self, gradients: Sequence[Any], factor: Number) -> list[Any]:
        self.scaled = False
        results = [map_values(lambda values: multiply(values, factor), g) for g in gradients]
        self._known = [entry for entry in self._known if entry[0]() is not None]
        for each, scaled in ((gradients, True), (results, False)):
            tracked = (g for g in each if tf.is_tensor(g) or hasattr(g, "indices"))
            self._known += [(weakref.ref(gradient), scaled) for gradient in tracked]
        return results

    def are_scaled(self, gradients: Sequence[Any]) -> bool:
        """Gradients that are recognised settle it; otherwise the last call does."""
        given = {id(gradient) for gradient in gradients if gradient is not None}
        kinds = {scaled for reference, scaled in self._known if id(reference()) in given}
        if len(kinds) > 1:
            raise ValueError(
                "Some of these gradients came out of `get_unscaled_gradients`, and others went "
                "into it. Apply either all of them scaled or all of them unscaled."
            )
        return kinds.pop() if kinds else self.scaled


def sum_and_check(
    parameters: Sequence[Parameter], totals: Sequence[replicas.Total], unscale: Number
) -> tuple[list[Any], Tensor]:
    """For an optimizer that is not ours: unscaled gradients without duplicates, and if finite."""
    summed: list[tuple[Parameter, Any]] = []
    gradients: list[Any] = []
    for whole, total in zip(parameters, totals, strict=True):
        if not total:
            gradients.append(None)
            continue
        parameter = whole.copies()[0]
        with beside(parameter.variable):
            gradient = _summed(total[0], parameter, 1.0 if parameter.overwrite else unscale)
            summed.append((parameter, gradient))
            if gradient.region.axis == 0:
                shape = tf.constant(parameter.shape, tf.int64)
                gradients.append(tf.IndexedSlices(gradient.values, gradient.region.ids, shape))
            else:
                gradients.append(gradient.with_idle_rows(parameter).values)
            gradients[-1] = map_values(lambda x, p=parameter: tf.cast(x, p.dtype), gradients[-1])
    with tf.control_dependencies(step.joined([c for _, g in summed for c in g.checks])):
        return gradients, tf.identity(step.all_finite(summed))


def _summed(raw: RawGradient, parameter: Parameter, unscale: Number) -> PortableGradient:
    gradient = PortableGradient.of(raw, parameter, static=False)
    transform = cast_fields(Transform(unscale), parameter.compute_dtype)
    gradient.values = transform.gradient(gradient.values, None)
    return gradient


def on_each_replica_if(condition: Tensor, apply: Callable[[], None]) -> None:
    """From inside `replicas.run_once`, hands over to code that expects a replica context."""

    def on_each_replica() -> None:
        if tf.distribute.in_cross_replica_context():
            tf.distribute.get_strategy().extended.call_for_each_replica(apply)
        else:
            apply()

    tf.cond(condition, on_each_replica, lambda: None)
