"""The fused path: this package's C++ kernels, for variables in a CPU's memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.cpu import attributes, gathering, gradient, pooling
from tf_sparse_opt.backends.cpu.gradient import FusedGradient
from tf_sparse_opt.backends.fused import reads_may_be_fused
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.portable import Portable
from tf_sparse_opt.backends.protocol import Gradient, Job, RowReader, Ungrouped
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.keys import Admission, KeyWeights, Policy
from tf_sparse_opt.core.slices import Slices
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import ROLES
from tf_sparse_opt.storage import precision, variables
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tf_compat import tf_private


class Cpu(Portable):
    """The back end of the C++ kernels. What they cannot do, it leaves to `Portable`."""

    rank = 1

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

    def lookup(
        self,
        table: Parameter,
        ids: Tensor,
        pending: Pending | None,
        stored: RowReader | None = None,
    ) -> Tensor:
        # For a table that never has pending steps, the stock gather is as fast.
        if (pending or table.deferrable) and reads_may_be_fused(table.variable):
            return gathering.gather(table, ids, pending)
        return super().lookup(table, ids, pending, stored)

    def pool(self, table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
        if reads_may_be_fused(table.variable, bags.weights):
            return pooling.pool(table, bags, pending)
        return super().pool(table, bags, pending)

    def admit(
        self, weights: KeyWeights, policy: Policy, keys: Tensor, exempt: Tensor, width: int
    ) -> Admission:
        result = kernels.ops().tso_admit(
            [variable.handle for variable in weights],
            keys,
            exempt,
            min_count=policy.min_count,
            evict=policy.evict or "",
            max_idle_steps=-1 if policy.max_idle_steps is None else policy.max_idle_steps,
            mask_key=[] if policy.mask_key is None else [policy.mask_key],
            width=width,
            threads=kernels.threads(),
        )
        for tensor, shape in zip(result, (*[[None]] * 5, [None, width], []), strict=True):
            tensor.set_shape(shape)
        return Admission(*result)

    def group(self, gradients: Sequence[Ungrouped]) -> list[Gradient]:
        return list(gradient.group(gradients))

    def update(self, rule: Rule, jobs: Sequence[tuple[Gradient, Job]]) -> None:
        gradient.update(rule, cast(Sequence[tuple[FusedGradient, Job]], jobs))

    def waiting(
        self, name: str, parameter: Parameter, region: Region, includes_idle_rows: bool
    ) -> Gradient:
        if region.axis == 0 and not includes_idle_rows:
            return FusedGradient.waiting_in(name, parameter, region)
        values = region.read(parameter.state[name])
        raw = values if region.axis is None else Slices(values, region.ids, region.axis)
        return self.group([Ungrouped(raw, parameter, includes_idle_rows)])[0]

    def average(
        self,
        parameter: Parameter,
        average: tf.Variable,
        region: Region,
        fractions: Sequence[Tensor],
        gate: Gate,
        overwrite: bool,
    ) -> None:
        by_elements = functools.partial(
            super().average, parameter, average, region, fractions, gate, overwrite
        )

        def by_rows() -> None:
            kernels.ops().tso_average(
                average.handle,
                parameter.variable.handle,
                region.ids,
                tf.reshape(fractions[0], [-1, 1]),
                True if gate is None else gate,
                overwrite=overwrite,
                **attributes.of_one(parameter),
            )

        if region.axis != 0 or parameter.is_16_bit:
            by_elements()
        elif len(fractions) == 1:
            by_rows()
        else:  # A whole row keeps one fraction, unless some columns were caught up on their own.
            tf.cond(tf.reduce_any(fractions[1] > 0), lambda: by_elements(), by_rows)

    def add_step(self, job: Job) -> None:
        """Does nothing, since `TsoApply` has already done the sweep and recorded the step."""

    def settle(self, pending: Pending, ids: Tensor) -> None:
        table = pending.table
        kernels.ops().tso_settle(
            attributes.table_handles(table, pending, ROLES),
            ids,
            epoch=stamps.EPOCH,
            seed=precision.rounding_seed(table),
            **attributes.of_one(table),
        )

    def gather_slot(self, pending: Pending, ids: Tensor, role: str) -> Tensor:
        table = pending.table
        return kernels.ops().tso_gather_slot(
            attributes.table_handles(table, pending, ROLES),
            ids,
            T=table.compute_dtype,
            role=ROLES.index(role),
            **attributes.of_one(table),
        )


BACKEND = Cpu()
