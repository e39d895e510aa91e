"""`gradient_accumulation_steps`: sums of gradients that wait, and the set of rows that have one."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.engine.gradient import Gradient
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.parameter import Parameter, State, mark_gathered
from tf_sparse_opt.engine.regions import Gate, Region, gated
from tf_sparse_opt.engine.row_set import RowSet
from tf_sparse_opt.engine.transform import Transform
from tf_sparse_opt.rules.base import Number
from tf_sparse_opt.rules.sgd import Sgd

SUM, WAITING = "gradient_accumulator", "accumulated"


def state(parameter: Parameter, options: Options) -> list[State]:
    if options.accumulation_steps == 1:
        return []
    return [State(SUM, parameter.shape, parameter.compute_dtype), *RowSet.state(parameter, WAITING)]


def add(parameter: Parameter, gradient: Gradient, scale: Number, gate: Gate) -> None:
    total = parameter.state[SUM]
    if gradient.region.axis is not None:
        mark_gathered(total)
    # Adding a gradient is a step of gradient descent at a rate of -1.
    target = Parameter(parameter.name, total)
    gradient.update(target, Sgd(), Sgd.Coefficients(-1.0), Transform(scale), gate)
    RowSet(parameter, WAITING).add(gradient.region, gate)


def clear(parameter: Parameter, region: Region, gate: Gate) -> float:
    """Zeroes the sums of a region from `RowSet.visitor`, which is empty when gated off."""
    total = parameter.state[SUM]
    if region.axis is None:
        region.write(total, gated(gate, tf.zeros([], total.dtype), region.read(total)))
    else:
        shape = [tf.size(region.ids) if i == region.axis else n for i, n in enumerate(total.shape)]
        region.write(total, tf.zeros(shape, total.dtype))
    return 0.0
