"""`use_ema`: a moving average of the weights, caught up only when a row is about to change.

While a row stands still, n steps of its average are one step with the momentum to the power n. So
each row, and each column of a matrix, has a stamp: the number of steps that its average includes.
"""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.update import Feature, Update
from tf_sparse_opt.storage import integer_state, rows
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.regions import WHOLE, Region, along, both_gates, gated
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tables.row_set import RowSet, chunk_size
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import ordering

AVERAGE = "average"
STAMPS = ("average_row_stamps", "average_column_stamps")
#: The name of the set of rows that have changed since the weights were last overwritten with their
#: average. All other rows still equal their average.
CHANGED = "unaveraged"


class Averaging(Feature):
    """Catches up the average of rows before they change, and periodically overwrites weights."""

    @staticmethod
    def state(parameter: Parameter, options: Options) -> list[StateSpec]:
        if options.ema_momentum is None or parameter.overwrite:
            return []
        sizes = parameter.shape if len(parameter.shape) == 2 else (parameter.rows,)
        specs = [StateSpec(AVERAGE, parameter.shape, parameter.compute_dtype, is_average=True)]
        for name, size in zip(STAMPS, sizes, strict=False):
            by_rows = name == STAMPS[0]
            specs.append(
                StateSpec(name, (size,), tf.int64, by_rows=by_rows, scattered_integers=True)
            )
        return specs + (RowSet.state(parameter, CHANGED) if options.ema_overwrite_frequency else [])

    @staticmethod
    def applies(update: Update) -> bool:
        return AVERAGE in update.parameter.state

    def before_write(self, update: Update, region: Region, gate: Gate) -> None:
        context = update.context
        catch_up(update.parameter, update.backend, region, context.options, context.calls, gate)
        if context.options.ema_overwrite_frequency:
            RowSet(update.parameter, CHANGED).add(region, gate)

    def close(self, update: Update) -> None:
        """Every `ema_overwrite_frequency` steps, sets the changed rows to their average."""
        parameter, context, options = update.parameter, update.context, update.context.options
        if options.ema_momentum is None or not options.ema_overwrite_frequency:
            return
        due = tf.equal((context.rule_applications + 1) % options.ema_overwrite_frequency, 0)
        gate, changed = both_gates(update.gate, due), RowSet(parameter, CHANGED)

        def overwrite(region: Region) -> float:
            catch_up(parameter, update.backend, region, options, context.calls + 1, gate, True)
            return 0.0

        changed.visitor(update.axis, gate, chunk_size(update.gradient))(overwrite)
        changed.clear(gate)


def start_from(parameter: Parameter, average: Tensor, calls: int) -> None:
    """Sets the moving average to `average`, which is up to date after `calls` steps."""
    parameter.state[AVERAGE].assign(average)
    for stamps in (parameter.state[name] for name in STAMPS if name in parameter.state):
        stamps.assign(tf.fill(stamps.shape, integer(calls)))
    if RowSet.state(parameter, CHANGED)[0].name in parameter.state:
        for copy in parameter.copies():
            RowSet(copy, CHANGED).add(WHOLE, None)


def finish(parameter: Parameter, context: Context, overwrite: bool) -> None:
    """Brings each copy's whole average up to date. `overwrite` also assigns it to the weights."""
    if (keys := Table.of(parameter.variable).keys) is not None:
        # A key that has had no step yet still has the average of its row's earlier key.
        marked = keys.marked_rows()
        rows.write(parameter.state[STAMPS[0]], marked, tf.zeros_like(marked))
    for shard in parameter.shards():
        backend = choose(shard.variable, shard.name)
        if pending := Table.of(shard.variable).pending:
            pending.flush()
        for copy in shard.copies():
            with on_device_of(copy.variable):
                catch_up(copy, backend, WHOLE, context.options, context.calls, None, overwrite)


def catch_up(
    parameter: Parameter,
    backend: Backend,
    region: Region,
    options: Options,
    calls: Tensor,
    gate: Gate = None,
    overwrite: bool = False,
) -> None:
    """Brings a region of the moving average up to date with the first `calls` steps.

    With `overwrite`, the region's weights are then set to that average.
    """
    fractions, old = [], []
    for axis, name in enumerate(name for name in STAMPS if name in parameter.state):
        old.append(integer_state.read(parameter.state[name], region.of_axis(axis)))
        fraction = tf.cast(_fraction_kept(old[axis], options, calls), parameter.compute_dtype)
        fractions.append(along(fraction, axis, len(parameter.shape)))
    backend.average(parameter, parameter.state[AVERAGE], region, fractions, gate, overwrite)
    axis = region.axis or 0
    stamps = parameter.state[STAMPS[axis]]
    new = tf.zeros_like(old[axis]) + ordering.after_reads([stamps], calls)
    integer_state.write(stamps, region.of_axis(axis), gated(gate, new, old[axis]))


def _fraction_kept(stamps: Tensor, options: Options, calls: Tensor) -> Tensor:
    """For each stamp, returns the fraction of the stored average that is left by step `calls`."""
    momentum = tf.constant(options.ema_momentum, tf.float64)
    fraction = momentum ** tf.cast(tf.maximum(calls - stamps, 0), tf.float64)
    # As in Keras, the average is the weight itself until the rule has first been applied.
    unstarted = (stamps < options.accumulation_steps) & (stamps < tf.maximum(calls, 1))
    return tf.where(unstarted, tf.zeros_like(fraction), fraction)
