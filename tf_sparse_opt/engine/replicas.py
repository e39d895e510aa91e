"""Summing gradients over the replicas of a `tf.distribute` strategy, without making them dense."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf

from tf_sparse_opt.checks import after_checks
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.slices import RawGradient, Slices, swap_axis
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.variables import copies, on_device_of
from tf_sparse_opt.tf_compat import tf_private

#: One variable's gradient, summed over all replicas; None if it has no gradient. The sequence holds
#: one gradient for all local copies of the variable or, if it is dense, perhaps one for each.
Total: TypeAlias = Sequence[RawGradient] | None

#: The index of a row that is sent only so that a message is not empty.
_FILLER = tf.int64.min
_Result = TypeVar("_Result")


def are_several() -> bool:
    """Whether the current strategy has more than one replica."""
    return bool(tf.distribute.get_strategy().num_replicas_in_sync > 1)


def run_once(
    step: Callable[[list[Total]], _Result],
    parameters: Sequence[Parameter],
    gradients: Sequence[RawGradient | None],
    summed: bool = False,
) -> _Result:
    """Calls `step` once for all local replicas, with the gradients summed over every replica.

    `summed` says that the caller has summed them already. Then the first replica's gradients are
    used for all copies of a variable, which keeps the copies identical.
    """
    strategy, context = tf.distribute.get_strategy(), tf.distribute.get_replica_context()
    if context is None:
        raise RuntimeError(
            "Gradients must be applied in a replica context. Call the optimizer inside the "
            "function that you pass to `strategy.run`."
        )
    if not are_several():
        return step([None if gradient is None else [gradient] for gradient in gradients])
    if not tf_private.can_merge_replicas():
        raise RuntimeError(
            "A step over several replicas cannot be compiled by XLA. Use `jit_compile=False`, or "
            "compile only the function that computes the gradients."
        )
    present = [i for i, gradient in enumerate(gradients) if gradient is not None]
    axes = {i: getattr(gradients[i], "axis", 0) for i in present}
    has_peers = strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    # The gradient of a shard has come from the other workers already.
    gathered = {i for i in present if has_peers and not (summed or parameters[i].shard)}
    gathered = {i for i in gathered if isinstance(gradients[i], Slices)}
    own = {i: _outgoing(gradients[i], parameters[i], i in gathered) for i in present}
    # The collective all-gather lacks bfloat16. It only copies, so the bits can go as float16.
    as_bits = {i for i in gathered if own[i].dtype == tf.bfloat16}
    own |= {i: _bits_as(own[i], tf.float16) for i in as_bits}

    def merged(strategy: tf.distribute.Strategy, outgoing: list[Any]) -> _Result:
        values = dict(zip(present, outgoing, strict=True))
        # Within one process, slices need only be put end to end.
        travel = [i for i in present if i in gathered or not isinstance(gradients[i], Slices)]
        if travel and not summed:
            pairs = [(values[i], parameters[i].variable) for i in travel]
            # A collective that is under way when a bad id raises could spoil all later ones.
            arrived = (values[i] for i in present if parameters[i].workers.are_several)
            with after_checks(
                [x.indices for v in arrived for x in strategy.experimental_local_results(v)]
            ):
                reduced = strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
            values.update(zip(travel, reduced, strict=True))
        totals: list[Total] = [None] * len(gradients)
        for i, value in values.items():
            local = strategy.experimental_local_results(value)
            totals[i] = parts = local[:1] if summed or i in gathered else local
            if isinstance(local[0], tf.IndexedSlices):
                with on_device_of(copies(parameters[i].variable)[0]):
                    parts = [_bits_as(p, tf.bfloat16) for p in parts] if i in as_bits else parts
                    totals[i] = [_incoming(parts, axes[i], filled=i in gathered)]
        return step(totals)

    return context.merge_call(merged, args=(list(own.values()),))


def _bits_as(slices: tf.IndexedSlices, dtype: tf.DType) -> tf.IndexedSlices:
    return tf.IndexedSlices(tf.bitcast(slices.values, dtype), slices.indices, slices.dense_shape)


def _outgoing(gradient: RawGradient, parameter: Parameter, fill: bool) -> Tensor | tf.IndexedSlices:
    """Returns one replica's gradient in a form that the strategy can sum or gather.

    Columns are transposed into rows. With `fill`, empty slices get one row with the id `_FILLER`.
    """
    # A tensor of its own for each replica: the strategy refuses to sum one that they all share.
    if not isinstance(gradient, Slices):
        return tf.identity(tf.cast(gradient, parameter.compute_dtype))
    values, indices = gradient.as_rows(), tf.cast(gradient.indices, tf.int64)
    shape = parameter.shape[::-1] if gradient.axis else parameter.shape
    if fill:  # TensorFlow's collective all-gather ends the process if nobody has anything to send.
        missing = tf.cast(tf.equal(tf.size(indices), 0), tf.int32)
        values = tf.concat([values, tf.zeros([missing, *shape[1:]], values.dtype)], 0)
        indices = tf.concat([indices, tf.fill([missing], integer(_FILLER))], 0)
    return tf.IndexedSlices(values, indices, tf.constant(shape, tf.int64))


def _incoming(parts: Sequence[tf.IndexedSlices], axis: int, filled: bool) -> Slices:
    """Joins slices from `_outgoing` into one gradient along `axis`. `filled` drops filler rows."""
    # `tf.concat` of one tensor makes an identity op, which would hide a pooled gradient's origin.
    values, indices = parts[0].values, parts[0].indices
    if parts[1:]:
        values = tf.concat([part.values for part in parts], 0)
        indices = tf.concat([part.indices for part in parts], 0)
    if filled:
        real = tf.where(tf.not_equal(indices, integer(_FILLER)))[:, 0]
        values, indices = tf.gather(values, real), tf.gather(indices, real)
    return Slices(swap_axis(values, axis), indices, axis)
