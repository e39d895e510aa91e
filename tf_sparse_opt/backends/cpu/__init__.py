"""The fused path: this package's C++ kernels, for variables in a CPU's memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.cpu import pooling
from tf_sparse_opt.backends.cpu.gradient import FusedGradient, attributes
from tf_sparse_opt.backends.fused import pooling_may_be_fused, reads_may_be_fused
from tf_sparse_opt.backends.portable import Portable
from tf_sparse_opt.backends.protocol import Gradient, Pending
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import ROLES
from tf_sparse_opt.storage import variables
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tf_compat import tf_private


class Cpu(Portable):
    rank = 1

    def catches_up_in_update(self) -> bool:
        return True

    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        device = tf.DeviceSpec.from_string(variable.device)
        if device.device_type not in (None, "CPU") or variables.is_on_gpu(variable):
            return f"The C++ kernels run on CPUs, and the variable is on {variable.device}."
        if tf_private.in_xla():
            return "XLA cannot run it; compile with `jit_compile=False`."
        if rule is not None and rule.kernel is None:
            return f"{type(rule).__name__} has none."
        if device.job == "ps" and not insisted:
            return "There is no telling whether the server has loaded the kernels."
        if rule is not None and not insisted and not kernels.fused_available():
            kernels.warn_of_absence()
        return kernels.absence()

    def can_pool(self, variable: tf.Variable, bags: Bags) -> bool:
        return pooling_may_be_fused(variable, bags)

    def pool(self, table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
        return pooling.pool(table, bags, pending)

    def group(self, raw: RawGradient, parameter: Parameter, sweeps: bool) -> Gradient:
        return FusedGradient(raw, parameter, sweeps)

    def waiting(self, name: str, parameter: Parameter, region: Region, sweeps: bool) -> Gradient:
        if region.axis == 0 and not sweeps:
            return FusedGradient.waiting_in(name, parameter, region)
        values = region.read(parameter.state[name])
        raw = values if region.axis is None else Slices(values, region.ids, region.axis)
        return FusedGradient(raw, parameter, sweeps)

    def average(
        self,
        parameter: Parameter,
        average: tf.Variable,
        region: Region,
        shares: Sequence[Tensor],
        gate: Gate,
        overwrite: bool,
    ) -> None:
        by_elements = functools.partial(
            super().average, parameter, average, region, shares, gate, overwrite
        )

        def by_rows() -> None:
            kernels.ops().tso_average(
                average.handle,
                parameter.variable.handle,
                region.ids,
                tf.reshape(shares[0], [-1, 1]),
                True if gate is None else gate,
                overwrite=overwrite,
                **attributes(parameter),
            )

        if region.axis != 0 or parameter.is_16_bit:
            by_elements()
        elif len(shares) == 1:
            by_rows()
        else:  # A row has one share, unless some of its columns were caught up on their own.
            tf.cond(tf.reduce_any(shares[1] > 0), lambda: by_elements(), by_rows)

    def catch_up(self, pending: Pending, ids: Tensor, stamp: Tensor, gate: Gate) -> None:
        changed = [pending.stamps, *(pending.slots[role] for role in ROLES), pending.table.variable]
        kernels.ops().tso_catch_up(
            *(variable.handle for variable in changed),
            ids,
            pending.factors,
            True if gate is None else gate,
            stamp,
            0 if (key := pending.rounding_key()) is None else key,
            **attributes(pending.table),
        )

    def caught_up(self, pending: Pending, ids: Tensor, stored: Tensor) -> Tensor:
        if not reads_may_be_fused(stored):
            return super().caught_up(pending, ids, stored)
        return _caught_up(
            *pooling.handles_to_read(pending),
            ids,
            pending.factors,
            stored,
            pending.steps,
            **attributes(pending.table),
        )


def _caught_up(*inputs: Tensor, **attributes: Any) -> Tensor:
    rows = kernels.ops().tso_caught_up(*inputs, **attributes)
    rows.set_shape(inputs[-2].shape)
    return rows


tf.RegisterGradient("TsoCaughtUp")(lambda op, gradient: [*[None] * 6, gradient, None])
tf_private.register_batching("TsoCaughtUp", _caught_up, batched=(4, 6))

BACKEND = Cpu()
