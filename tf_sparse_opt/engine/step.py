"""One step of an optimizer, from top to bottom.

The step partitions the gradients of sharded tables, sums over replicas, finds duplicate ids and
checks the gradients. Only when all have passed does engine/writing.py change any variable. Last,
the step is counted and the loss scale adjusted.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.pooled_gradients import stored_values
from tf_sparse_opt.backends.protocol import Gradient, Ungrouped
from tf_sparse_opt.checks import MASKED, after_checks, at_static_length, first_bad, out_of_range
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.engine import idle_rows, norms, padding, replicas, sharding, writing
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.features import FEATURES
from tf_sparse_opt.engine.loss_scale import DynamicScale
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.replicas import Total
from tf_sparse_opt.engine.update import Update, batches
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.variables import copies, increment, on_device_of
from tf_sparse_opt.tables import bad_ids
from tf_sparse_opt.tables.deferred.slots import DeferredSlots
from tf_sparse_opt.tables.optimizer_state import OptimizerState
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import ordering, tf_private
from tf_sparse_opt.tf_compat.rewrites import as_written


@dataclass(frozen=True, eq=False)
class Step:
    """Everything that a front end hands to the engine for one step."""

    context: Context
    parameters: Sequence[Parameter]
    #: This replica's gradient for each parameter; None where there is none.
    gradients: Sequence[RawGradient | None]
    #: Whether the gradients are summed over the replicas already.
    summed: bool = False
    #: Whether a gradient that is not finite makes the step change nothing.
    skips_nonfinite: bool = False
    #: Variables to increment if the step is taken, and not skipped.
    counters: Sequence[tf.Variable] = ()
    #: Variables to increment whether the step is taken or skipped.
    call_counters: Sequence[tf.Variable] = ()
    #: The loss scale to adjust afterwards, and its `dynamic_growth_steps`.
    scale: tuple[DynamicScale, int] | None = None
    #: For each variable or shard, the slots that move to its backlog if its steps are deferred. The
    #: sequence is empty for Keras 2.
    deferred_slots: Sequence[DeferredSlots | None] = ()
    #: For each keyed table: the optimizer's state for it, and whether the table has a gradient.
    keyed: Sequence[tuple[OptimizerState, bool]] = ()
    #: Other optimizers' parts of the same step, as in a `SplitOptimizer`. All parts are summed,
    #: checked and gated together. Their own `summed`, `skips_nonfinite`, counters and `scale` are
    #: ignored, so those must be set on this step.
    others: Sequence[Step | ExternalPart] = ()


class Grouped(NamedTuple):
    """One optimizer's part of a step, after duplicates are found and before anything is written."""

    #: The gradients that must be checked.
    gradients: Sequence[tuple[Parameter, Gradient]]
    #: Applies them, given the step's gate.
    write: Callable[[Gate], None]


class ExternalPart(NamedTuple):
    """The part of a step that an external optimizer, such as a stock one, writes."""

    parameters: Sequence[Parameter]
    gradients: Sequence[RawGradient | None]
    #: Takes each parameter's gradient, summed over replicas, and prepares it for the checks.
    group: Callable[[Sequence[Total]], Grouped]


def state(parameter: Parameter, rule: Rule, options: Options) -> list[StateSpec]:
    """Lists the optimizer state of one variable: the rule's slots, then what the options keep."""
    shapes = {"element": parameter.shape, "row": (parameter.rows,), "variable": ()}
    dtype = parameter.compute_dtype
    slots = [
        StateSpec(slot.name, shapes[slot.per], dtype, slot.initial, by_rows=slot.per != "variable")
        for slot in (() if parameter.overwrite else rule.slots)
    ]
    return slots + [spec for feature in FEATURES for spec in feature.state(parameter, options)]


def take(step: Step) -> None:
    """Takes the step. Every replica calls this, and the work is done once for all local ones."""
    step = _by_shards(step)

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


def _by_shards(step: Step) -> Step:
    """Returns the step with no padding in its gradients, and each shard as a separate variable."""
    given = zip(step.parameters, step.gradients, strict=True)
    gradients = [padding.remove(parameter, gradient, step.context) for parameter, gradient in given]
    parameters, gradients = sharding.partition(step.parameters, gradients)
    others = [_by_shards(part) if isinstance(part, Step) else part for part in step.others]
    return replace(step, parameters=parameters, gradients=gradients, others=others)


def apply(step: Step, totals: Sequence[Total]) -> Tensor:
    """Applies the summed gradients to every copy of the variables.

    Returns whether the step was taken, as a tensor that exists only once all checks have passed.
    """
    parts = [step, *step.others]
    unplaced = [p for part in parts for p in part.parameters if not p.placed]
    if len({len(copies(p.variable)) for p in unplaced}) > 1:
        raise ValueError(
            "Some variables are mirrored and some are not. Create the whole model and the "
            "optimizer inside one `strategy.scope()`."
        )
    if tf_private.in_xla():
        ordering.begin_step([stored_values(total[0]) for total in totals if total])
        totals = [total and list(map(_at_static_length, total)) for total in totals]
    grouped, remaining = [], iter(totals)
    for part in parts:
        own = list(itertools.islice(remaining, len(part.parameters)))
        grouped.append(part.group(own) if isinstance(part, ExternalPart) else _group(part, own))

    present = [pair for each in grouped for pair in each.gradients]
    with after_checks([check for _, gradient in present for check in gradient.checks]):
        gate = _gate(step, totals, present)
        for each in grouped:
            each.write(gate)
        return tf.identity(True) if gate is None else gate


def _at_static_length(gradient: RawGradient) -> RawGradient:
    """For XLA: pads slices whose number depends on values up to its bound, with masked ids."""
    if not isinstance(gradient, Slices) or gradient.indices.shape.is_fully_defined():
        return gradient
    ids = tf.cast(gradient.indices, tf.int64)
    # XLA's simplifier for GPUs forgets the length of what is gathered from a single id.
    length = tf.minimum(tf.size(ids, tf.int32), tf.shape(gradient.values, tf.int32)[gradient.axis])
    return Slices(gradient.values, at_static_length(ids, MASKED, length), gradient.axis)


def _gate(
    step: Step, totals: Sequence[Total], present: Sequence[tuple[Parameter, Gradient]]
) -> Gate:
    """Returns whether the step is to be taken; None if nothing can make it skip.

    With `step.skips_nonfinite`, a gradient that is not finite skips the step. Under XLA, which
    cannot raise, so does an id that is out of range, and that id is recorded for the host to
    report.
    """
    verdicts, skips_nonfinite = [], step.skips_nonfinite
    if tf_private.in_xla():
        parameters = (p for part in (step, *step.others) for p in part.parameters)
        unchecked = Table.looked_up()
        for parameter, total in zip(parameters, totals, strict=True):
            if total and isinstance(slices := total[0], Slices):
                size = parameter.shape[slices.axis]
                bad_id = first_bad(tf.cast(slices.indices, tf.int64), size)
                complaint = out_of_range(parameter.name, size, slices.axis)
                Table.of(parameter.variable).keep_bad_id(bad_id, complaint)
                verdicts.append(tf.equal(bad_id, integer(MASKED)))
                unchecked.discard(Table.of(parameter.variable))
        bad_ids.share(parameter.variable for parameter, _ in present)
        # For a table that was looked up but has no slices here, a bad id shows only as NaN.
        skips_nonfinite |= bool(unchecked and present)
    verdicts += [norms.all_finite(present)] if skips_nonfinite else []
    return ordering.in_one_kernel(functools.reduce(tf.logical_and, verdicts)) if verdicts else None


def _group(step: Step, totals: Sequence[Total]) -> Grouped:
    """Chooses each variable's back end and mode for idle rows, and finds its duplicate ids."""
    context = step.context
    for state, has_gradient in step.keyed:
        assert state.table.keys is not None
        if has_gradient:
            applied = (g.values if isinstance(g, Slices) else g for t in totals for g in t or ())
            state.table.keys.lookups.check_trained(applied)
    firsts, by_copy = [], []
    for place, (parameter, total) in enumerate(zip(step.parameters, totals, strict=True)):
        parameter = _noting_access(parameter, total)
        # `fused=True` must not raise for a variable that has no gradient in this step.
        fused = context.options.fused if total or not context.options.fused else None
        backend = choose(parameter.variable, parameter.name, context.rule, fused)
        raw = total[0] if total else None
        if total or context.due is not None:
            slots = step.deferred_slots[place] if step.deferred_slots else None
            by_copy.append(idle_rows.prepare(parameter, raw, context, slots))
        else:
            by_copy.append(parameter.copies())
        firsts.append(Update(context, by_copy[-1][0], backend, raw))
    _find_duplicates(firsts)

    def write(gate: Gate) -> None:
        for state, _ in step.keyed:  # The lookup has admitted keys even if the step is skipped.
            assert state.table.keys is not None
            renew = state.table.keys.end_step(state)
            own = [shard.variable for shard in state.parameter.shards()]
            for parameter, each in zip(step.parameters, by_copy, strict=True):
                for copy in each if any(parameter.variable is part for part in own) else ():
                    renew(copy)
        measured: dict[int, norms.Measured] = {}
        for device in range(max(map(len, by_copy), default=0)):
            updates, regrouped = {}, []
            for place, (first, each, total) in enumerate(zip(firsts, by_copy, totals, strict=True)):
                if device >= len(each):  # A variable with one copy was written with device 0.
                    continue
                updates[place] = replace(first, parameter=each[device], gate=gate)
                # Duplicates are summed on one device, so that replicas get the very same sums.
                if device and total and not isinstance(first.raw, Slices):
                    updates[place].raw = total[min(device, len(total) - 1)]
                    regrouped.append(updates[place])
            _find_duplicates(regrouped)
            with as_written(replicas.are_several()):  # Every copy must get the same bits.
                measured = writing.on_device(context, updates, measured)

    return Grouped([(first.parameter, first.gradient) for first in firsts if first.gradient], write)


def _noting_access(parameter: Parameter, total: Total) -> Parameter:
    """Tells the table whether its gradient is sparse, and returns an updated parameter.

    The parameter's `sparse_access` is true once anything has used the table by rows.
    """
    table = Table.of(parameter.variable)
    table.note_use(by_rows=bool(total and isinstance(total[0], Slices)))
    return replace(parameter, sparse_access=table.state.by_rows)


def _find_duplicates(updates: Sequence[Update]) -> None:
    """Sets `gradient` on each update that has a raw gradient, by calling its back end."""
    for batch in batches(update for update in updates if update.raw is not None):
        with on_device_of(batch[0].parameter.variable):
            given = [Ungrouped(u.raw, u.parameter, u.includes_idle_rows) for u in batch]
            for update, gradient in zip(batch, batch[0].backend.group(given), strict=True):
                update.gradient = gradient
