"""`Work`: one optimizer's updates in a step, from the choice of their back ends to their writes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.protocol import Gradient, Ungrouped
from tf_sparse_opt.core.slices import Slices
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.engine import idle_rows, norms, replicas, writing
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.replicas import Total
from tf_sparse_opt.engine.update import Update, batches
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tables.deferred.slots import DeferredSlots
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.rewrites import as_written


def plan(
    context: Context, parameter: Parameter, total: Total, slots: DeferredSlots | None
) -> list[Update]:
    """Chooses a variable's back end and mode for idle rows. Returns an update for each copy."""
    raw, table = total[0] if total else None, Table.of(parameter.variable)
    table.note_use(by_rows=isinstance(raw, Slices))
    parameter = replace(parameter, sparse_access=table.state.by_rows)
    # `fused=True` must not raise for a variable that has no gradient in this step.
    fused = context.options.fused if total or not context.options.fused else None
    backend = choose(parameter.variable, parameter.name, context.rule, fused)
    has_work = total or context.due is not None
    copies = idle_rows.prepare(parameter, raw, context, slots) if has_work else parameter.copies()
    return [
        Update(context, copy, backend, total[min(place, len(total) - 1)] if total else None)
        for place, copy in enumerate(copies)
    ]


@dataclass(eq=False)
class Work:
    """Updates of one optimizer that are traced together: op by op, or in one GPU's calls."""

    context: Context
    #: For each variable or shard, the updates of its copies.
    variables: list[list[Update]]
    #: Squared norms that include gradients outside this work. See `norms.shared`.
    shared_norms: Mapping[Hashable, Tensor] = field(default_factory=dict)

    @property
    def firsts(self) -> list[Update]:
        """The update of each variable's first copy, which is checked and measured for all."""
        return [copies[0] for copies in self.variables]

    @property
    def gradients(self) -> list[tuple[Parameter, Gradient]]:
        """The gradients that `group` has made, which must be checked."""
        return [(first.parameter, first.gradient) for first in self.firsts if first.gradient]

    def group(self) -> None:
        """Finds the duplicate ids of each gradient."""
        _find_duplicates(self.firsts)

    def write(self, gate: Gate) -> None:
        """Applies the gradients to every copy, if the gate is open."""
        for update in (update for copies in self.variables for update in copies):
            if update.renew:
                update.renew(update.parameter)
        measured: dict[int, norms.Measured] = {}
        for copy in range(max(map(len, self.variables), default=0)):
            updates, regrouped = {}, []
            for place, copies in enumerate(self.variables):
                if copy >= len(copies):  # A variable with one copy was written with the first.
                    continue
                # Duplicates are summed on one device, so that replicas get the very same sums.
                updates[place] = replace(
                    copies[copy], context=self.context, gradient=copies[0].gradient, gate=gate
                )
                if copy and not isinstance(copies[0].raw, Slices):
                    regrouped.append(updates[place])
            _find_duplicates(regrouped)
            # Every copy must get the same bits.
            with as_written(replicas.are_several() and not tf_private.in_xla()):
                measured = writing.on_device(self.context, updates, measured, self.shared_norms)


def _find_duplicates(updates: Sequence[Update]) -> None:
    """Sets `gradient` on each update that has a raw gradient, by calling its back end."""
    for batch in batches(update for update in updates if update.raw is not None):
        with on_device_of(batch[0].parameter.variable):
            given = [Ungrouped(u.raw, u.parameter, u.includes_idle_rows) for u in batch]
            for update, gradient in zip(batch, batch[0].backend.group(given), strict=True):
                update.gradient = gradient
