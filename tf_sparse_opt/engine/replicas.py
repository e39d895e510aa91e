"""Summing gradients over the replicas of a `tf.distribute` strategy, without making them dense."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse_opt.engine import tf_private
from tf_sparse_opt.engine.parameter import Parameter
from tf_sparse_opt.engine.slices import RawGradient, Slices, swap_axis

#: A total gradient, once for each copy of its variable; None if the variable has no gradient.
Total: TypeAlias = Sequence[RawGradient] | None


def run_once(
    step: Callable[[list[Total]], None],
    parameters: Sequence[Parameter],
    gradients: Sequence[RawGradient | None],
    summed: bool = False,
) -> None:
    """Calls `step` once for all local replicas, with the gradients summed over every replica."""
    strategy, context = tf.distribute.get_strategy(), tf.distribute.get_replica_context()
    if context is None:
        raise RuntimeError(
            "Gradients must be applied in a replica context. Call the optimizer inside the "
            "function that you pass to `strategy.run`."
        )
    if strategy.num_replicas_in_sync == 1:
        step([None if gradient is None else [gradient] for gradient in gradients])
        return
    if not tf_private.can_merge_replicas():
        raise RuntimeError(
            "A step over several replicas cannot be compiled by XLA. Use `jit_compile=False`, or "
            "compile only the function that computes the gradients."
        )
    present = [i for i, gradient in enumerate(gradients) if gradient is not None]
    axes = {i: getattr(gradients[i], "axis", 0) for i in present}

    def merged(strategy: tf.distribute.Strategy, outgoing: list[Any]) -> None:
        if not summed:
            pairs = [
                (value, parameters[i].variable) for i, value in zip(present, outgoing, strict=True)
            ]
            outgoing = strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
        totals: list[Total] = [None] * len(gradients)
        for i, value in zip(present, outgoing, strict=True):
            totals[i] = [_incoming(x, axes[i]) for x in strategy.experimental_local_results(value)]
        step(totals)

    context.merge_call(merged, args=([_outgoing(gradients[i], parameters[i]) for i in present],))


def _outgoing(gradient: Any, parameter: Parameter) -> Any:
    # A tensor of its own for each replica: the strategy refuses to sum one that they all share.
    if not isinstance(gradient, Slices):
        return tf.identity(tf.cast(gradient, parameter.compute_dtype))
    shape = parameter.shape[::-1] if gradient.axis else parameter.shape
    return tf.IndexedSlices(
        tf.identity(gradient.as_rows()),
        tf.cast(gradient.indices, tf.int64),
        tf.constant(shape, tf.int64),
    )


def _incoming(total: Any, axis: int) -> RawGradient:
    if isinstance(total, tf.IndexedSlices):
        return Slices(swap_axis(total.values, axis), total.indices, axis)
    return total
