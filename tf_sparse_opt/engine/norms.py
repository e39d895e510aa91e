"""What must be measured before any weight moves: finiteness, and the norms of gradients."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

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


#: Squared norms of gradients, each with the parameter whose gradient it is.
Squares: TypeAlias = list[tuple[Parameter, Tensor]]
#: The key of the global norm among the results of `shared`.
_GLOBAL = "global"


def all_finite(
    gradients: Sequence[tuple[Parameter, Gradient]],
    verdicts: Sequence[Tensor] = (),
    checked: Sequence[Parameter] = (),
) -> Tensor:
    """Returns a bool scalar: whether all gradients are finite, also in other workers' shards.

    `verdicts` are results of `finite_here` for the gradients of the further parameters `checked`.
    """
    workers = _workers_of_shards([*checked, *(parameter for parameter, _ in gradients)])
    return workers.all("finiteness", finite_here(gradients, verdicts))


def finite_here(
    gradients: Sequence[tuple[Parameter, Gradient]], verdicts: Sequence[Tensor] = ()
) -> Tensor:
    """Returns whether these gradients are finite, and the `verdicts` true. Nothing is sent."""
    verdicts = list(verdicts)
    for parameter, gradient in gradients:
        with on_device_of(parameter.variable):
            verdicts.append(gradient.is_finite(parameter))
    return tf.reduce_all(verdicts) if len(verdicts) > 1 else verdicts[0]


def _workers_of_shards(parameters: Iterable[Parameter]) -> Workers:
    """Returns the cluster's workers if any parameter is sharded over several; else this one."""
    return next((p.workers for p in parameters if p.workers.are_several), Workers())


def squares_to_share(context: Context, updates: Sequence[Update]) -> Squares:
    """Measures those of one device's gradients that count in a norm of other devices too."""
    options, squares = context.options, []
    for update in updates if options.accumulation_steps == 1 else ():
        parameter = update.parameter
        is_shard = parameter.shard and parameter.in_compiled_call
        is_shared = options.global_clipnorm or (options.clipnorm and is_shard)
        if is_shared and update.gradient and parameter.copy == 0 and not parameter.overwrite:
            with on_device_of(parameter.variable):
                squares.append(
                    (parameter, update.gradient.square_sum(parameter, _unclipped(context)))
                )
    return squares


def shared(context: Context, squares: Squares) -> dict[Hashable, Tensor]:
    """Adds up the results of `squares_to_share` from all devices, for `measure` to use."""
    groups: dict[Hashable, Squares] = {}
    for parameter, square in squares:
        key = _GLOBAL if context.options.global_clipnorm else parameter.norm_group
        groups.setdefault(key, []).append((parameter, square))
    return {key: _total(group) for key, group in groups.items()}


def _unclipped(context: Context) -> Transform:
    """Returns what is done to a gradient before its norm is taken for clipping."""
    options = context.options
    scale = context.unscale if options.accumulation_steps == 1 else 1 / options.accumulation_steps
    return Transform(scale, options.clipvalue or math.inf)


def measure(
    context: Context, updates: Sequence[Update], known: Mapping[Hashable, Tensor] | None = None
) -> list[Measured]:
    """Works out how each update's gradient is unscaled and clipped. Shards share one norm.

    `known` has the squared norms that `shared` has added up already.
    """
    options, unclipped = context.options, _unclipped(context)

    def clip_factor(key: Hashable, group: Sequence[Update], limit: float | None) -> Number:
        if not (limit and group):
            return 1.0
        square_sum = known[key] if known and key in known else _square_sum(group, unclipped)
        return limit / tf.maximum(tf.sqrt(square_sum), limit)

    common = clip_factor(_GLOBAL, updates, options.global_clipnorm)

    def of_group(shards: Sequence[Update]) -> Measured:
        own = clip_factor(shards[0].parameter.norm_group, shards, options.clipnorm)
        transform = unclipped._replace(shrink=times(common, own), l2=options.l2)
        if not context.rule.slot_names("variable"):
            return Measured(transform, None)
        nonempty = _is_nonempty(shards) if options.idle_rows == "skip" else None
        return Measured(transform, (_square_sum(shards, transform), nonempty))

    groups: dict[Hashable, list[Update]] = {}
    for update in updates:
        groups.setdefault(update.parameter.norm_group, []).append(update)
    measured = {key: of_group(shards) for key, shards in groups.items()}
    return [measured[update.parameter.norm_group] for update in updates]


def _square_sum(updates: Sequence[Update], transform: Transform) -> Tensor:
    """Returns the squared norm of all the transformed gradients together, over all workers."""

    def of(parameter: Parameter, source: Source) -> Tensor:
        with on_device_of(parameter.variable):
            return source.over_parts(lambda part: part.square_sum(parameter, transform))

    return _total([(u.parameter, of(u.parameter, u.source)) for u in updates if u.source])


def _total(squares: Squares) -> Tensor:
    """Returns the sum of squared norms. Those of shards are summed over all workers."""
    sums = [square for parameter, square in squares if not parameter.workers.are_several]
    if shares := [square for parameter, square in squares if parameter.workers.are_several]:
        sums.append(_workers_of_shards(p for p, _ in squares).sum("norm", tf.add_n(shares)))
    return tf.add_n(sums) if len(sums) > 1 else sums[0]


def _is_nonempty(updates: Sequence[Update]) -> Gate:
    """Returns whether any shard of one variable has an entry in its gradient; None for always."""
    gates = [update.source.is_nonempty() for update in updates if update.source]
    if any(gate is None for gate in gates):
        return None
    gate, workers = tf.reduce_any(gates) if gates[1:] else gates[0], updates[0].parameter.workers
    return ~workers.all("emptiness", tf.logical_not(gate)) if workers.are_several else gate
