"""The Keras variables of a map from keys to rows, which Keras and TensorFlow write one by one."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3 import variables
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import restores


class LinkedVariable(variables.Variable):
    """One of `loading.LINKED`. It hands a new value to the map's `Loader`."""

    #: None in a copy of the variable, which belongs to no map.
    _table: Table | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}

    def assign(self, value: Any) -> Any:
        if keras_private.in_stateless_scope() or not self._hand_over(value, None):
            return super().assign(value)
        return value

    def _restore_from_tensors(self, restored_tensors: dict[str, Any]) -> Any:
        (value,) = restored_tensors.values()
        if self._hand_over(value, restores.last_restore_of(self)):
            return None
        return super()._restore_from_tensors(restored_tensors)

    def _hand_over(self, value: Any, source: Hashable) -> bool:
        """False for a traced write, and for a value of another shape, which Keras refuses."""
        if self._table is None or not tf.executing_eagerly():
            return False
        with tf.device(HOST):
            value = tf.cast(tf.convert_to_tensor(value, dtype_hint=self.dtype), self.dtype)
        if value.shape != self.shape:
            return False
        key_map: Any = self._table.keys
        key_map.loader.receive(self._table, self.name, value, source)
        return True


def link(variable: Any, table: Table) -> None:
    variable.__class__, variable._table = LinkedVariable, table
