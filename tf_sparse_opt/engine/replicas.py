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

#: The index of a row that is sent only so that a message is not empty.
_FILLER = tf.int64.min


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
    # TensorFlow's collective all-gather ends the process if no worker has anything to send.
    fill = not summed and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)

    def merged(strategy: tf.distribute.Strategy, outgoing: list[Any]) -> None:
        if not summed:
            pairs = [
                (value, parameters[i].variable) for i, value in zip(present, outgoing, strict=True)
            ]
            outgoing = strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
        totals: list[Total] = [None] * len(gradients)
        for i, value in zip(present, outgoing, strict=True):
            local = strategy.experimental_local_results(value)
            totals[i] = [_incoming(_without_filler(x) if fill else x, axes[i]) for x in local]
        step(totals)

    own = [_outgoing(gradients[i], parameters[i]) for i in present]
    context.merge_call(merged, args=([_with_filler(x) for x in own] if fill else own,))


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


def _with_filler(gradient: Any) -> Any:
    """A sparse gradient with one more row if it has none."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    padding = [[0, tf.cast(tf.equal(tf.size(gradient.indices), 0), tf.int32)]]
    return tf.IndexedSlices(
        tf.pad(gradient.values, padding + [[0, 0]] * (gradient.dense_shape.shape[0] - 1)),
        tf.pad(gradient.indices, padding, constant_values=tf.constant(_FILLER, tf.int64)),
        gradient.dense_shape,
    )


def _without_filler(total: Any) -> Any:
    if not isinstance(total, tf.IndexedSlices):
        return total
    with tf.device(total.device):
        real = tf.where(tf.not_equal(total.indices, _FILLER))[:, 0]
        return tf.IndexedSlices(tf.gather(total.values, real), tf.gather(total.indices, real))


def _incoming(total: Any, axis: int) -> RawGradient:
    if isinstance(total, tf.IndexedSlices):
        return Slices(swap_axis(total.values, axis), total.indices, axis)
    return total
