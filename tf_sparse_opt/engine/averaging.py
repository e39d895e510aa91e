"""`use_ema`: a moving average that is caught up only when a row is about to change.

While a row stands still, n steps of its average are one step with the momentum to the power n.
So each row, and each column of a matrix, has a stamp: the number of steps that it has taken in.
"""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.engine import precision
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.parameter import Parameter, State
from tf_sparse_opt.engine.regions import Gate, Region, along, gated
from tf_sparse_opt.engine.row_set import RowSet
from tf_sparse_opt.rules.base import Tensor

AVERAGE = "average"
STAMPS = ("average_row_stamps", "average_column_stamps")
#: The rows that changed since the weights were last overwritten. The rest equal their average.
CHANGED = "unaveraged"


def state(parameter: Parameter, options: Options) -> list[State]:
    if options.ema_momentum is None or parameter.overwrite:
        return []
    sizes = parameter.shape if len(parameter.shape) == 2 else (parameter.rows,)
    return [
        State(AVERAGE, parameter.shape, parameter.compute_dtype),
        *(State(name, (size,), tf.int64) for name, size in zip(STAMPS, sizes, strict=False)),
        *(RowSet.state(parameter, CHANGED) if options.ema_overwrite_frequency else []),
    ]


def before_write(
    parameter: Parameter, region: Region, options: Options, calls: Tensor, gate: Gate
) -> None:
    if AVERAGE in parameter.state:
        catch_up(parameter, region, options, calls, gate)
        if options.ema_overwrite_frequency:
            RowSet(parameter, CHANGED).add(region, gate)


def catch_up(
    parameter: Parameter, region: Region, options: Options, calls: Tensor, gate: Gate = None
) -> tuple[Tensor, Tensor]:
    """Takes the first `calls` steps into the region's average. Returns it and the weights."""
    kept = None
    for axis, name in enumerate(name for name in STAMPS if name in parameter.state):
        part = region.of_axis(axis)
        stamps = part.read(parameter.state[name])
        share = tf.cast(_share_kept(stamps, options, calls), parameter.compute_dtype)
        share = along(share, axis, len(parameter.shape))
        kept = share if kept is None else tf.maximum(kept, share)
        if axis == (region.axis or 0):
            part.write(parameter.state[name], gated(gate, tf.zeros_like(stamps) + calls, stamps))
    assert kept is not None
    kept = gated(gate, kept, 1)
    weights = precision.load(parameter, region)
    average = kept * region.read(parameter.state[AVERAGE]) + (1 - kept) * weights
    region.write(parameter.state[AVERAGE], average)
    return average, weights


def overwrite(
    parameter: Parameter, region: Region, options: Options, calls: Tensor, gate: Gate = None
) -> None:
    """Replaces the region's weights with their average over the first `calls` steps."""
    average, weights = catch_up(parameter, region, options, calls, gate)
    precision.store(parameter, region, average, weights, gate, key=None)


def _share_kept(stamps: Tensor, options: Options, calls: Tensor) -> Tensor:
    momentum = tf.constant(options.ema_momentum, tf.float64)
    share = momentum ** tf.cast(tf.maximum(calls - stamps, 0), tf.float64)
    # As in Keras, the average is the weight itself until the first update is done.
    unstarted = (stamps < options.accumulation_steps) & (stamps < tf.maximum(calls, 1))
    return tf.where(unstarted, tf.zeros_like(share), share)
