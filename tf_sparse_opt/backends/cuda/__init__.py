"""The fused path on a GPU: this package's CUDA kernels, which XLA launches."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.backends.cuda import arguments, pooling, support
from tf_sparse_opt.backends.cuda.arguments import Layout
from tf_sparse_opt.backends.cuda.compiling import padded
from tf_sparse_opt.backends.cuda.gradient import CudaGradient
from tf_sparse_opt.backends.fused import reads_may_be_fused
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.portable import Portable
from tf_sparse_opt.backends.portable.backlog import Sweep
from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import ROLES
from tf_sparse_opt.storage import variables
from tf_sparse_opt.storage.parameter import Parameter


class Cuda(Portable):
    """It serves gradients of rows. Dense ones, columns and whole-table passes are XLA's."""

    rank = 1

    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        if not variables.is_on_gpu(variable):
            return "The CUDA kernels need the variable on a GPU."
        if rule is not None and rule.kernel is None:
            return f"{type(rule).__name__} has no CUDA kernel."
        if tf.DeviceSpec.from_string(variable.device).job == "ps":
            return "The CUDA kernels do not serve a parameter server."
        return support.absence(variable.device)

    def can_pool(self, variable: tf.Variable, bags: Bags) -> bool:
        has_work = bags.ids.shape.rank is not None and bags.ids.shape.num_elements() != 0
        fits = has_work and Layout.fits(variable.shape)
        return fits and reads_may_be_fused(variable, bags.weights, in_any_step=True)

    def pool(self, table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
        return pooling.pool(table, bags, pending)

    def _group(self, raw: RawGradient, parameter: Parameter, sweeps: bool) -> Gradient:
        by_rows = isinstance(raw, Slices) and raw.axis == 0 and not sweeps
        if by_rows and raw.indices.shape.num_elements() != 0 and Layout.fits(parameter.shape):
            return CudaGradient(raw, parameter)
        return super()._group(raw, parameter, sweeps)

    def _sweep(self, pending: Pending, sweep: Sweep) -> None:
        if not Layout.fits(pending.table.shape):
            return super()._sweep(pending, sweep)
        snapshot, ids = (
            pending.snapshot(at_epoch=True),
            tf.where(sweep.is_due, sweep.ids, integer(-1)),
        )
        roles = [role for role in ROLES if snapshot.in_use[role] and role != "row_v"]
        layout = Layout.of(pending.table, roles, snapshot.in_use["row_v"])
        changed = {arguments.WEIGHTS: pending.table.variable, arguments.STAMPS: pending.stamps}
        changed |= {arguments.slot_field(i): pending.slots[role] for i, role in enumerate(roles)}
        if layout.has_row_v:
            changed[arguments.ROW_SLOT] = pending.slots["row_v"]
        tensors = {"ids": padded(ids, -1), **arguments.factors_of(snapshot)}
        tensors["numbers"] = arguments.numbers(layout.compute_dtype, stamp=sweep.history)
        if (key := snapshot.rounding_key()) is not None:
            tensors[arguments.ROUNDING_KEY] = key
        blocks = layout.blocks(None if tf.executing_eagerly() else ids.shape[0])
        kernel = f"CatchUp<{layout.table}>"
        arguments.update_in_place(kernel, blocks, layout, changed, tensors, "sizes", "ids")


BACKEND = Cuda()
