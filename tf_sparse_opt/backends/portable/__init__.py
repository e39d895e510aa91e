"""The portable path: stock ops that have GPU and XLA kernels. It serves every variable."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_opt.backends.pending import STEPS, Pending
from tf_sparse_opt.backends.portable import backlog, idle, pooling, rows, summation
from tf_sparse_opt.backends.portable.gradient import PortableGradient, Waiting
from tf_sparse_opt.backends.portable.keys import PortableKeys
from tf_sparse_opt.backends.protocol import Backend, Gradient, Job, RowReader, Ungrouped
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.keys import Admission, KeyWeights, Policy
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage import precision, variables
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region, gated, store
from tf_sparse_opt.tf_compat import ordering


class Portable(Backend):
    """The back end of stock ops. Others derive from it, and override what they do better."""

    rank = 0

    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        return None

    def lookup(
        self,
        table: Parameter,
        ids: Tensor,
        pending: Pending | None,
        stored: RowReader | None = None,
    ) -> Tensor:
        if stored is None:
            return rows.lookup(table, ids, pending)
        return rows.with_pending_steps(pending, ids, stored(ids))

    def pool(self, table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
        return pooling.pool(bags, functools.partial(rows.lookup, table, pending=pending))

    def admit(
        self, weights: KeyWeights, policy: Policy, keys: Tensor, exempt: Tensor, width: int
    ) -> Admission:
        return PortableKeys(weights, policy).admit(keys, exempt, width)

    def group(self, gradients: Sequence[Ungrouped]) -> list[Gradient]:
        return [self._group(*gradient) for gradient in gradients]

    def _group(self, raw: RawGradient, parameter: Parameter, includes_idle_rows: bool) -> Gradient:
        return PortableGradient.of(raw, parameter, summation.needs_static_shapes(parameter))

    def update(self, rule: Rule, jobs: Sequence[tuple[Gradient, Job]]) -> None:
        for gradient, job in jobs:
            gradient.update(rule, job)

    def waiting(
        self, name: str, parameter: Parameter, region: Region, includes_idle_rows: bool
    ) -> Gradient:
        return Waiting(region, parameter.state[name])

    def average(
        self,
        parameter: Parameter,
        average: tf.Variable,
        region: Region,
        fractions: Sequence[Tensor],
        gate: Gate,
        overwrite: bool,
    ) -> None:
        kept = gated(gate, functools.reduce(tf.maximum, fractions), 1)
        weights = precision.load(parameter, region)
        new = kept * region.read(average) + (1 - kept) * weights
        region.write(average, new)
        # `new` reads all the weights, so their next write must wait for it. For a GPU, XLA fuses
        # both passes.
        if region.axis is None and not variables.is_on_gpu(average):
            ordering.write_only_after([new])
        if overwrite:
            store(precision.writes(parameter, region, new, weights, gate, key=None))

    def add_step(self, job: Job) -> None:
        assert job.pending is not None
        self._sweep(job.pending, backlog.plan_sweep(job.pending, job.gate))
        backlog.advance(job.pending, job)

    def _sweep(self, pending: Pending, sweep: backlog.Sweep) -> None:
        ids, gate = sweep.ids, sweep.is_due
        if not summation.needs_static_shapes(pending.table):
            ids, gate = tf.gather(ids, tf.where(gate)[:, 0]), None
        idle.catch_up(pending, ids, sweep.history, gate, at_epoch=True)

    def settle(self, pending: Pending, ids: Tensor) -> None:
        idle.catch_up(pending, ids, stamps.of_now(pending.read_header()[STEPS]))

    def gather_slot(self, pending: Pending, ids: Tensor, role: str) -> Tensor:
        return idle.caught_up_slot(pending.snapshot(), ids, role)


BACKEND = Portable()
