"""What a table and the things attached to it know of each other, without importing each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tables.table_state import TableState


class RowState(Protocol):
    """What one optimizer keeps for a table. `OptimizerState` implements and describes it."""

    def averages(self) -> list[tf.Variable]: ...

    def by_rows(self) -> list[tf.Variable]: ...

    def reset_rows(self, ids: Tensor) -> None: ...

    def renew_rows(self, ids: Tensor, sources: Tensor | None = None) -> None: ...

    def renewal(self, ids: Tensor, sources: Tensor, pads: bool) -> Callable[[Parameter], None]: ...

    def resize(self, variable: tf.Variable, kept: Tensor | None) -> Callable[[], None]: ...


class KeyedRows(Protocol):
    """What a key map needs of the `Table` whose rows it gives to keys."""

    @property
    def variable(self) -> tf.Variable: ...

    @property
    def state(self) -> TableState: ...

    def row_states(self) -> list[RowState]: ...

    def warn_once(self, topic: str, message: str) -> None: ...
