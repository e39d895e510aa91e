"""Sorting, measuring and applying a gradient of rows with the CUDA kernels.

The kernels take the gradient as a `Runs`, of kernels/cuda/runs.h: its entries sorted by id, and
partial sums over *spans* of entries that all have one id.
"""

from __future__ import annotations

import functools
import re

import tensorflow as tf

from tf_sparse_opt.backends.cuda import arguments, launch, nvrtc
from tf_sparse_opt.backends.cuda.arguments import Layout, length, numbers, sizes
from tf_sparse_opt.backends.cuda.compiling import padded, under_xla
from tf_sparse_opt.backends.fused import UnsummedGradient
from tf_sparse_opt.backends.pooled_gradients import spread_of
from tf_sparse_opt.backends.portable.gradient import PortableGradient
from tf_sparse_opt.backends.protocol import Gradient, Job
from tf_sparse_opt.checks import after_checks, check_range, in_range
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.slices import Slices
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage import precision
from tf_sparse_opt.storage.gradient_shapes import check_picks, check_shape
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tf_compat import ordering, tf_private, xla_ops

#: The number of entries in a short span, and of short spans in a long one.
FAN = 32
#: The number of sorted entries in a task. A team of threads sums each id that begins in its task.
TASK = 4
#: The fields of `Runs`.
_KEYS, _PICKS, _VALUES, _SCALES, _SPANS, _SIZES = (
    f"gradient.{name}" for name in ("keys", "picks", "values", "scales", "spans", "sizes")
)


class CudaGradient(UnsummedGradient):
    """A gradient of rows that is sorted by id on the GPU. The kernels sum duplicates as they go."""

    def __init__(self, slices: Slices, parameter: Parameter) -> None:
        self._slices, layout, spread = slices, Layout.of(parameter), spread_of(slices)
        self.values = slices.values if spread is None else spread.rows
        ids = tf.reshape(tf.cast(slices.indices, tf.int64), [-1])
        if spread is None:
            self.checks = check_shape(self.values, parameter, slices)
        else:
            self.checks = check_picks(ids, spread.picks, parameter)
        with after_checks(self.checks):
            values = tf.ensure_shape(self.values, [None, *parameter.shape[1:]])
        self.checks += check_range(ids, parameter.name, layout.rows, 0)

        entries = {"ids": padded(ids, -1), _VALUES: padded(values)}
        if spread is not None:
            entries[_PICKS] = padded(spread.picks)
            if spread.scales is not None:
                entries[_SCALES] = padded(tf.cast(spread.scales, layout.compute_dtype))
        runs, rows, is_first = under_xla(_grouped, layout, entries)
        self._runs = {_VALUES: entries[_VALUES], **runs}
        if tf_private.in_xla():
            rows = tf.where(is_first, rows, tf.constant(layout.rows, tf.int64))
        else:
            rows, is_first = rows[: length(ids)], is_first[: length(ids)]
        self.region, self.length = Region(0, rows, is_first), rows.shape[0]

    def with_idle_rows(self, parameter: Parameter) -> Gradient:
        return PortableGradient.of(self._slices, parameter, static=True).with_idle_rows(parameter)

    def update(self, rule: Rule, job: Job) -> None:
        parameter, pending = job.parameter, job.pending
        slots, state = rule.slot_names("element"), parameter.state
        idle = pending and pending.idle
        roles = {name: role for role, name in idle.roles.items()} if idle else {}
        layout = Layout.of(parameter, map(roles.get, slots), "row_v" in roles.values())
        variables = _weights_of(parameter)
        variables |= {arguments.slot_field(i): state[name] for i, name in enumerate(slots)}
        for name in rule.slot_names("row"):
            variables[arguments.ROW_SLOT] = state[name]
        tensors, stamp = dict(self._runs), 0.0
        if pending is not None:
            variables[arguments.STAMPS], snapshot = pending.stamps, pending.snapshot()
            tensors |= arguments.factors_of(snapshot)
            stamp = stamps.of_step(snapshot.steps + 1)
        scalars = job.gate, stamp, job.transform, job.coefficients
        tensors["numbers"] = numbers(layout.compute_dtype, *scalars)
        rounding_key = precision.rounding_key(parameter, job.calls)
        if rounding_key is not None and arguments.MASTER not in variables:
            tensors[arguments.ROUNDING_KEY] = rounding_key
        functor = _functors()[rule.kernel].replace("<T", f"<{layout.number}")
        kernel = f"Update<{_runs_type(layout, tensors)}, {layout.table}, {functor}>"
        blocks = layout.blocks(None if tf.executing_eagerly() else _tasks(tensors))
        arguments.update_in_place(kernel, blocks, layout, variables, tensors, _SIZES, _KEYS)

    def _measure(self, parameter: Parameter, transform: Transform) -> Tensor:
        variables = _weights_of(parameter) if transform.l2 else {}
        tensors = {field: variable.handle for field, variable in variables.items()}
        tensors |= {**self._runs, "numbers": numbers(parameter.compute_dtype, transform=transform)}
        total = under_xla(_square_sum, Layout.of(parameter), tensors)
        for variable in variables.values():
            total = ordering.finish_read(variable, total)
        return total


def _weights_of(parameter: Parameter) -> dict[str, tf.Variable]:
    """Returns the variable, and its master weights if it has any, by the kernel's field names."""
    variables = {arguments.WEIGHTS: parameter.variable}
    if precision.MASTER in parameter.state:
        variables[arguments.MASTER] = parameter.state[precision.MASTER]
    return variables


@functools.cache
def _functors() -> dict[str | None, str]:
    """Returns the C++ type for each `Rule.kernel`, read from the list in kernels/math/rules.h."""
    source = (nvrtc.SOURCES / "math/rules.h").read_text()
    return dict(re.findall(r'visit\("(\w+)", (.+)\(\)\);', source))


def _tasks(runs: dict[str, Tensor]) -> int | None:
    """Returns how many tasks of `TASK` sorted entries a gradient has; None if not static."""
    entries = runs[_KEYS].shape[0]
    return entries and -(-entries // TASK)


def _runs_type(layout: Layout, runs: dict[str, Tensor]) -> str:
    """Returns the C++ type of the sorted gradient `runs`: a `Runs` of kernels/cuda/runs.h."""
    value = launch.TYPES[runs[_VALUES].dtype].cpp
    return f"Runs<{layout.team}, {value}, {FAN}, {TASK}>"


def _grouped(
    layout: Layout, entries: dict[str, Tensor]
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """Under XLA: sorts the entries by id, and sums their spans.

    Returns the fields of `Runs` other than the values and sizes; the sorted ids; and a mask of the
    first entry of each id that is in range.
    """
    ids, values, scales = entries["ids"], entries[_VALUES], entries.get(_SCALES)
    count = length(ids)
    places = tf.range(tf.cast(count, tf.int32))
    picks = entries.get(_PICKS, places)
    # XLA cannot raise. An entry without a row of the table, or of the values, is left out.
    exists = in_range(ids, layout.rows) & (picks < tf.cast(length(values), tf.int32))
    keys = tf.cast(tf.where(exists, ids, tf.constant(layout.rows, tf.int64)), tf.uint32)
    keys, order = xla_ops.sort_by_key(keys, picks if scales is None else places)
    runs = {_KEYS: keys, _PICKS: order}
    if scales is not None:
        runs |= {_PICKS: tf.gather(picks, order), _SCALES: tf.gather(scales, order)}

    inputs = {**runs, _VALUES: values, _SIZES: sizes(count, layout.rows)}
    spans = tf.zeros([count // FAN + count // FAN**2 + 1, layout.width], layout.compute_dtype)
    kernel = f"SumSpans<{_runs_type(layout, inputs)}>"
    blocks = launch.blocks_for(ids.shape[0], FAN**2)
    runs[_SPANS] = launch.compute(kernel, blocks, inputs, _SPANS, spans)

    rows = tf.cast(keys, tf.int64)
    previous = tf.concat([tf.constant([-1], tf.int64), rows], 0)[:-1]
    return runs, rows, tf.not_equal(rows, previous) & (rows < layout.rows)


def _square_sum(layout: Layout, tensors: dict[str, Tensor]) -> Tensor:
    """Under XLA: launches `Measure`, and returns the squared norm of the summed gradient."""
    count = length(tensors[_KEYS])
    inputs = tensors | layout.read(tensors) | {_SIZES: sizes(count, layout.rows)}
    kernel = f"Measure<{_runs_type(layout, inputs)}, {layout.table}>"
    like = tf.zeros([(count + TASK - 1) // TASK], tf.float64)
    blocks = layout.blocks(_tasks(inputs))
    return tf.reduce_sum(launch.compute(kernel, blocks, inputs, "squares", like))
