"""The fused path: this package's C++ kernels, for variables in a CPU's memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.cpu.gradient import FusedGradient, attributes
from tf_sparse_opt.backends.portable import Portable
from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.regions import Region
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import Idle


class Cpu(Portable):
    rank = 1

    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        device = tf.DeviceSpec.from_string(variable.device)
        if tf_private.in_xla():
            return "XLA cannot run it; compile with `jit_compile=False`."
        if device.device_type not in (None, "CPU"):
            return f"It runs on CPUs, and the variable is on {variable.device}."
        if rule is not None and rule.kernel is None:
            return f"{type(rule).__name__} has none."
        if device.job == "ps" and not insisted:
            return "There is no telling whether the server has loaded the kernels."
        if rule is not None and not insisted and not kernels.fused_available():
            kernels.warn_of_absence()
        return kernels.absence()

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
            kernels.ops().tso_catch_up(
                [average.handle, parameter.variable.handle],
                region.ids,
                tf.reshape(shares[0], [-1, 1]),
                0,
                True if gate is None else gate,
                rule="overwrite" if overwrite else "average",
                stamped=False,
                **attributes(parameter),
            )

        if region.axis != 0 or parameter.is_16_bit:
            by_elements()
        elif len(shares) == 1:
            by_rows()
        else:  # A row has one share, unless some of its columns were caught up on their own.
            tf.cond(tf.reduce_any(shares[1] > 0), lambda: by_elements(), by_rows)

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
        if idle.kernel is None:
            return super().catch_up(parameter, idle, stamps, factors, ids, stamp, gate)
        variables = [*(parameter.state[name] for name in idle.slots), stamps, parameter.variable]
        kernels.ops().tso_catch_up(
            [variable.handle for variable in variables],
            ids,
            factors,
            stamp,
            True if gate is None else gate,
            rule=idle.kernel,
            stamped=True,
            **attributes(parameter),
        )

    def caught_up(
        self,
        parameter: Parameter,
        idle: Idle,
        stamps: tf.Variable,
        factors: Tensor,
        ids: Tensor,
        stored: Tensor,
    ) -> Tensor:
        if idle.kernel is None:
            return super().caught_up(parameter, idle, stamps, factors, ids, stored)
        handles = [*(parameter.state[name].handle for name in idle.slots), stamps.handle]
        return kernels.ops().tso_caught_up(
            handles, ids, factors, stored, rule=idle.kernel, stamped=True, **attributes(parameter)
        )


BACKEND = Cpu()
