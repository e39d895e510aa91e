"""The fused path on a GPU: this package's CUDA kernels, which XLA launches."""

from __future__ import annotations

import functools

import tensorflow as tf

from tf_sparse_opt.backends.cuda import arguments, pooling, support
from tf_sparse_opt.backends.cuda.arguments import Layout
from tf_sparse_opt.backends.cuda.compiling import padded
from tf_sparse_opt.backends.cuda.gradient import CudaGradient
from tf_sparse_opt.backends.fused import reads_may_be_fused
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.portable import Portable
from tf_sparse_opt.backends.portable.backlog import Sweep
from tf_sparse_opt.backends.portable.rows import with_padded_ids
from tf_sparse_opt.backends.protocol import Gradient, RowReader
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import ROLES
from tf_sparse_opt.storage import variables
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import tf_private


class Cuda(Portable):
    """The back end of the CUDA kernels, which serve lookups and gradients of rows.

    Dense gradients, columns and passes over a whole table are left to `Portable`.
    """

    rank = 1

    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        if not variables.is_on_gpu(variable):
            return "The CUDA kernels need the variable on a GPU."
        if rule is not None and rule.kernel is None:
            return f"{type(rule).__name__} has no CUDA kernel."
        if tf.DeviceSpec.from_string(variable.device).job == "ps":
            return "The CUDA kernels do not serve a parameter server."
        return support.absence(variable.device)

    def lookup(
        self,
        table: Parameter,
        ids: Tensor,
        pending: Pending | None,
        stored: RowReader | None = None,
    ) -> Tensor:
        # Under XLA, bags of one id apply the pending steps without a further pass.
        is_compiled = stored is None and tf_private.in_xla()
        if is_compiled and len(table.shape) == 2 and _has_kernel(table, ids):
            gather = functools.partial(pooling.gather, table, pending=pending)
            return with_padded_ids(gather, ids, table.variable.shape)
        return super().lookup(table, ids, pending, stored)

    def pool(self, table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
        if bags.ids.shape.rank is not None and _has_kernel(table, bags.ids, bags.weights):
            return pooling.pool(table, bags, pending)
        return super().pool(table, bags, pending)

    def _group(self, raw: RawGradient, parameter: Parameter, includes_idle_rows: bool) -> Gradient:
        by_rows = isinstance(raw, Slices) and raw.axis == 0 and not includes_idle_rows
        if by_rows and raw.indices.shape.num_elements() != 0 and Layout.fits(parameter.shape):
            return CudaGradient(raw, parameter)
        return super()._group(raw, parameter, includes_idle_rows)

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


def _has_kernel(table: Parameter, ids: Tensor, weights: Tensor | None = None) -> bool:
    """Whether the pooling kernel can serve this lookup."""
    fits = ids.shape.num_elements() != 0 and Layout.fits(table.variable.shape)
    return fits and reads_may_be_fused(table.variable, weights, in_any_step=True)


BACKEND = Cuda()
