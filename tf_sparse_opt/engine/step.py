"""One step, from top to bottom.

Partition, sum over replicas, find duplicates, check, collect, measure, write, count.
Nothing is written until every gradient has passed its checks.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.pooled_gradients import stored_values
from tf_sparse_opt.backends.protocol import Backend, Gradient
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.engine import idle_rows, norms, padding, replicas, sharding
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.features import FEATURES
from tf_sparse_opt.engine.loss_scale import DynamicScale
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.replacement import replace_value
from tf_sparse_opt.engine.replicas import Total
from tf_sparse_opt.engine.update import Source, Update, sweeps
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage import precision
from tf_sparse_opt.storage.checks import after, is_usable
from tf_sparse_opt.storage.parameter import Parameter, State
from tf_sparse_opt.storage.regions import both, gated
from tf_sparse_opt.storage.variables import assign, beside, copies, increment, read
from tf_sparse_opt.tables.deferred.slots import DeferredSlots
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import ordering, tf_private


@dataclass(frozen=True, eq=False)
class Step:
    """All that a front end hands to the engine, in one go."""

    context: Context
    parameters: Sequence[Parameter]
    #: This replica's gradients; None where there is none.
    gradients: Sequence[RawGradient | None]
    #: Whether they are summed over the replicas already.
    summed: bool = False
    #: Whether a gradient that is not finite makes the step change nothing.
    guard: bool = False
    #: The variables that count the steps taken, and those that count skipped steps too.
    counters: Sequence[tf.Variable] = ()
    call_counters: Sequence[tf.Variable] = ()
    #: The loss scale to adjust afterwards, and its `dynamic_growth_steps`.
    scale: tuple[DynamicScale, int] | None = None
    #: For each variable or shard, the slots that move if its steps are deferred. Keras 2 has none.
    deferred_slots: Sequence[DeferredSlots | None] = ()
    #: Other optimizers' parts of the same step. All share this one's sum, checks and gate, and
    #: what they ask of `summed`, `guard`, the counters and `scale` must be asked here.
    others: Sequence[Step | ExternalPart] = ()


class Grouped(NamedTuple):
    """A part of a step that has written nothing yet: what is to be checked, and how it goes on."""

    gradients: Sequence[tuple[Parameter, Gradient]]
    write: Callable[[Gate], None]


class ExternalPart(NamedTuple):
    """The part of a step that an external optimizer, such as a stock one, writes."""

    parameters: Sequence[Parameter]
    gradients: Sequence[RawGradient | None]
    group: Callable[[Sequence[Total]], Grouped]


_Part = TypeVar("_Part", bound=Step | ExternalPart)


def state(parameter: Parameter, rule: Rule, options: Options) -> list[State]:
    """All that the optimizer must keep for a variable: the rule's slots, then the options' own."""
    shapes = {"element": parameter.shape, "row": (parameter.rows,), "variable": ()}
    dtype = parameter.compute_dtype
    slots = [
        State(slot.name, shapes[slot.per], dtype, slot.initial, by_rows=slot.per != "variable")
        for slot in (() if parameter.overwrite else rule.slots)
    ]
    return slots + [spec for feature in FEATURES for spec in feature.state(parameter, options)]


def take(step: Step) -> None:
    """Takes the step. Every replica calls this, and the work is done once for all local ones."""
    step = replace(_by_shards(step), others=list(map(_by_shards, step.others)))

    def once(totals: Sequence[Total]) -> None:
        with tf_private.unrecorded():  # Forward mode has no derivative for a sparse read.
            taken = apply(step, totals)
        for counter in step.call_counters:
            increment(counter, tf.logical_or(taken, True))
        for counter in step.counters:
            increment(counter, taken)
        if step.scale:
            step.scale[0].adjust(taken, step.scale[1])

    parts = [step, *step.others]
    parameters = [parameter for part in parts for parameter in part.parameters]
    gradients = [gradient for part in parts for gradient in part.gradients]
    replicas.run_once(once, parameters, gradients, step.summed)


def _by_shards(part: _Part) -> _Part:
    """Without padding in the gradients, and with each shard as a variable of its own."""
    if not isinstance(part, Step):
        return part
    pairs = [
        pair
        for parameter, gradient in zip(part.parameters, part.gradients, strict=True)
        for pair in sharding.partition(parameter, padding.remove(parameter, gradient, part.context))
    ]
    return replace(part, parameters=[p for p, _ in pairs], gradients=[g for _, g in pairs])


def apply(step: Step, totals: Sequence[Total]) -> Tensor:
    """Applies the summed gradients to every copy of the variables.

    Returns whether the step was taken, as a tensor that exists only once all checks have passed.
    """
    parts = [step, *step.others]
    if (
        len({len(copies(p.variable)) for part in parts for p in part.parameters if not p.placed})
        > 1
    ):
        raise ValueError(
            "Some variables are mirrored and some are not. Create the whole model and the "
            "optimizer inside one `strategy.scope()`."
        )
    if tf_private.in_xla():
        ordering.begin_step([stored_values(total[0]) for total in totals if total])
    grouped, remaining = [], iter(totals)
    for part in parts:
        own = list(itertools.islice(remaining, len(part.parameters)))
        grouped.append(part.group(own) if isinstance(part, ExternalPart) else _group(part, own))

    present = [pair for each in grouped for pair in each.gradients]
    with after([check for _, gradient in present for check in gradient.checks]):
        gate = _gate(step, totals, present)
        for each in grouped:
            each.write(gate)
        return tf.identity(True) if gate is None else gate


def _gate(
    step: Step, totals: Sequence[Total], present: Sequence[tuple[Parameter, Gradient]]
) -> Gate:
    """Whether the step is taken. Under XLA, which cannot raise, a bad index skips it."""
    verdicts, guard = [], step.guard
    if tf_private.in_xla():
        parameters = (p for part in (step, *step.others) for p in part.parameters)
        unchecked = Table.looked_up()
        for parameter, total in zip(parameters, totals, strict=True):
            if total and isinstance(slices := total[0], Slices):
                ids, size = tf.cast(slices.indices, tf.int64), parameter.shape[slices.axis]
                verdicts.append(tf.reduce_all(is_usable(ids, size)))
                unchecked.discard(Table.of(parameter.variable))
        guard |= bool(unchecked and present)  # Their bad ids show only as NaN.
    verdicts += [norms.all_finite(present)] if guard else []
    return ordering.in_one_kernel(functools.reduce(tf.logical_and, verdicts)) if verdicts else None


def _group(step: Step, totals: Sequence[Total]) -> Grouped:
    context = step.context
    firsts, by_copy = [], []
    for place, (parameter, total) in enumerate(zip(step.parameters, totals, strict=True)):
        parameter = _noting_access(parameter, total)
        # `fused=True` is not held against a variable that this step leaves alone.
        fused = context.options.fused if total or not context.options.fused else None
        backend = choose(parameter.variable, parameter.name, context.rule, fused)
        raw = total[0] if total else None
        if total or context.due is not None:
            slots = step.deferred_slots[place] if step.deferred_slots else None
            by_copy.append(idle_rows.prepare(parameter, raw, context, slots))
        else:
            by_copy.append(parameter.copies())
        firsts.append(_grouped(context, by_copy[-1][0], backend, raw))

    def write(gate: Gate) -> None:
        measured: dict[int, norms.Measured] = {}
        for device in range(max(map(len, by_copy), default=0)):
            updates = {}
            for place, (first, each, total) in enumerate(zip(firsts, by_copy, totals, strict=True)):
                if device >= len(each):  # It has one copy, which is done with the first device's.
                    continue
                # Duplicates are summed on one device, so that replicas get the very same sums.
                if device and total and not isinstance(first.raw, Slices):
                    raw = total[min(device, len(total) - 1)]
                    first = _grouped(context, each[device], first.backend, raw)
                updates[place] = replace(first, parameter=each[device], gate=gate)
            measured = _apply_on_device(context, updates, measured)

    return Grouped([(first.parameter, first.gradient) for first in firsts if first.gradient], write)


def _noting_access(parameter: Parameter, total: Total) -> Parameter:
    table = Table.of(parameter.variable)
    table.note_use(by_rows=bool(total and isinstance(total[0], Slices)))
    return replace(parameter, sparse_access=table.usage.by_rows)


def _grouped(
    context: Context, parameter: Parameter, backend: Backend, raw: RawGradient | None
) -> Update:
    with beside(parameter.variable):
        swept = sweeps(parameter)
        gradient = None if raw is None else backend.group(raw, parameter, swept)
    return Update(context, parameter, backend, raw, gradient, gate=None)


def _apply_on_device(
    context: Context, updates: Mapping[int, Update], measured: dict[int, norms.Measured]
) -> dict[int, norms.Measured]:
    """Only the first device takes the norms, and returns them for the others."""
    for update in updates.values():
        with beside(update.parameter.variable):
            _collect(update)
    # Every norm is taken before any weight moves: with `l2`, it depends on all shards' weights.
    moving = {place: update for place, update in updates.items() if update.source}
    if not measured:
        measured = dict(zip(moving, norms.measure(context, list(moving.values())), strict=True))
    begun: dict[Hashable, Any] = {}
    for place, update in moving.items():
        with beside(update.parameter.variable):
            _write(update, measured[place], begun)
    for update in updates.values():
        for feature in update.features:
            with beside(update.parameter.variable):
                feature.close(update)
    return measured


def _collect(update: Update) -> None:
    """Finds the update's features, and the gradient that is to reach the rule."""
    parameter, gradient, due = update.parameter, update.gradient, update.context.due
    if parameter.overwrite:
        if update.raw is not None:
            replace_value(parameter, update.raw, due, update.gate)
        return
    if gradient is not None and due is None:
        part = gradient.with_idle_rows(parameter) if update.sweeps else gradient
        update.source = Source(lambda visit: visit(part), gradient.region.is_nonempty, update.gate)
    update.features = [feature() for feature in FEATURES if feature.applies(update)]
    for feature in update.features:
        feature.collect(update)


def _write(update: Update, measured: norms.Measured, begun: dict[Hashable, Any]) -> None:
    """`begun` has the coefficients of each variable so far, whose shards share them."""
    assert update.source is not None
    context, parameter, gate = update.context, update.parameter, update.source.gate
    coefficients, decay = context.coefficients(parameter.decays)
    transform = measured.transform._replace(decay=decay)
    if measured.norm is not None:
        square_sum, nonempty = measured.norm
        group = parameter.shard.owner if parameter.shard else id(update)
        if group not in begun:
            begun[group] = _begin_variable(update, coefficients, square_sum, both(gate, nonempty))
        coefficients = begun[group]
    key = precision.rounding_key(parameter, context.calls)

    def write_part(part: Gradient) -> float:
        update.before_write(part.region, gate)
        part.update(parameter, context.rule, coefficients, transform, gate, key, update.catch_up)
        for feature in update.features:
            feature.after_write(update, part.region, gate)
        return 0.0

    for feature in update.features:
        feature.begin(update, gate)
    update.source.over_parts(write_part)
    for feature in update.features:
        feature.end(update, coefficients, transform, gate)


def _begin_variable(update: Update, coefficients: Any, square_sum: Tensor, gate: Gate) -> Any:
    """Updates the slots that hold one number for the variable. Returns the new coefficients."""
    rule = update.context.rule
    slots = [update.parameter.state[name] for name in rule.slot_names("variable")]
    old = [tf.cast(tf.reshape(read(slot), []), tf.float64) for slot in slots]
    coefficients, *new = rule.begin_variable(coefficients, square_sum, *old)
    for slot, value, before in zip(slots, new, old, strict=True):
        assign(slot, tf.reshape(tf.cast(gated(gate, value, before), slot.dtype), slot.shape))
    return coefficients
