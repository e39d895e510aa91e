"""The second half of a step, once its checks have passed: collect, measure, write."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.protocol import Gradient, Job
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.engine import norms
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.features import FEATURES
from tf_sparse_opt.engine.replacement import replace_value
from tf_sparse_opt.engine.update import Source, Update, batches
from tf_sparse_opt.storage.regions import both_gates, gated
from tf_sparse_opt.storage.variables import assign, on_device_of, read


def on_device(
    context: Context,
    updates: Mapping[int, Update],
    measured: dict[int, norms.Measured],
    shared_norms: Mapping[Hashable, Tensor],
) -> dict[int, norms.Measured]:
    """Applies a step to one device's copies of the variables, and returns the measured norms.

    Args:
        updates: The updates, by the position of their parameter in the step.
        measured: Empty for the first device, which measures the gradients. Every other device is
            given the first one's result, so that all copies are clipped alike.
        shared_norms: The result of `norms.shared`, if other gradients count in these norms.
    """
    for update in updates.values():
        with on_device_of(update.parameter.variable):
            _collect(update)
    # Every norm is taken before any weight moves: with `l2`, it depends on all shards' weights.
    moving = {place: update for place, update in updates.items() if update.source}
    if not measured:
        results = norms.measure(context, list(moving.values()), shared_norms)
        measured = dict(zip(moving, results, strict=True))
    norm_of = {update: measured[place] for place, update in moving.items()}
    begun: dict[Hashable, Any] = {}
    for batch in batches(moving.values()):
        with on_device_of(batch[0].parameter.variable):
            _write(batch, [_begin(update, norm_of[update], begun) for update in batch])
    for update in updates.values():
        for feature in update.features:
            with on_device_of(update.parameter.variable):
                feature.close(update)
    return measured


def _collect(update: Update) -> None:
    """Sets the update's `features`, and its `source`: the gradient that is to reach the rule."""
    parameter, gradient, due = update.parameter, update.gradient, update.context.due
    if parameter.overwrite:
        if update.raw is not None:
            replace_value(parameter, update.raw, due, update.gate)
        return
    if gradient is not None and due is None:
        part = gradient.with_idle_rows(parameter) if update.includes_idle_rows else gradient
        update.source = Source(lambda visit: visit(part), gradient.region.is_nonempty, update.gate)
    update.features = [feature() for feature in FEATURES if feature.applies(update)]
    for feature in update.features:
        feature.collect(update)


def _begin(update: Update, measured: norms.Measured, begun: dict[Hashable, Any]) -> Job:
    """Updates per-variable slots, calls each `Feature.begin`, and returns the back end's job.

    `begun` caches the coefficients of the variables whose per-variable slots are updated already.
    The shards of a table share those slots, which must be updated only once.
    """
    assert update.source is not None
    context, parameter, gate = update.context, update.parameter, update.source.gate
    coefficients, decay = context.coefficients(parameter.decays)
    transform = measured.transform._replace(decay=decay)
    if measured.norm is not None:
        square_sum, nonempty = measured.norm
        group = parameter.shard.table_id if parameter.shard else id(update)
        if group not in begun:
            slot_gate = both_gates(gate, nonempty)
            begun[group] = _begin_variable(update, coefficients, square_sum, slot_gate)
        coefficients = begun[group]
    for feature in update.features:
        feature.begin(update, gate)
    return Job(parameter, coefficients, transform, gate, context.calls, update.pending)


def _write(batch: Sequence[Update], jobs: Sequence[Job]) -> None:
    """Has the back end apply the rule to a batch of updates, between the features' hooks."""

    def write_parts(parts: Sequence[Gradient]) -> float:
        for update, part, job in zip(batch, parts, jobs, strict=True):
            update.before_write(part.region, job.gate)
        batch[0].backend.update(batch[0].context.rule, list(zip(parts, jobs, strict=True)))
        for update, part, job in zip(batch, parts, jobs, strict=True):
            for feature in update.features:
                feature.after_write(update, part.region, job.gate)
        return 0.0

    # Only a batch of one can have several parts.
    first, *others = (update.source for update in batch if update.source)
    rest = [source.over_parts(lambda part: part) for source in others]
    first.over_parts(lambda part: write_parts([part, *rest]))
    for update, job in zip(batch, jobs, strict=True):
        for feature in update.features:
            feature.end(update, job)


def _begin_variable(update: Update, coefficients: Any, square_sum: Tensor, gate: Gate) -> Any:
    """Updates the slots that hold one number for the whole variable, such as NovoGrad's `v`.

    Returns the rule's coefficients, adjusted for the new values of those slots. `square_sum` is the
    squared norm of the gradient.
    """
    rule, slots = update.context.rule, update.variable_slots
    stored = update.host_slots or list(map(read, slots))
    old = [tf.cast(tf.reshape(value, []), tf.float64) for value in stored]
    coefficients, *new = rule.begin_variable(coefficients, square_sum, *old)
    for place, (slot, value, before) in enumerate(zip(slots, new, old, strict=True)):
        stored[place] = tf.reshape(tf.cast(gated(gate, value, before), slot.dtype), slot.shape)
        if not update.host_slots:
            assign(slot, stored[place])
    return coefficients
