"""One step of an optimizer, from top to bottom.

The step partitions the gradients of sharded tables, sums over replicas, finds duplicate ids and
checks the gradients. Only when all have passed does engine/writing.py change any variable. Last,
the step is counted and the loss scale adjusted. engine/on_gpus.py compiles each GPU's part of that.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.pooled_gradients import stored_values
from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.checks import MASKED, after_checks, at_static_length, first_bad, out_of_range
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine import compilable, norms, padding, replicas, sharding
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.counting import Counts
from tf_sparse_opt.engine.features import FEATURES
from tf_sparse_opt.engine.loss_scale import DynamicScale
from tf_sparse_opt.engine.on_gpus import GpuCalls
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.replicas import Total
from tf_sparse_opt.engine.update import Update
from tf_sparse_opt.engine.work import Work, plan
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.variables import copies
from tf_sparse_opt.tables import bad_ids
from tf_sparse_opt.tables.deferred.slots import DeferredSlots
from tf_sparse_opt.tables.optimizer_state import OptimizerState
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import ordering, tf_private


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
    """An external optimizer's part of a step, after its duplicates are summed."""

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
            apply(step, totals)

    parts = [step, *step.others]
    parameters = [parameter for part in parts for parameter in part.parameters]
    gradients = [gradient for part in parts for gradient in part.gradients]
    replicas.run_once(once, parameters, gradients, step.summed)


def _by_shards(step: Step) -> Step:
    """Returns the step with no padding in its gradients, and each shard as a separate variable."""
    given = zip(step.parameters, step.gradients, strict=True)
    gradients = [padding.remove(parameter, gradient, step.context) for parameter, gradient in given]
    parameters = compilable.marked(step.context, step.parameters, gradients)
    parameters, gradients = sharding.partition(parameters, gradients)
    others = [_by_shards(part) if isinstance(part, Step) else part for part in step.others]
    return replace(step, parameters=parameters, gradients=gradients, others=others)


def apply(step: Step, totals: Sequence[Total]) -> None:
    """Applies the summed gradients to every copy of the variables, and counts the step."""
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
    works, external, remaining = [], [], iter(totals)
    for part in parts:
        own = list(itertools.islice(remaining, len(part.parameters)))
        if isinstance(part, ExternalPart):
            external.append(part.group(own))
        else:
            works.append(_planned(part, own))
    updates = [update for work in works for each in work.variables for update in each]
    gpus = GpuCalls(works, step.skips_nonfinite, bool(external))
    for work in works:
        work.group()

    grouped: list[Work | Grouped] = [*works, *external]
    present = [pair for each in grouped for pair in each.gradients]
    counts = Counts(step.counters, step.call_counters, step.scale)
    with after_checks(gpus.checks + [check for _, each in present for check in each.checks]):
        gate = None if gpus.are_self_contained else _gate(step, totals, present, gpus)
        _end_keyed_steps([part for part in parts if isinstance(part, Step)], updates)
        gate, is_counted = gpus.write(gate, counts)
        for each in grouped:
            each.write(gate)
        if not is_counted:
            counts.count(gate)


def _at_static_length(gradient: RawGradient) -> RawGradient:
    """For XLA: pads slices whose number depends on values up to its bound, with masked ids."""
    if not isinstance(gradient, Slices) or gradient.indices.shape.is_fully_defined():
        return gradient
    ids = tf.cast(gradient.indices, tf.int64)
    # XLA's simplifier for GPUs forgets the length of what is gathered from a single id.
    length = tf.minimum(tf.size(ids, tf.int32), tf.shape(gradient.values, tf.int32)[gradient.axis])
    return Slices(gradient.values, at_static_length(ids, MASKED, length), gradient.axis)


def _gate(
    step: Step,
    totals: Sequence[Total],
    present: Sequence[tuple[Parameter, Gradient]],
    gpus: GpuCalls,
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
    of_gpus = gpus.measure()
    if skips_nonfinite:
        verdicts.append(norms.all_finite(present, of_gpus, gpus.parameters))
    return ordering.in_one_kernel(functools.reduce(tf.logical_and, verdicts)) if verdicts else None


def _planned(step: Step, totals: Sequence[Total]) -> Work:
    """Chooses each variable's back end and mode for idle rows. It makes no op."""
    for state, has_gradient in step.keyed:
        assert state.table.keys is not None
        if has_gradient:
            applied = (g.values if isinstance(g, Slices) else g for t in totals for g in t or ())
            state.table.keys.lookups.check_trained(applied)
    slots = step.deferred_slots or [None] * len(totals)
    given = zip(step.parameters, totals, slots, strict=True)
    return Work(step.context, [plan(step.context, *each) for each in given])


def _end_keyed_steps(parts: Sequence[Step], updates: Sequence[Update]) -> None:
    """Ends the step of each keyed table. The lookup has admitted keys even if it is skipped."""
    for state, _ in (each for part in parts for each in part.keyed):
        assert state.table.keys is not None
        tables = {Table.of(shard.variable) for shard in state.parameter.shards()}
        own = [update for update in updates if Table.of(update.parameter.variable) in tables]
        renew = state.table.keys.end_step(state, pads=own[0].parameter.in_compiled_call)
        for update in own:
            update.renew = renew
