"""Partitioning one replica's gradient of a sharded table among the shards."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.engine.features.constraints import acts_on_slices
from tf_sparse_opt.storage.checks import after, check_range, check_shape
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.shards import route


def partition(
    parameter: Parameter, gradient: RawGradient | None
) -> list[tuple[Parameter, RawGradient | None]]:
    """Each shard with its gradient. Any other variable comes back as it is."""
    parts = parameter.shards()
    shards = [part.shard for part in parts if part.shard]
    if gradient is None or not shards:
        return [(part, gradient) for part in parts]
    _check(parameter, gradient)
    if not isinstance(gradient, Slices):
        with after(check_shape(gradient, parameter)):
            dense = [gradient[shard.number :: shard.of] for shard in shards]
        return list(zip(parts, dense, strict=True))
    ids = tf.cast(gradient.indices, tf.int64)
    checks = check_shape(gradient.values, parameter, gradient)
    with after(checks + check_range(ids, parameter.name, parameter.rows, 0)):
        owned = route(tf.identity(ids), len(shards))
    slices = [Slices(tf.gather(gradient.values, places), own, 0) for places, own in owned]
    return list(zip(parts, slices, strict=True))


def _check(p: Parameter, gradient: RawGradient) -> None:
    if isinstance(gradient, Slices) and gradient.axis == 1:
        raise ValueError(
            f"Variable '{p.name}' is sharded by rows, and cannot take `ColumnSlices`. Use "
            '`placement="host"`, or keep what is looked up in rows.'
        )
    if p.constraint is not None and not acts_on_slices(p.constraint, p.shape, p.dtype, 0):
        raise ValueError(
            f"Variable '{p.name}' is sharded, and its constraint does not act on each row alone. "
            'Use one that does, such as `MaxNorm(axis=1)`, or `placement="host"`.'
        )
