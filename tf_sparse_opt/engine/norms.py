"""What must be measured before any weight moves: finiteness, and the norms of gradients."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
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


class Term(NamedTuple):
    """What one gradient adds to a sum that spans devices, such as the square of a global norm."""

    #: Says which sum. That of one table's shards has their `norm_group`.
    key: Hashable
    parameter: Parameter
    value: Tensor


#: The key of the global norm; and a part of the key that counts a table's shards with any entry.
_GLOBAL, _NONEMPTY = "global", "nonempty"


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


def terms_to_share(context: Context, updates: Sequence[Update]) -> list[Term]:
    """Measures those of one device's gradients that count in a norm of other devices too."""
    options, terms = context.options, []
    for update in updates if options.accumulation_steps == 1 else ():
        parameter, gradient = update.parameter, update.gradient
        if gradient is None or parameter.copy or parameter.overwrite:
            continue
        is_shard = parameter.shard and parameter.in_compiled_call
        keys: list[Hashable] = [_GLOBAL] if options.global_clipnorm else []
        if is_shard and (options.clipnorm or update.variable_slots):
            keys.append(parameter.norm_group)
        with on_device_of(parameter.variable):
            square_sum = gradient.square_sum(parameter, _unclipped(context)) if keys else None
            terms += [Term(key, parameter, square_sum) for key in keys]
            needs_entries = is_shard and update.variable_slots and options.idle_rows == "skip"
            if needs_entries and (is_nonempty := gradient.region.is_nonempty()) is not None:
                count = tf.cast(is_nonempty, tf.float64)
                terms.append(Term((_NONEMPTY, parameter.norm_group), parameter, count))
    return terms


def shared(terms: Sequence[Term]) -> dict[Hashable, Tensor]:
    """Adds up the results of `terms_to_share` from all devices, for `measure` to use."""
    groups: dict[Hashable, list[tuple[Parameter, Tensor]]] = {}
    for key, parameter, value in terms:
        groups.setdefault(key, []).append((parameter, value))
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

    `known` has the sums that `shared` has added up already.
    """
    options, unclipped, sums = context.options, _unclipped(context), known or {}

    def clip_factor(key: Hashable, group: Sequence[Update], limit: float | None) -> Number:
        if not (limit and group):
            return 1.0
        square_sum = sums[key] if key in sums else _square_sum(group, unclipped)
        return limit / tf.maximum(tf.sqrt(square_sum), limit)

    common = clip_factor(_GLOBAL, updates, options.global_clipnorm)

    def of_group(shards: Sequence[Update]) -> Measured:
        key = shards[0].parameter.norm_group
        own = clip_factor(key, shards, options.clipnorm)
        transform = unclipped._replace(shrink=times(common, own), l2=options.l2)
        if not context.rule.slot_names("variable"):
            return Measured(transform, None)
        if key in sums:  # There is no `l2` then, so clipping only scales the norm.
            square_sum = times(times(transform.shrink, transform.shrink), sums[key])
            count = sums.get((_NONEMPTY, key))
            return Measured(transform, (square_sum, None if count is None else count > 0))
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


def _total(squares: Sequence[tuple[Parameter, Tensor]]) -> Tensor:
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
