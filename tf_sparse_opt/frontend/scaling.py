"""The loss-scaled step, as both front ends' `LossScaleOptimizer` take it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.portable.gradient import PortableGradient
from tf_sparse_opt.core.checks import after
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.ranges import Range
from tf_sparse_opt.core.scalars import cast_fields
from tf_sparse_opt.core.slices import RawGradient, map_values, standardise
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.core.variables import beside
from tf_sparse_opt.engine import norms, padding, replicas

INITIAL_SCALE = Range("a number from 1 to 2**126", lambda x: 1 <= x <= 2.0**126)
GROWTH_STEPS = Range("a whole number of at least 1", lambda x: x >= 1 and x.is_integer())


def multiply(values: Tensor, factor: Number) -> Tensor:
    """Scales in at least 32 bits, where neither the factor nor the product overflows."""
    values = tf.convert_to_tensor(values)
    values = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
    return values * tf.cast(factor, values.dtype)


def inverse(scale: Any) -> Tensor:
    return 1 / tf.cast(scale, tf.float64)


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


def step_foreign(
    parameters: Sequence[Parameter],
    gradients: Sequence[Any],
    unscale: Number,
    apply: Callable[[list[Any]], None],
    then: Callable[[Tensor], None],
    summed: bool = False,
    may_skip: bool = True,
) -> None:
    """A step of an optimizer that is not ours.

    Unless the step is skipped, each replica calls `apply` with the unscaled gradients, summed over
    replicas and duplicates. `then` is called once, with whether the step was taken.
    """
    raw = [
        None if gradient is None else standardise(gradient, parameter)
        for gradient, parameter in zip(gradients, parameters, strict=True)
    ]
    # The sums would hide from the optimizer which rows were only padding.
    raw = list(map(padding.remove, parameters, raw))

    def once(totals: list[replicas.Total]) -> None:
        sums, finite = _sum_and_check(parameters, totals, unscale)
        taken = finite if may_skip else tf.logical_or(finite, True)

        def on_each_replica() -> None:
            if tf.distribute.in_cross_replica_context():
                tf.distribute.get_strategy().extended.call_for_each_replica(lambda: apply(sums))
            else:
                apply(sums)

        tf.cond(taken, on_each_replica, lambda: None)
        then(taken)

    replicas.run_once(once, parameters, raw, summed)


def _sum_and_check(
    parameters: Sequence[Parameter], totals: Sequence[replicas.Total], unscale: Number
) -> tuple[list[Any], Tensor]:
    """The unscaled gradients without duplicates, and whether they are finite."""
    summed: list[tuple[Parameter, Any]] = []
    gradients: list[Any] = []
    for mirrored, total in zip(parameters, totals, strict=True):
        if not total:
            gradients.append(None)
            continue
        parameter = mirrored.copies()[0]
        with beside(parameter.variable):
            gradient = _summed(total[0], parameter, 1.0 if parameter.overwrite else unscale)
            summed.append((parameter, gradient))
            if gradient.region.axis == 0:
                shape = tf.constant(parameter.shape, tf.int64)
                gradients.append(tf.IndexedSlices(gradient.values, gradient.region.ids, shape))
            else:
                gradients.append(gradient.with_idle_rows(parameter).values)
            gradients[-1] = map_values(lambda x, p=parameter: tf.cast(x, p.dtype), gradients[-1])
    with after([check for _, gradient in summed for check in gradient.checks]):
        return gradients, tf.identity(norms.all_finite(summed))


def _summed(raw: RawGradient, parameter: Parameter, unscale: Number) -> PortableGradient:
    gradient = PortableGradient.of(raw, parameter, static=False)
    transform = cast_fields(Transform(unscale), parameter.compute_dtype)
    gradient.values = transform.gradient(gradient.values, None)
    return gradient
