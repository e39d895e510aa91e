"""The portable path: stock ops that have GPU and XLA kernels. It serves every variable."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_opt.backends.portable import idle, summation
from tf_sparse_opt.backends.portable.gradient import PortableGradient, Waiting
from tf_sparse_opt.backends.portable.rows import read_rows
from tf_sparse_opt.backends.protocol import Backend, Gradient, Pending
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage import precision, variables
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region, gated, store
from tf_sparse_opt.tf_compat import ordering, tf_private


class Portable(Backend):
    """Other back ends derive from it, and override what they do better."""

    rank = 0

    def catches_up_in_update(self) -> bool:
        # Eager ops could be interrupted between a row and its stamp.
        return not tf.executing_eagerly()

    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        return None

    def lookup(self, variable: tf.Variable, ids: Tensor, axis: int) -> Tensor:
        if axis == 0:
            return read_rows(variable, ids)
        # This read shares the variable's memory, and lets go of it once the columns are taken.
        whole = variable.read_value() if tf_private.in_xla() else variable.read_value_no_copy()
        return tf.gather(whole, ids, axis=axis)

    def group(self, raw: RawGradient, parameter: Parameter, sweeps: bool) -> Gradient:
        return PortableGradient.of(raw, parameter, summation.needs_static_shapes(parameter))

    def waiting(self, name: str, parameter: Parameter, region: Region, sweeps: bool) -> Gradient:
        return Waiting(region, parameter.state[name])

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
        # It has read all the weights, which are about to change. For a GPU, XLA fuses both passes.
        if region.axis is None and not variables.is_on_gpu(average):
            ordering.write_only_after([new])
        if overwrite:
            store(precision.writes(parameter, region, new, weights, gate, key=None))

    def catch_up(self, pending: Pending, ids: Tensor, stamp: Tensor, gate: Gate) -> None:
        idle.catch_up(pending, ids, stamp, gate)

    def caught_up(self, pending: Pending, ids: Tensor, stored: Tensor) -> Tensor:
        return idle.caught_up(pending, ids, stored)


BACKEND = Portable()
