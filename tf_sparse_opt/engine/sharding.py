"""Partitioning one replica's gradients of sharded tables among the workers and their shards."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_opt.backends.pooled_gradients import spread_of
from tf_sparse_opt.checks import after_checks, check_range, worst_id
from tf_sparse_opt.cluster.routing import Entries, as_segments, distinct_by_worker, from_segments
from tf_sparse_opt.cluster.workers import Parcel
from tf_sparse_opt.core.bags import Spread
from tf_sparse_opt.core.slices import PooledSlices, RawGradient, Slices
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.engine.features.constraints import acts_on_slices
from tf_sparse_opt.storage.gradient_shapes import check_shape
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.shards import route, shards_of, spans_workers, workers_of


def partition(
    parameters: Sequence[Parameter], gradients: Sequence[RawGradient | None]
) -> tuple[list[Parameter], list[RawGradient | None]]:
    """Returns the parameters and gradients, with each sharded table split into its local shards.

    Entries of a gradient whose rows lie on other workers are sent there, and those for this
    worker's rows are received. Variables that are not sharded are returned unchanged.
    """
    pairs = enumerate(zip(parameters, gradients, strict=True))
    sharded = {i: _checked(p, g) for i, (p, g) in pairs if g is not None and shards_of(p.variable)}
    leaving = [i for i in sharded if spans_workers(parameters[i].variable)]
    if leaving:
        with tf.device(HOST):
            arrived = _to_workers([(parameters[i], sharded[i]) for i in leaving])
        sharded.update(zip(leaving, arrived, strict=True))
    own = [sharded.get(i, gradient) for i, gradient in enumerate(gradients)]
    shards = [pair for each in zip(parameters, own, strict=True) for pair in _to_shards(*each)]
    return [shard for shard, _ in shards], [gradient for _, gradient in shards]


def _checked(p: Parameter, gradient: RawGradient) -> RawGradient:
    """Checks the gradient of a sharded table, and returns it with int64 ids if it is sparse.

    If the table spans workers, a dense gradient becomes slices, and the range of the ids is left
    for `_to_workers` to check.
    """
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
    leaves = spans_workers(p.variable)
    if not isinstance(gradient, Slices):
        with after_checks(check_shape(gradient, p)):
            dense = tf.ensure_shape(gradient, p.shape)
        return Slices(dense, tf.range(p.rows, dtype=tf.int64), 0) if leaves else dense
    if p.in_compiled_call and not leaves:  # engine/call_inputs.py checks it.
        return gradient
    ids, spread = tf.cast(gradient.indices, tf.int64), spread_of(gradient)
    checks = [] if spread else check_shape(gradient.values, p, gradient)
    with after_checks(checks + ([] if leaves else check_range(ids, p.name, p.rows, 0))):
        ids = tf.identity(ids)
    return PooledSlices(spread, ids) if spread else Slices(gradient.values, ids, 0)


def _to_workers(pairs: Sequence[tuple[Parameter, Slices]]) -> list[Slices]:
    """Sends gradients to the workers that hold their rows, in one exchange for all the tables.

    Returns, for each table, what all workers have sent for this worker's share.
    """
    workers = workers_of(pairs[0][0].variable)
    parcels = [_packed(parameter, slices, workers.count) for parameter, slices in pairs]

    def check(worst: Sequence[Tensor]) -> list[tf.Operation]:
        tables = zip(worst, pairs, strict=True)
        return [op for ids, (p, _) in tables for op in check_range(ids, p.name, p.rows, 0)]

    received, _ = workers.send(
        f"gradients of {[parameter.shape for parameter, _ in pairs]}",
        list(itertools.chain(*parcels)),
        [worst_id(slices.indices) for _, slices in pairs],
        check,
    )
    remaining = iter(received)
    return [
        _unpacked(list(itertools.islice(remaining, len(sent))), isinstance(slices, PooledSlices))
        for sent, (_, slices) in zip(parcels, pairs, strict=True)
    ]


def _packed(parameter: Parameter, slices: Slices, workers: int) -> list[Parcel]:
    """Returns the parcels that carry one table's gradient: first its rows, and then their ids.

    There is a row for each distinct id or, in a pooled gradient, for each segment.
    """
    if isinstance(slices, PooledSlices):
        spread = slices.spread
        entries = Entries(slices.indices, spread.picks, spread.scales)
        parcels, (picks, counts) = as_segments(entries, workers)
        return [Parcel(tf.gather(spread.rows, picks), counts), *parcels]
    distinct, places, own = distinct_by_worker(slices.indices, workers)
    values = tf.ensure_shape(slices.values, [None, *parameter.shape[1:]])
    sums = tf.math.unsorted_segment_sum(
        tf.cast(values, parameter.compute_dtype), places, tf.size(distinct)
    )
    return [Parcel(sums, own.counts), own]


def _unpacked(parcels: Sequence[Parcel], is_pooled: bool) -> Slices:
    """Rebuilds a gradient from received parcels, which `_packed` made."""
    if not is_pooled:
        return Slices(parcels[0].values, parcels[1].values, 0)
    entries, _ = from_segments(parcels[1:])
    return PooledSlices(Spread(parcels[0].values, entries.bags, entries.weights), entries.ids)


def _to_shards(
    parameter: Parameter, gradient: RawGradient | None
) -> list[tuple[Parameter, RawGradient | None]]:
    """Splits the gradient of this worker's share, and pairs each local shard with its part."""
    parts = parameter.shards()
    # In a compiled call each shard is given all the slices, and masks those of the other shards.
    is_masked = parameter.in_compiled_call and isinstance(gradient, Slices)
    if gradient is None or len(parts) == 1 or is_masked:
        return [(part, gradient) for part in parts]
    if not isinstance(gradient, Slices):
        return [(part, gradient[place :: len(parts)]) for place, part in enumerate(parts)]
    routes = route(gradient.indices, len(parts))
    return [(part, _entries_at(gradient, *each)) for part, each in zip(parts, routes, strict=True)]


def _entries_at(slices: Slices, places: Tensor, ids: Tensor) -> Slices:
    """Returns the entries of `slices` at the positions `places`, with `ids` as their new ids."""
    if not isinstance(slices, PooledSlices):
        return Slices(tf.gather(slices.values, places), ids, 0)
    spread = slices.spread
    _, picks, scales = Entries(ids, spread.picks, spread.scales).at(places, ids)
    return PooledSlices(Spread(spread.rows, picks, scales), ids)
