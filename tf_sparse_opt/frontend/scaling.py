"""Loss scaling for both front ends, and steps that are handed on to an external optimizer.

An external optimizer, such as a stock one, writes the variables itself and obeys no gate. So the
engine sums and checks its gradients, and then calls it in a branch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.portable.gradient import PortableGradient
from tf_sparse_opt.checks import after_checks
from tf_sparse_opt.core.ranges import Range
from tf_sparse_opt.core.scalars import cast_fields
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Number, Tensor
from tf_sparse_opt.engine import norms, padding, replicas, step
from tf_sparse_opt.frontend.gradients import to_engine_gradient
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tf_compat import tf_private

INITIAL_SCALE = Range("a number from 1 to 2**126", lambda x: 1 <= x <= 2.0**126)
GROWTH_STEPS = Range("a whole number of at least 1", lambda x: x >= 1 and x.is_integer())


def multiply(values: Tensor, factor: Number) -> Tensor:
    """Returns `values * factor` in at least 32 bits, since either may overflow float16."""
    values = tf.convert_to_tensor(values)
    values = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
    return values * tf.cast(factor, values.dtype)


def inverse(scale: Tensor | tf.Variable) -> Tensor:
    """Returns `1 / scale` in float64."""
    return 1 / tf.cast(scale, tf.float64)


def step_external(
    parameters: Sequence[Parameter],
    gradients: Sequence[Any],
    unscale: Number,
    apply: Callable[[list[Any]], None],
    then: Callable[[Tensor], None],
    summed: bool = False,
    may_skip: bool = True,
) -> None:
    """Takes a step of an external optimizer, or skips it if a gradient is not finite.

    Args:
        parameters: The variables to update.
        gradients: This replica's gradient for each parameter, or None.
        unscale: The factor that takes the loss scale out of the gradients.
        apply: Runs the external optimizer. Unless the step is skipped, each replica calls it with
            the unscaled gradients, summed over replicas and duplicates.
        then: Is called once at the end, with a boolean tensor that says if the step was taken.
        summed: Whether `gradients` are summed over replicas already.
        may_skip: If False, the step is taken even with gradients that are not finite.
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
    """Returns an external optimizer's part of a step. The arguments are `step_external`'s."""
    for parameter in parameters:
        if parameter.placed and replicas.are_several():
            raise ValueError(
                f"A stock optimizer cannot train variable '{parameter.name}' on several replicas, "
                "because of its layer's `placement`. Use one of this package's, such as `tso.Adam`."
            )
    raw = [
        None if gradient is None else to_engine_gradient(gradient, parameter)
        for gradient, parameter in zip(gradients, parameters, strict=True)
    ]
    # Remove the padding now: after summing, padded rows cannot be told from touched ones.
    raw = list(map(padding.remove, parameters, raw))

    def group(totals: Sequence[replicas.Total]) -> step.Grouped:
        sums, present = _sums(parameters, totals, unscale)

        def on_each_replica() -> None:
            if not tf.distribute.has_strategy():
                apply(sums)
                return
            # Even a single replica is started anew, because it cannot call `merge_call` from within
            # a branch that it opened.
            with tf_private.across_replicas():
                tf.distribute.get_strategy().extended.call_for_each_replica(lambda: apply(sums))

        def write(gate: Gate) -> None:
            # Branch even without a gate: that makes every replica's ops wait for the checks.
            tf.cond(tf.identity(True) if gate is None else gate, on_each_replica, lambda: None)

        return step.Grouped(present, write)

    return step.ExternalPart(parameters, raw, group)


def apply_in_keras_3(
    optimizer: Any, variables: Sequence[Any], parameters: Sequence[Parameter], sums: Sequence[Any]
) -> None:
    """Has a stock Keras 3 optimizer apply gradients that are summed over replicas already."""
    optimizer.apply(list(map(_only_on_first_replica, sums, parameters)), variables)


def _only_on_first_replica(total: Any, parameter: Parameter) -> Any:
    """Returns `total` on the first replica, and a gradient of zero on the others.

    Keras 3 sums over replicas again, which then gives `total`. The exception is a variable with
    `overwrite_with_gradient`, for which every replica gets `total`.
    """
    context = tf.distribute.get_replica_context()
    if total is None or parameter.overwrite or context.num_replicas_in_sync == 1:
        return total
    first = tf.equal(context.replica_id_in_sync_group, 0)
    if not isinstance(total, tf.IndexedSlices):
        return tf.where(first, total, tf.zeros([], total.dtype))
    count = tf.size(total.indices) * tf.cast(first, tf.int32)
    return tf.IndexedSlices(total.values[:count], total.indices[:count], total.dense_shape)


def _sums(
    parameters: Sequence[Parameter], totals: Sequence[replicas.Total], unscale: Number
) -> tuple[list[Any], list[tuple[Parameter, PortableGradient]]]:
    """Sums the duplicates in each gradient, and unscales it.

    Returns the results in two forms: as a stock optimizer takes them, with None for a missing
    gradient; and as the engine checks them, each with its parameter.
    """
    summed: list[tuple[Parameter, PortableGradient]] = []
    gradients: list[Any] = []
    for mirrored, total in zip(parameters, totals, strict=True):
        if not total:
            gradients.append(None)
            continue
        parameter = mirrored.copies()[0]
        with on_device_of(parameter.variable):
            gradient = PortableGradient.of(total[0], parameter, static=False)
            factor = 1.0 if parameter.overwrite else unscale
            transform = cast_fields(Transform(factor), parameter.compute_dtype)
            gradient.values = transform.gradient(gradient.values, None)
            summed.append((parameter, gradient))
            gradients.append(_as_stock_gradient(gradient, parameter))
    return gradients, summed


def _as_stock_gradient(gradient: PortableGradient, parameter: Parameter) -> Any:
    """Returns `tf.IndexedSlices` for a gradient of rows, and otherwise a dense tensor."""
    if gradient.region.axis != 0:
        return tf.cast(gradient.dense(parameter), parameter.dtype)
    # Keras 3 sums over replicas again, and a GPU cannot pad int64 ids for that.
    narrow = replicas.are_several() and math.prod(parameter.shape) <= tf.int32.max
    ids = tf.cast(gradient.region.ids, tf.int32 if narrow else tf.int64)
    shape = tf.constant(parameter.shape, tf.int64)
    return tf.IndexedSlices(tf.cast(gradient.values, parameter.dtype), ids, shape)
