"""What must be measured before any weight moves: finiteness, and the norms of gradients."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.scalars import times
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Number, Tensor
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.update import Source, Update
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.variables import on_device_of


class Measured(NamedTuple):
    """The results of measuring one variable's gradient."""

    #: How to unscale and clip the gradient, and the `l2` to add.
    transform: Transform
    #: The squared norm of the transformed gradient, and whether the gradient has any entry. It is
    #: None unless the rule has a per-variable slot, as NovoGrad does.
    norm: tuple[Tensor, Gate] | None


def all_finite(gradients: Sequence[tuple[Parameter, Gradient]]) -> Tensor:
    """Returns a bool scalar: whether all gradients are finite, also in other workers' shards."""
    verdicts = []
    for parameter, gradient in gradients:
        with on_device_of(parameter.variable):
            verdicts.append(gradient.is_finite(parameter))
    verdict = tf.reduce_all(verdicts) if len(verdicts) > 1 else verdicts[0]
    return _workers_of_shards(parameter for parameter, _ in gradients).all("finiteness", verdict)


def _workers_of_shards(parameters: Iterable[Parameter]) -> Workers:
    """Returns the cluster's workers if any parameter is sharded over several; else this one."""
    return next((p.workers for p in parameters if p.workers.are_several), Workers())


def measure(context: Context, updates: Sequence[Update]) -> list[Measured]:
    """Works out how each update's gradient is unscaled and clipped. Shards share one norm."""
    options = context.options
    scale = context.unscale if options.accumulation_steps == 1 else 1 / options.accumulation_steps
    unclipped = Transform(scale, options.clipvalue or math.inf)
    shared: Number = 1.0
    if options.global_clipnorm and updates:
        shared = _clip_factor(_square_sum(updates, unclipped), options.global_clipnorm)

    def of_group(shards: Sequence[Update]) -> Measured:
        own = (
            _clip_factor(_square_sum(shards, unclipped), options.clipnorm)
            if options.clipnorm
            else 1.0
        )
        transform = unclipped._replace(shrink=times(shared, own), l2=options.l2)
        if not context.rule.slot_names("variable"):
            return Measured(transform, None)
        nonempty = _is_nonempty(shards) if options.idle_rows == "skip" else None
        return Measured(transform, (_square_sum(shards, transform), nonempty))

    groups: dict[Hashable, list[Update]] = {}
    for update in updates:
        groups.setdefault(update.parameter.norm_group, []).append(update)
    measured = {key: of_group(shards) for key, shards in groups.items()}
    return [measured[update.parameter.norm_group] for update in updates]


def _clip_factor(square_sum: Tensor, limit: float) -> Tensor:
    """Returns the factor that brings a norm down to `limit`, given the norm's square."""
    return limit / tf.maximum(tf.sqrt(square_sum), limit)


def _square_sum(updates: Sequence[Update], transform: Transform) -> Tensor:
    """Returns the squared norm of all the transformed gradients together, over all workers."""

    def of(parameter: Parameter, source: Source) -> Tensor:
        with on_device_of(parameter.variable):
            return source.over_parts(lambda part: part.square_sum(parameter, transform))

    pairs = [(update.parameter, update.source) for update in updates if update.source]
    sums = [of(*pair) for pair in pairs if not pair[0].workers.are_several]
    if shares := [of(*pair) for pair in pairs if pair[0].workers.are_several]:
        sums.append(_workers_of_shards(p for p, _ in pairs).sum("norm", tf.add_n(shares)))
    return tf.add_n(sums) if len(sums) > 1 else sums[0]


def _is_nonempty(updates: Sequence[Update]) -> Gate:
    """Returns whether any shard of one variable has an entry in its gradient; None for always."""
    gates = [update.source.is_nonempty() for update in updates if update.source]
    if any(gate is None for gate in gates):
        return None
    gate, workers = tf.reduce_any(gates) if gates[1:] else gates[0], updates[0].parameter.workers
    return ~workers.all("emptiness", tf.logical_not(gate)) if workers.are_several else gate
