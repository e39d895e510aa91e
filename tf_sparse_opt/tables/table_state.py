"""`TableState`: what is known about a table. Only its `Table` replaces it."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Tracking(enum.Enum):
    """Whether this package sees every read of a table, which it must in order to defer steps.

    docs/architecture.md draws the changes from one value to another.
    """

    #: No layer of this package owns the variable, and no traced function has used it so far.
    UNTRACKED = enum.auto()
    #: A traced function reads the variable's memory directly, so steps can never be deferred.
    TRACED_DIRECTLY = enum.auto()
    #: `tso.gather` has read a variable of no layer. Functions that are traced from then on apply
    #: pending steps, but there may be earlier ones, so only `idle_rows="defer"` defers.
    GATHERED = enum.auto()
    #: A Keras 3 layer of this package owns the variable, and every read applies pending steps.
    OWNED = enum.auto()
    #: `convert` has given the variable to such a layer, but functions that were traced with the
    #: stock layer still read its memory directly, so steps are not deferred.
    OWNED_WITH_STOCK_TRACES = enum.auto()


@dataclass(frozen=True)
class TableState:
    tracking: Tracking = Tracking.UNTRACKED
    #: The devices that hold the rows, by the layer's `placement`. Empty if the table is replicated.
    devices: tuple[str, ...] = ()
    #: The `fused` argument of the optimizer that was built for the table last. Lookups obey it too.
    fused: bool | None = None
    #: Whether a lookup or a step has used some rows of the variable, and not all of it.
    by_rows: bool = False
    #: Whether a step had `idle_rows="update"`, which asks for the exact bits of a dense optimizer.
    updates_idle_rows: bool = False
    #: The names of the traced branches and loop bodies that look the table up and contain no step.
    control_flow: frozenset[str] = frozenset()

    @property
    def owned_by_layer(self) -> bool:
        return self.tracking in (Tracking.OWNED, Tracking.OWNED_WITH_STOCK_TRACES)

    @property
    def has_stock_traces(self) -> bool:
        return self.tracking is Tracking.OWNED_WITH_STOCK_TRACES
