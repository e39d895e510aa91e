"""The Keras variable of a keyed table, which learns from a stock optimizer that it is there.

Keras has no hook for that, but each of its optimizers asks a variable two things: before it
writes, whether to `overwrite_with_gradient`, and afterwards to apply its `constraint`. This
package's optimizers ask neither of such a variable.
"""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.keras3 import variables
from tf_sparse_opt.keras3.variables import constraint_of, table_of
from tf_sparse_opt.tf_compat import ancestry, call_hooks


class Variable(variables.Variable):
    @property
    def overwrite_with_gradient(self) -> bool:
        # An optimizer asks this in `build` too, and Keras's loss scaler around one of ours. So it
        # raises only where `constraint` would come after the write: in an eager step. Under a
        # strategy, `fit` builds its optimizer eagerly, but outside the replicas.
        table: Any = table_of(self)
        if table.keys.lookups.was_eager and not table.has_optimizer:
            _require_fixed_rows(self)
        if tf.executing_eagerly() and not tf.distribute.in_cross_replica_context():
            table.keys.lookups.check_trained()
        return False

    @property
    def constraint(self) -> Any:
        return functools.partial(_end_stock_step, self)

    @constraint.setter
    def constraint(self, value: Any) -> None:
        keras.Variable.constraint.fset(self, value)


def _end_stock_step(variable: Variable, value: Any) -> Any:
    key_map = _require_fixed_rows(variable)
    key_map.lookups.check_trained(ancestry.given_to_variables())
    key_map.end_stock_step()
    return value if constraint_of(variable) is None else constraint_of(variable)(value)


def _require_fixed_rows(variable: Variable) -> Any:
    """Returns the table's map."""
    key_map: Any = table_of(variable).keys
    if key_map.policy.takes_rows_back:
        call_hooks.refuse(
            ValueError,
            f"Layer '{key_map.name}' evicts keys, and a stock optimizer would hand the state of "
            "each on to the key that gets its row. Use one of this package's, such as `tso.Adam`, "
            "or call `tso.convert(model)` after `compile`; or give the layer `evict=None` and no "
            "`max_idle_steps`.",
        )
    return key_map
