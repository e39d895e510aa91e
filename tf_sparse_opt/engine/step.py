"""One step, in one order.

Sum duplicates, unscale, check, accumulate, clip, decay and rule, constraint, moving average.
Nothing is written until every gradient has passed its checks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_sparse_opt.engine import accumulation, averaging, paths, precision
from tf_sparse_opt.engine.gradient import Gradient
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.parameter import Parameter, State, beside, copies
from tf_sparse_opt.engine.regions import Gate
from tf_sparse_opt.engine.replicas import Total
from tf_sparse_opt.engine.settings import Settings
from tf_sparse_opt.engine.slices import RawGradient, Slices
from tf_sparse_opt.engine.transform import Transform, times
from tf_sparse_opt.engine.update import Update, overwrite_with_average, overwrite_with_gradient
from tf_sparse_opt.rules.base import Number, Rule, Tensor

#: Called with each variable's parameter, its gradient and the function that writes its update.
Writer = Callable[[Parameter, RawGradient | None, Callable[[], None]], None]


def state(parameter: Parameter, rule: Rule, options: Options) -> list[State]:
    """All that the optimizer must keep for a variable: the rule's slots, then the options' own."""
    extras = [
        spec
        for module in (precision, accumulation, averaging)
        for spec in module.state(parameter, options)
    ]
    if parameter.overwrite:
        return extras
    shapes = {"element": parameter.shape, "row": (parameter.rows,), "variable": ()}
    return [
        State(slot.name, shapes[slot.per], parameter.compute_dtype, slot.initial)
        for slot in rule.slots
    ] + extras


def apply(
    settings: Settings,
    parameters: Sequence[Parameter],
    totals: Sequence[Total],
    guard: bool,
    writer: Writer = lambda parameter, gradient, write: write(),
) -> Tensor:
    """Takes the step on every copy of the variables.

    With `guard`, a gradient that is not finite makes it change nothing. Returns whether the step
    was taken, as a tensor that exists only once all checks have passed.
    """
    if len({len(copies(parameter.variable)) for parameter in parameters}) > 1:
        raise ValueError(
            "Some variables are mirrored and some are not. Create the whole model and the "
            "optimizer inside one `strategy.scope()`."
        )
    by_device = list(zip(*(parameter.copies() for parameter in parameters), strict=True))

    def prepare(raw: RawGradient, parameter: Parameter) -> Gradient:
        return paths.prepare(raw, parameter, settings.rule, settings.options)

    first = [total and prepare(total[0], p) for p, total in zip(by_device[0], totals, strict=True)]
    present = [(p, g) for p, g in zip(by_device[0], first, strict=True) if isinstance(g, Gradient)]
    with tf.control_dependencies(joined([check for _, g in present for check in g.checks])):
        gate = all_finite(present) if guard else None
        for device, local in enumerate(by_device):
            jobs = []
            for parameter, total, gradient in zip(local, totals, first, strict=True):
                raw = total[min(device, len(total) - 1)] if total else None
                # Duplicates are summed on one device, so that replicas get the very same sums.
                if device and raw is not None and not isinstance(raw, Slices):
                    gradient = prepare(raw, parameter)
                jobs.append((parameter, raw, gradient))
            _apply_on_device(settings, jobs, gate, writer)
        return tf.identity(True) if gate is None else gate


def all_finite(gradients: Sequence[tuple[Parameter, Gradient]]) -> Tensor:
    verdicts = []
    for parameter, gradient in gradients:
        with beside(parameter.variable):
            verdicts.append(gradient.is_finite(parameter))
    return tf.reduce_all(verdicts) if len(verdicts) > 1 else verdicts[0]


def joined(checks: list[Any]) -> list[Any]:
    return [tf.group(checks)] if checks and not tf.executing_eagerly() else []


def _apply_on_device(
    settings: Settings, jobs: Sequence[tuple[Parameter, Any, Any]], gate: Gate, writer: Writer
) -> None:
    options = settings.options
    updates: list[tuple[Update, RawGradient | None]] = []
    for parameter, raw, gradient in jobs:
        with beside(parameter.variable):
            if parameter.overwrite:
                if gradient is not None:
                    overwrite_with_gradient(settings, parameter, raw, gate)
            elif gradient is not None or options.accumulation_steps > 1:
                updates.append((Update(settings, parameter, gradient, gate), raw))

    wholes: dict[Hashable, _Whole] = {}
    for update, _ in updates:
        wholes.setdefault(update.parameter.whole, _Whole([])).shards.append(update)
    scale = settings.unscale if options.accumulation_steps == 1 else 1 / options.accumulation_steps
    unclipped = Transform(scale, options.clipvalue or math.inf)
    shared: Number = 1.0
    if options.global_clipnorm and updates:
        total = _Whole([update for update, _ in updates]).square_sum(unclipped)
        shared = _shrink(total, options.global_clipnorm)

    # Every norm is taken before any weight moves: with `l2`, it depends on all shards' weights.
    for whole in wholes.values():
        shrink = _shrink(whole.square_sum(unclipped), options.clipnorm) if options.clipnorm else 1.0
        whole.transform = unclipped._replace(shrink=times(shared, shrink), l2=options.l2)
        if settings.rule.slot_names("variable"):
            whole.norm = whole.square_sum(whole.transform), whole.is_nonempty()
    for update, raw in updates:
        whole = wholes[update.parameter.whole]
        with beside(update.parameter.variable):
            write = functools.partial(update.write, whole.transform, whole.norm)
            writer(update.parameter, raw, write)

    if options.ema_momentum is not None and options.ema_overwrite_frequency:
        for parameter, _, gradient in jobs:
            with beside(parameter.variable):
                overwrite_with_average(settings, parameter, gradient, gate)


def _shrink(square_sum: Tensor, limit: float) -> Tensor:
    return limit / tf.maximum(tf.sqrt(square_sum), limit)


@dataclass
class _Whole:
    """The updates that share a norm: one, unless the variable is partitioned."""

    shards: list[Update]
    transform: Transform = Transform()  # noqa: RUF009
    norm: tuple[Tensor, Gate] | None = None

    def square_sum(self, transform: Transform) -> Tensor:
        sums = [shard.square_sum(transform) for shard in self.shards]
        return tf.add_n(sums) if len(sums) > 1 else sums[0]

    def is_nonempty(self) -> Gate:
        gates = [shard.is_nonempty() for shard in self.shards]
        if any(gate is None for gate in gates):
            return None
        return tf.reduce_any(gates) if len(gates) > 1 else gates[0]
