"""The portable path: stock ops that have GPU and XLA kernels. It serves every variable."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_opt.backends.portable import summation
from tf_sparse_opt.backends.portable.gradient import PortableGradient
from tf_sparse_opt.backends.protocol import Backend, Gradient
from tf_sparse_opt.core import precision, tf_private
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.regions import Region, along, gated
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import Idle


class Portable(Backend):
    """Other back ends derive from it, and override what they do better."""

    rank = 0

    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        return None

    def lookup(self, variable: tf.Variable, ids: Tensor, axis: int) -> Tensor:
        if axis == 0:
            return variable.sparse_read(ids)
        # This read shares the variable's memory, and lets go of it once the columns are taken.
        whole = variable.read_value() if tf_private.in_xla() else variable.read_value_no_copy()
        return tf.gather(whole, ids, axis=axis)

    def group(self, raw: RawGradient, parameter: Parameter, sweeps: bool) -> Gradient:
        return PortableGradient.of(raw, parameter, summation.needs_static_shapes(parameter))

    def waiting(self, name: str, parameter: Parameter, region: Region, sweeps: bool) -> Gradient:
        return PortableGradient(region, region.read(parameter.state[name]))

    def average(
        self,
        parameter: Parameter,
        average: tf.Variable,
        region: Region,
        shares: Sequence[Tensor],
        gate: Gate,
        overwrite: bool,
    ) -> None:
        kept = gated(gate, functools.reduce(tf.maximum, shares), 1)
        weights = precision.load(parameter, region)
        new = kept * region.read(average) + (1 - kept) * weights
        region.write(average, new)
        if overwrite:
            precision.store(parameter, region, new, weights, gate, key=None)

    def catch_up(
        self,
        parameter: Parameter,
        idle: Idle,
        stamps: tf.Variable,
        factors: Tensor,
        ids: Tensor,
        stamp: Tensor,
        gate: Gate,
    ) -> None:
        region = Region(0, ids)
        variables = [parameter.variable, *(parameter.state[name] for name in idle.slots)]
        stamped, old = region.read(stamps), [region.read(variable) for variable in variables]
        new = idle.catch_up(_pick(factors, stamped, len(parameter.shape)), *old)
        for variable, after, before in zip(variables, new, old, strict=True):
            region.write(variable, gated(gate, after, before))
        region.write(stamps, gated(gate, tf.zeros_like(stamped) + stamp, stamped))

    def caught_up(
        self,
        parameter: Parameter,
        idle: Idle,
        stamps: tf.Variable,
        factors: Tensor,
        ids: Tensor,
        stored: Tensor,
    ) -> Tensor:
        region = Region(0, ids)
        picked = _pick(factors, region.read(stamps), len(parameter.shape))
        slots = (region.read(parameter.state[name]) for name in idle.slots)
        return idle.catch_up(picked, stored, *slots)[0]


def _pick(factors: Tensor, stamps: Tensor, rank: int) -> list[Tensor]:
    picked = tf.unstack(tf.gather(factors, tf.cast(stamps, tf.int64)), axis=1)
    return [along(factor, 0, rank) for factor in picked]


BACKEND = Portable()
