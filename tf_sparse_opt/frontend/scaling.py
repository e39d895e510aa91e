"""The loss-scaled step, as both front ends' `LossScaleOptimizer` take it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.portable.gradient import PortableGradient
from tf_sparse_opt.checks import after_checks
from tf_sparse_opt.core.ranges import Range
from tf_sparse_opt.core.scalars import cast_fields
from tf_sparse_opt.core.slices import RawGradient, map_values
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Number, Tensor
from tf_sparse_opt.engine import norms, padding, replicas, step
from tf_sparse_opt.frontend.gradients import standardise
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tf_compat import tf_private

INITIAL_SCALE = Range("a number from 1 to 2**126", lambda x: 1 <= x <= 2.0**126)
GROWTH_STEPS = Range("a whole number of at least 1", lambda x: x >= 1 and x.is_integer())


def multiply(values: Tensor, factor: Number) -> Tensor:
    """Scales in at least 32 bits, where neither the factor nor the product overflows."""
    values = tf.convert_to_tensor(values)
    values = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
    return values * tf.cast(factor, values.dtype)


def inverse(scale: Any) -> Tensor:
    return 1 / tf.cast(scale, tf.float64)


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
    part = external_part(parameters, gradients, unscale, apply)

    def once(totals: list[replicas.Total]) -> None:
        present, write = part.group(totals)
        with after_checks([check for _, gradient in present for check in gradient.checks]):
            finite = tf.identity(norms.all_finite(present))
        taken = finite if may_skip else tf.logical_or(finite, True)
        write(taken)
        then(taken)

    replicas.run_once(once, parameters, part.gradients, summed)


def external_part(
    parameters: Sequence[Parameter],
    gradients: Sequence[Any],
    unscale: Number,
    apply: Callable[[list[Any]], None],
) -> step.ExternalPart:
    """What `step_foreign` does with these arguments, as a part of a larger step."""
    for parameter in parameters:
        if parameter.placed and replicas.are_several():
            raise ValueError(
                f"A stock optimizer cannot train variable '{parameter.name}' on several replicas, "
                "because of its layer's `placement`. Use one of this package's, such as `tso.Adam`."
            )
    raw = [
        None if gradient is None else standardise(gradient, parameter)
        for gradient, parameter in zip(gradients, parameters, strict=True)
    ]
    # The sums would hide from the optimizer which rows were only padding.
    raw = list(map(padding.remove, parameters, raw))

    def group(totals: Sequence[replicas.Total]) -> step.Grouped:
        sums, present = _sums(parameters, totals, unscale)

        def on_each_replica() -> None:
            if not tf.distribute.has_strategy():
                apply(sums)
                return
            # Even a single replica is started anew: it cannot merge from a branch that it opened.
            with tf_private.across_replicas():
                tf.distribute.get_strategy().extended.call_for_each_replica(lambda: apply(sums))

        def write(gate: Gate) -> None:
            # Also without a gate: the branch makes the ops of every replica wait for the checks.
            tf.cond(tf.identity(True) if gate is None else gate, on_each_replica, lambda: None)

        return step.Grouped(present, write)

    return step.ExternalPart(parameters, raw, group)


def shares(sums: Sequence[Any], parameters: Sequence[Parameter]) -> list[Any]:
    """This replica's gradients for a Keras 3 optimizer, from the sums over all replicas."""
    return [_share(total, whole=p.overwrite) for total, p in zip(sums, parameters, strict=True)]


def _share(total: Any, whole: bool) -> Any:
    """The inner optimizer sums over replicas again, so all but the first bring nothing."""
    context = tf.distribute.get_replica_context()
    if total is None or whole or context.num_replicas_in_sync == 1:
        return total
    first = tf.equal(context.replica_id_in_sync_group, 0)
    if not isinstance(total, tf.IndexedSlices):
        return tf.where(first, total, tf.zeros([], total.dtype))
    count = tf.size(total.indices) * tf.cast(first, tf.int32)
    return tf.IndexedSlices(total.values[:count], total.indices[:count], total.dense_shape)


def _sums(
    parameters: Sequence[Parameter], totals: Sequence[replicas.Total], unscale: Number
) -> tuple[list[Any], list[tuple[Parameter, Any]]]:
    """The unscaled gradients without duplicates: as an optimizer takes them, and to be checked."""
    summed: list[tuple[Parameter, Any]] = []
    gradients: list[Any] = []
    for mirrored, total in zip(parameters, totals, strict=True):
        if not total:
            gradients.append(None)
            continue
        parameter = mirrored.copies()[0]
        with on_device_of(parameter.variable):
            gradient = _summed(total[0], parameter, 1.0 if parameter.overwrite else unscale)
            summed.append((parameter, gradient))
            if gradient.region.axis == 0:
                # Keras 3 sums over replicas again, and a GPU cannot pad int64 ids for that.
                narrow = replicas.are_several() and math.prod(parameter.shape) <= tf.int32.max
                ids = tf.cast(gradient.region.ids, tf.int32 if narrow else tf.int64)
                shape = tf.constant(parameter.shape, tf.int64)
                gradients.append(tf.IndexedSlices(gradient.values, ids, shape))
            else:
                gradients.append(gradient.dense(parameter))
            gradients[-1] = map_values(lambda x, p=parameter: tf.cast(x, p.dtype), gradients[-1])
    return gradients, summed


def _summed(raw: RawGradient, parameter: Parameter, unscale: Number) -> PortableGradient:
    gradient = PortableGradient.of(raw, parameter, static=False)
    transform = cast_fields(Transform(unscale), parameter.compute_dtype)
    gradient.values = transform.gradient(gradient.values, None)
    return gradient
