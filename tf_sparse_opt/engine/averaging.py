"""`use_ema`: a moving average that is caught up only when a row is about to change.

While a row stands still, n steps of its average are one step with the momentum to the power n.
So each row, and each column of a matrix, has a stamp: the number of steps that it has taken in.
"""

from __future__ import annotations

import functools

import tensorflow as tf

from tf_sparse_opt.engine import precision
from tf_sparse_opt.engine.fused import on_rows
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.parameter import Parameter, State
from tf_sparse_opt.engine.paths import use_fused
from tf_sparse_opt.engine.regions import Gate, Region, along, gated
from tf_sparse_opt.engine.row_set import RowSet
from tf_sparse_opt.engine.settings import Settings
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


def before_write(parameter: Parameter, region: Region, settings: Settings, gate: Gate) -> None:
    if AVERAGE in parameter.state:
        catch_up(parameter, region, settings, settings.calls, gate)
        if settings.options.ema_overwrite_frequency:
            RowSet(parameter, CHANGED).add(region, gate)


def catch_up(
    parameter: Parameter,
    region: Region,
    settings: Settings,
    calls: Tensor,
    gate: Gate = None,
    overwrite: bool = False,
) -> None:
    """Takes the first `calls` steps into the region's average.

    With `overwrite`, the weights then become that average.
    """
    options, total = settings.options, parameter.state[AVERAGE]
    shares = []
    for axis, name in enumerate(name for name in STAMPS if name in parameter.state):
        part = region.of_axis(axis)
        stamps = part.read(parameter.state[name])
        share = tf.cast(_share_kept(stamps, options, calls), parameter.compute_dtype)
        shares.append(along(share, axis, len(parameter.shape)))
        if axis == (region.axis or 0):
            part.write(parameter.state[name], gated(gate, tf.zeros_like(stamps) + calls, stamps))

    def portable() -> None:
        kept = gated(gate, functools.reduce(tf.maximum, shares), 1)
        weights = precision.load(parameter, region)
        average = kept * region.read(total) + (1 - kept) * weights
        region.write(total, average)
        if overwrite:
            precision.store(parameter, region, average, weights, gate, key=None)

    def fused() -> None:
        kernel = "overwrite" if overwrite else "average"
        on_rows(kernel, parameter, [total, parameter.variable], region.ids, shares[0], gate)

    if (
        region.axis != 0
        or parameter.is_16_bit
        or not use_fused(parameter, settings.rule, options.fused)
    ):
        portable()
    elif len(shares) == 1:
        fused()
    else:  # A row has one share, unless some of its columns were caught up on their own.
        tf.cond(tf.reduce_any(stamps > 0), portable, fused)


def _share_kept(stamps: Tensor, options: Options, calls: Tensor) -> Tensor:
    momentum = tf.constant(options.ema_momentum, tf.float64)
    share = momentum ** tf.cast(tf.maximum(calls - stamps, 0), tf.float64)
    # As in Keras, the average is the weight itself until the first update is done.
    unstarted = (stamps < options.accumulation_steps) & (stamps < tf.maximum(calls, 1))
    return tf.where(unstarted, tf.zeros_like(share), share)
