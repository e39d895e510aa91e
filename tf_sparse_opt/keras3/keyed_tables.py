"""The classes that a keyed layer gives to its Keras variables, to learn how they are used."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import PlacedVariable, constraint_of, table_of
from tf_sparse_opt.tables.keys import loading
from tf_sparse_opt.tables.keys.key_map import KeyMap
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import ancestry, call_hooks, restores


def connect(table: keras.Variable, key_weights: Iterable[keras.Variable]) -> None:
    """Gives the variables of a keyed layer their classes, once its table has a key map."""
    table.__class__ = _TableVariable
    for variable in key_weights:
        if variable.name in loading.LINKED:
            variable.__class__ = _LinkedVariable
            variable._table = table_of(table)


def key_map_of(table: keras.Variable) -> KeyMap:
    """The key map of a keyed layer's table."""
    key_map = table_of(table).keys
    assert key_map is not None
    return key_map


class _TableVariable(PlacedVariable):
    """The table of a keyed layer, which notices the steps of a stock optimizer.

    The key map must count those steps, and must refuse one that would go wrong in silence. Keras
    has no hook for that, but each of its optimizers reads two properties of a variable:
    `overwrite_with_gradient` before it writes, and `constraint` afterwards. This package's
    optimizers read neither from this class.
    """

    @property
    def overwrite_with_gradient(self) -> bool:
        """Always False. Raises if an eager step of a stock optimizer must not write."""
        # An optimizer reads this in `build` too, and so does Keras's loss scaler around one of
        # ours. So this raises only where `constraint` would come too late: in an eager step. Under
        # a strategy, `fit` builds its optimizer eagerly, but outside the replicas.
        table = table_of(self)
        if table.keys is None:  # A deep copy of the variable belongs to no layer.
            return False
        if table.keys.lookups.was_eager and not table.has_optimizer:
            _refuse_eviction(table.keys)
        if tf.executing_eagerly() and not tf.distribute.in_cross_replica_context():
            table.keys.lookups.check_trained()
        return False

    @property
    def constraint(self) -> Any:
        """A function that ends the key map's step, and then applies the user's own constraint."""
        return self._end_stock_step

    @constraint.setter
    def constraint(self, value: Any) -> None:
        keras.Variable.constraint.fset(self, value)

    def _end_stock_step(self, value: Tensor) -> Tensor:
        key_map = key_map_of(self)
        _refuse_eviction(key_map)
        key_map.lookups.check_trained(ancestry.given_to_variables())
        key_map.end_stock_step()
        return value if constraint_of(self) is None else constraint_of(self)(value)


def _refuse_eviction(key_map: KeyMap) -> None:
    """Refuses the step of a stock optimizer if the map may pass a row on to another key."""
    if key_map.policy.takes_rows_back:
        call_hooks.refuse(
            ValueError,
            f"Layer '{key_map.name}' evicts keys, and a stock optimizer would hand the state of "
            "each on to the key that gets its row. Use one of this package's, such as `tso.Adam`, "
            "or call `tso.convert(model)` after `compile`; or give the layer `evict=None` and no "
            "`max_idle_steps`.",
        )


class _LinkedVariable(PlacedVariable):
    """A variable of a key map that makes sense only together with the others in `loading.LINKED`.

    Keras and TensorFlow load variables one by one. So this one hands a new value to the map's
    `Loader`, which writes them all when the last has come.
    """

    #: The table that the map belongs to. None in a deep copy of the variable.
    _table: Table | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}

    def assign(self, value: Any) -> Any:
        if keras_private.in_stateless_scope() or not self._hand_over(value, None):
            return super().assign(value)
        return value

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> Any:
        (value,) = restored_tensors.values()
        if self._hand_over(value, restores.last_restore_of(self)):
            return None
        return super()._restore_from_tensors(restored_tensors)

    def _hand_over(self, value: Any, source: Hashable) -> bool:
        """Gives a value to the `Loader`, and returns whether it did.

        It leaves to Keras a traced write, and a value of another shape, which Keras refuses.
        """
        table = self._table
        if table is None or table.keys is None or not tf.executing_eagerly():
            return False
        with tf.device(HOST):
            value = tf.cast(tf.convert_to_tensor(value, dtype_hint=self.dtype), self.dtype)
        if value.shape != self.shape:
            return False
        table.keys.loader.receive(table, self.name, value, source)
        return True
