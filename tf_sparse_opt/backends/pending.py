"""The pending steps of one copy of a table, as back ends see them.

rules/idle.py explains idle histories and factors, and core/stamps.py explains the stamps.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.idle import ROLES, Idle
from tf_sparse_opt.storage import precision
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.variables import read

#: Positions in a backlog's header. `STEPS` holds the steps since the last flush, `LAST_STEP` the
#: deferring optimizer's own step count at the latest of them, and `DEFERRING_OPTIMIZER` the number
#: that identifies that optimizer. From `IN_USE` on, flags say whether the stamps and the slot of
#: each role are in use.
STEPS, LAST_STEP, DEFERRING_OPTIMIZER, IN_USE = range(4)
HEADER_SIZE = IN_USE + 1 + len(ROLES)


@dataclass(frozen=True, eq=False)
class Pending:
    """The variables of a backlog. Stamps or slots that are not in use have only one row."""

    table: Parameter
    header: tf.Variable
    #: For each row of the table, the index of its idle history.
    stamps: tf.Variable
    #: The idle histories, one in each column.
    histories: tf.Variable
    #: The factors of each history, one history in each row.
    factors: tf.Variable
    #: The factors as they were when the current sweep epoch began.
    epoch_factors: tf.Variable
    #: The deferring optimizer's slots that idle steps read or change, by role.
    slots: Mapping[str, tf.Variable]
    #: The deferring optimizer's closed form. It is None outside that optimizer's own steps.
    idle: Idle | None = None
    #: A cache of the functions that a back end has traced for these variables.
    traces: dict[Hashable, Any] = field(default_factory=dict)

    def read_header(self) -> Tensor:
        header = read(self.header)
        header.set_shape([HEADER_SIZE])
        return header

    def snapshot(self, at_epoch: bool = False) -> Snapshot:
        """Reads the header and the factors: with `at_epoch`, those from the sweep epoch's start."""
        entries, idle = tf.unstack(self.read_header()), self.idle
        flags = entries[IN_USE:] if idle is None else [True, *(r in idle.roles for r in ROLES)]
        in_use = dict(zip(("stamps", *ROLES), flags, strict=True))
        state = self.stamps, self.slots, read(self.epoch_factors if at_epoch else self.factors)
        return Snapshot(self.table, *state, in_use, entries[STEPS], entries[LAST_STEP])


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A `Pending` whose small variables have been read. The table, stamps and slots have not."""

    table: Parameter
    stamps: tf.Variable
    slots: Mapping[str, tf.Variable]
    factors: Tensor
    #: Whether "stamps" and each role are in use: a bool if that is known, else an int64 0 or 1.
    in_use: Mapping[str, bool | Tensor]
    #: The header's entries at `STEPS` and `LAST_STEP`.
    steps: Tensor
    last_step: Tensor

    def rounding_key(self) -> Tensor | None:
        """Returns the seed for rounding caught-up rows at random; None unless they have 16 bits."""
        return precision.rounding_key(self.table, self.last_step)
