"""The idle steps that one copy of a table has yet to get. See rules/idle.py and core/stamps.py."""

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

#: The entries of the header: the steps since the last flush, the owner's own count at the last of
#: them, and the owner's number. Then it says for the stamps and for each role if it is in use.
STEPS, LAST_STEP, OWNER, IN_USE = range(4)
HEADER_SIZE = IN_USE + 1 + len(ROLES)


@dataclass(frozen=True, eq=False)
class Pending:
    """The variables. One that is not in use has a single row."""

    table: Parameter
    header: tf.Variable
    #: For each row, the place of its history.
    stamps: tf.Variable
    #: A column for each history; and a row of factors for each, now and when this epoch began.
    histories: tf.Variable
    factors: tf.Variable
    epoch_factors: tf.Variable
    #: The owner's slots that idle steps touch, by role.
    slots: Mapping[str, tf.Variable]
    #: The owner's form. Only its own steps know it.
    idle: Idle | None = None
    #: Functions that a back end has traced for these variables.
    traces: dict[Hashable, Any] = field(default_factory=dict)

    def read_header(self) -> Tensor:
        header = read(self.header)
        header.set_shape([HEADER_SIZE])
        return header

    def snapshot(self, at_epoch: bool = False) -> Snapshot:
        """With `at_epoch`, it has the factors from the start of this epoch."""
        entries, idle = tf.unstack(self.read_header()), self.idle
        flags = entries[IN_USE:] if idle is None else [True, *(r in idle.roles for r in ROLES)]
        in_use = dict(zip(("stamps", *ROLES), flags, strict=True))
        state = self.stamps, self.slots, read(self.epoch_factors if at_epoch else self.factors)
        return Snapshot(self.table, *state, in_use, entries[STEPS], entries[LAST_STEP])


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Pending steps, with their small variables read."""

    table: Parameter
    stamps: tf.Variable
    slots: Mapping[str, tf.Variable]
    factors: Tensor
    #: Whether "stamps" and each role are in use: a bool if that is known, else an int64 0 or 1.
    in_use: Mapping[str, bool | Tensor]
    steps: Tensor
    last_step: Tensor

    def rounding_key(self) -> Tensor | None:
        return precision.rounding_key(self.table, self.last_step)
