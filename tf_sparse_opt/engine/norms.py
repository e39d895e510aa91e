"""What must be measured before any weight moves: finiteness, and the norms of gradients."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.core.scalars import times
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Number, Tensor
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.update import Source, Update
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.variables import beside


class Measured(NamedTuple):
    transform: Transform
    #: For rules that need the norm: its square, and whether the gradient has any entry.
    norm: tuple[Tensor, Gate] | None


def all_finite(gradients: Sequence[tuple[Parameter, Gradient]]) -> Tensor:
    verdicts = []
    for parameter, gradient in gradients:
        with beside(parameter.variable):
            verdicts.append(gradient.is_finite(parameter))
    return tf.reduce_all(verdicts) if len(verdicts) > 1 else verdicts[0]


def measure(context: Context, updates: Sequence[Update]) -> list[Measured]:
    """For each update, how its gradient is unscaled and clipped. Shards share one norm."""
    options = context.options
    scale = context.unscale if options.accumulation_steps == 1 else 1 / options.accumulation_steps
    unclipped = Transform(scale, options.clipvalue or math.inf)
    shared: Number = 1.0
    if options.global_clipnorm and updates:
        shared = _shrink(_square_sum(updates, unclipped), options.global_clipnorm)

    def of_group(shards: Sequence[Update]) -> Measured:
        own = _shrink(_square_sum(shards, unclipped), options.clipnorm) if options.clipnorm else 1.0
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


def _shrink(square_sum: Tensor, limit: float) -> Tensor:
    return limit / tf.maximum(tf.sqrt(square_sum), limit)


def _square_sum(updates: Sequence[Update], transform: Transform) -> Tensor:
    def of(parameter: Parameter, source: Source) -> Tensor:
        with beside(parameter.variable):
            return source.over_parts(lambda part: part.square_sum(parameter, transform))

    sums = [of(update.parameter, update.source) for update in updates if update.source]
    return tf.add_n(sums) if len(sums) > 1 else sums[0]


def _is_nonempty(updates: Sequence[Update]) -> Gate:
    gates = [update.source.is_nonempty() for update in updates if update.source]
    if any(gate is None for gate in gates):
        return None
    return tf.reduce_any(gates) if len(gates) > 1 else gates[0]
