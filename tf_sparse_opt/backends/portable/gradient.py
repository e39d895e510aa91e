"""Gradients of the portable back end, which gathers rows, applies the rule and scatters them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.pending import STEPS
from tf_sparse_opt.backends.portable import idle, summation
from tf_sparse_opt.backends.protocol import Gradient, Job
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.scalars import cast_fields, integer
from tf_sparse_opt.core.slices import RawGradient, Slices, swap_axis
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage import precision, variables
from tf_sparse_opt.storage.gradient_shapes import check_shape
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import WHOLE, Region, Write, along, gated, store
from tf_sparse_opt.tf_compat import ordering, tf_private

#: About how many elements a chunk of a table has: few enough to stay in the CPU's cache.
_CHUNK_ELEMENTS = 1 << 16


class PortableGradient(Gradient):
    """A gradient whose duplicates are summed already: `values` covers exactly its `region`."""

    def __init__(self, region: Region, values: Tensor, checks: Sequence[Any] = ()) -> None:
        self.region, self.values, self.checks = region, values, list(checks)
        if region.ids is not None:
            self.length = region.ids.shape[0]

    @classmethod
    def of(cls, raw: RawGradient, parameter: Parameter, static: bool) -> PortableGradient:
        """Checks a raw gradient and sums its duplicates. `static` keeps the shapes static."""
        if isinstance(raw, Slices):
            return cls(*summation.sum_duplicates(raw, parameter, static))
        checks = check_shape(raw, parameter)
        values = tf.cast(raw, parameter.compute_dtype)
        values.set_shape(parameter.shape)
        return cls(WHOLE, values, checks)

    def with_idle_rows(self, parameter: Parameter) -> PortableGradient:
        if self.region.axis is None:
            return self
        if self.region.axis == 0 and tf_private.in_xla():
            return _WithIdleRows(self, parameter)
        return PortableGradient(WHOLE, self.dense(parameter))

    def dense(self, parameter: Parameter) -> Tensor:
        """Returns the gradient as a tensor with the shape of the variable."""
        axis = self.region.axis
        if axis is None:
            return self.values
        rows = swap_axis(self.region.once(self.values), axis)
        size = tf.constant(parameter.shape[axis], tf.int64)
        return swap_axis(tf.math.unsorted_segment_sum(rows, self.region.ids, size), axis)

    def is_finite(self, parameter: Parameter) -> Tensor:
        return tf.reduce_all(tf.math.is_finite(self.region.once(self.values)))

    def square_sum(self, parameter: Parameter, transform: Transform) -> Tensor:
        w = precision.load(parameter, self.region) if transform.l2 else None
        g = cast_fields(transform, parameter.compute_dtype).gradient(self.values, w)
        squares = tf.square(self.region.once(g))
        if parameter.in_compiled_call and self.region.ids is not None:
            squares = tf.cast(squares, tf.float64)  # The order of the sum depends on the padding.
        return tf.cast(tf.reduce_sum(squares), tf.float64)

    def update(self, rule: Rule, job: Job) -> None:
        parameter, pending = job.parameter, job.pending
        if pending is not None and tf.executing_eagerly():
            history = stamps.of_step(pending.read_header()[STEPS] + 1)
            idle.catch_up(pending, self.region.ids, history, job.gate, may_rest=False)
            pending = None
        coefficients = cast_fields(job.coefficients, parameter.compute_dtype)
        transform = cast_fields(job.transform, parameter.compute_dtype)
        job = job._replace(coefficients=coefficients, transform=transform, pending=pending)
        self._apply(rule, job, precision.rounding_key(parameter, job.calls))

    def _apply(self, rule: Rule, job: Job, rounding_key: Tensor | None) -> None:
        """Carries out `update`, in chunks if need be, once the job's scalars have been cast."""
        size = _rows_at_once(job.parameter) if self.region is WHOLE else None
        if size is None:
            store(self._writes(rule, job, rounding_key))
            return

        def visit(start: Tensor) -> list[Tensor]:
            ids = start + tf.range(size, dtype=tf.int64)
            store(self._part(Region(0, ids))._writes(rule, job, rounding_key))
            return [start + size]

        first = ordering.after_reads([job.parameter.variable], integer(0))
        ordering.write_only_after(tf.while_loop(lambda at: at < job.parameter.rows, visit, [first]))

    def _part(self, rows: Region) -> PortableGradient:
        """Returns some rows of this gradient, which must cover the whole variable."""
        return PortableGradient(rows, tf.gather(self.values, rows.ids))

    def _writes(self, rule: Rule, job: Job, rounding_key: Tensor | None) -> list[Write]:
        """Computes the new weights, slots and stamps, and returns them without writing them."""
        parameter, c, gate = job.parameter, job.coefficients, job.gate
        region, rows, state = self.region, self.region.of_axis(0), parameter.state
        elements, per_row = rule.slot_names("element"), rule.slot_names("row")
        old_w = precision.load(parameter, region)
        old = {name: region.read(state[name]) for name in elements}
        old |= {name: along(rows.read(state[name]), 0, len(parameter.shape)) for name in per_row}
        w, slots = old_w, old
        writes: list[Write] = []
        if job.pending is not None:
            w, slots, writes = idle.within_update(job.pending, region, w, slots, gate)

        g = job.transform.gradient(self.values, w)
        for name in per_row:
            c, new = rule.begin_rows(c, self._mean_squares(g, parameter), slots[name])
            writes.append(Write(rows, state[name], tf.reshape(gated(gate, new, old[name]), [-1])))
        w = job.transform.weight(w)
        w, *new_slots = rule.update(c, w, g, *(slots[name] for name in elements))
        for name, new in zip(elements, new_slots, strict=True):
            writes.append(Write(region, state[name], gated(gate, new, old[name])))
        return writes + precision.writes(parameter, region, w, old_w, gate, rounding_key)

    def _mean_squares(self, g: Tensor, parameter: Parameter) -> Tensor:
        """Returns the mean square of each row of `g`, with idle columns counted as zeros."""
        squares = tf.square(self.region.once(g) if self.region.axis == 1 else g)
        total = tf.reduce_sum(squares, list(range(1, len(parameter.shape))), keepdims=True)
        return total / max(math.prod(parameter.shape[1:]), 1)


class Waiting(PortableGradient):
    """An accumulated gradient, read from the state variable `holder`. `update` zeroes it there."""

    clears_itself = True

    def __init__(self, region: Region, holder: tf.Variable) -> None:
        super().__init__(region, region.read(holder))
        self._holder = holder

    def _part(self, rows: Region) -> PortableGradient:
        return Waiting(rows, self._holder)

    def _writes(self, rule: Rule, job: Job, rounding_key: Tensor | None) -> list[Write]:
        left = gated(job.gate, tf.zeros_like(self.values), self.values)
        return [*super()._writes(rule, job, rounding_key), Write(self.region, self._holder, left)]


class _WithIdleRows(PortableGradient):
    """For XLA: a gradient of some rows, extended to the whole table by zeros that are never stored.

    Every row takes an idle step in place. Then the touched rows are overwritten with their results,
    which were computed beforehand.
    """

    def __init__(self, rows: PortableGradient, parameter: Parameter) -> None:
        super().__init__(WHOLE, tf.zeros(parameter.shape, parameter.compute_dtype))
        self._rows = rows

    def is_finite(self, parameter: Parameter) -> Tensor:
        return self._rows.is_finite(parameter)

    def square_sum(self, parameter: Parameter, transform: Transform) -> Tensor:
        total = self._rows.square_sum(parameter, transform)
        if not transform.l2:
            return total
        as_if_idle = self._part(self._rows.region)
        all_idle = super().square_sum(parameter, transform)
        return total + tf.nn.relu(all_idle - as_if_idle.square_sum(parameter, transform))

    def _apply(self, rule: Rule, job: Job, rounding_key: Tensor | None) -> None:
        of_rows = self._rows._writes(rule, job, rounding_key)
        ordering.write_only_after([write.values for write in of_rows])
        super()._apply(rule, job, rounding_key)
        store(of_rows)

    def _part(self, rows: Region) -> PortableGradient:
        shape = [tf.size(rows.ids), *self.values.shape[1:]]
        return PortableGradient(rows, tf.zeros(shape, self.values.dtype))


def _rows_at_once(parameter: Parameter) -> int | None:
    """Returns how many rows a pass over a whole table takes at a time; None for all at once.

    For a GPU, XLA makes one kernel that updates the weights and the slots in place. For a CPU it
    makes a kernel for each variable, and so would copy any variable that another kernel still
    reads. Small chunks keep such copies small.
    """
    if not tf_private.in_xla() or variables.is_on_gpu(parameter.variable):
        return None
    size = -(-_CHUNK_ELEMENTS // max(math.prod(parameter.shape[1:]), 1))
    return size if parameter.sparse_access and size < parameter.rows else None
