"""The base class of the Keras 3 layers that read a table."""

from __future__ import annotations

from typing import Any

import keras

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_tensorflow, table_of
from tf_sparse_opt.tf_compat import tf_private


class TableLayer(keras.layers.Layer):
    """A layer that reads a table by rows: its own, or that of a layer which it holds."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_tensorflow(type(self).__name__)
        super().__init__(*args, **kwargs)

    def _table_variable(self) -> keras.Variable:
        """The variable that holds the rows."""
        raise NotImplementedError

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        variable = super().add_weight(*args, **kwargs)
        if tf_private.is_sharded(keras_private.tf_variable(variable)):
            raise ValueError(
                f"Keras 3 cannot take the gradient of partitioned variable '{variable.path}'. Fix: "
                "leave out `variable_partitioner` and train in a custom loop; or build the model "
                "in Keras 2 with `tso.legacy`, which trains partitioned tables."
            )
        return variable

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))
        if save_type == "savedmodel":
            # A concrete function that was traced before saving began reads the backlog, so the
            # SavedModel must hold its variables. They are saved blank, and the table caught up.
            pending = (each for v in self.weights for each in table_of(v).pending_steps())
            used = (v for each in pending for v in each.private_variables())
            used = (variable for variable in used if variable.stand_in.is_declared)
            children |= {f"_backlog_{i}": variable for i, variable in enumerate(used)}
        return children
