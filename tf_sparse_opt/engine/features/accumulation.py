"""`gradient_accumulation_steps`: summing several steps' gradients before the rule is applied."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_sparse_opt.backends.protocol import Gradient, Job
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Number, Tensor
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.update import Feature, Source, Update
from tf_sparse_opt.rules.sgd import Sgd
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.regions import WHOLE, Region, both_gates, gated
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tables.row_set import RowSet, chunk_size
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private

#: Names in the optimizer state: the sum of the gradients, and the set of rows that are in it.
SUM, WAITING = "gradient_accumulator", "accumulated"


class Accumulation(Feature):
    """Adds each gradient to a sum and, when the sum is due, hands its touched rows to the rule."""

    @staticmethod
    def state(parameter: Parameter, options: Options) -> list[StateSpec]:
        if options.accumulation_steps == 1:
            return []
        total = StateSpec(SUM, parameter.shape, parameter.compute_dtype)
        return [total, *RowSet.state(parameter, WAITING)]

    @staticmethod
    def applies(update: Update) -> bool:
        return update.context.due is not None

    def collect(self, update: Update) -> None:
        parameter, gradient, backend = update.parameter, update.gradient, update.backend
        waiting, every_row = RowSet(parameter, WAITING), update.includes_idle_rows
        if gradient is not None:
            _add(parameter, gradient, update.context.unscale, update.gate)
            waiting.add(gradient.region, update.gate)
        gate, nonempty = both_gates(update.gate, update.context.due), waiting.is_nonempty()
        if gradient is None:  # What earlier steps have accumulated is still applied.
            gate = both_gates(gate, nonempty)

        in_one_part = every_row or (update.axis == 1 and update.context.rule.slot_names("row"))
        # A static list of all rows would be as long as the table. The sums are zero elsewhere.
        axis = None if every_row and tf_private.in_xla() else update.axis
        over_regions = waiting.visitor(axis, gate, None if in_one_part else chunk_size(gradient))

        def part_at(region: Region) -> Gradient:
            part = backend.waiting(SUM, parameter, region, every_row)
            part = part.with_idle_rows(parameter) if every_row else part
            self._to_clear = None if part.clears_itself else region
            return part

        only = None if tf_private.in_xla() else over_regions(part_at)

        def over_parts(visit: Callable[[Gradient], Number]) -> Number:
            return visit(only) if only else over_regions(lambda region: visit(part_at(region)))

        update.source = Source(over_parts, lambda: nonempty, gate)

    def after_write(self, update: Update, region: Region, gate: Gate) -> None:
        if self._to_clear is not None:
            _clear(update.parameter, self._to_clear, gate)

    def end(self, update: Update, job: Job) -> None:
        RowSet(update.parameter, WAITING).clear(job.gate)


def start_from(parameter: Parameter, total: Tensor, is_waiting: bool) -> None:
    """Sets the accumulated gradient to `total`, which comes from a stock optimizer's state.

    If `is_waiting` is false, no accumulation is under way, and the sum becomes zero. In a layer's
    table, the rows of `total` that are all zeros count as idle.
    """
    parameter.state[SUM].assign(total if is_waiting else tf.zeros_like(total))
    if not is_waiting:
        return
    region = WHOLE
    if len(parameter.shape) == 2 and Table.of(parameter.variable).state.owned_by_layer:
        region = Region(0, tf.where(tf.reduce_any(tf.not_equal(total, 0), axis=1))[:, 0])
    for copy in parameter.copies():
        with on_device_of(copy.variable):
            RowSet(copy, WAITING).add(region, None)


def _add(parameter: Parameter, gradient: Gradient, scale: Number, gate: Gate) -> None:
    """Adds `scale` times the gradient to the parameter's accumulated sum."""
    total = parameter.state[SUM]
    Table.of(total).note_use(by_rows=gradient.region.axis is not None)
    # Adding a gradient is a step of gradient descent at a rate of -1.
    target = Parameter(parameter.name, total, sparse_access=Table.of(total).state.by_rows)
    gradient.update(Sgd(), Job(target, Sgd.Coefficients(-1.0), Transform(scale), gate))


def _clear(parameter: Parameter, region: Region, gate: Gate) -> None:
    """Zeroes the sums of a region from `RowSet.visitor`.

    Only the whole variable needs the gate: other regions are empty if the gate is false.
    """
    total = parameter.state[SUM]
    if region.axis is None:
        region.write(total, gated(gate, tf.zeros([], total.dtype), region.read(total)))
    else:
        shape = [tf.size(region.ids) if i == region.axis else n for i, n in enumerate(total.shape)]
        region.write(total, tf.zeros(shape, total.dtype))
