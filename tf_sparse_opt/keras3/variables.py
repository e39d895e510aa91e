"""Keras 3's variables as the rest of the package sees them."""

from __future__ import annotations

import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.storage import whole_values
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import private_variables


def require_tensorflow(what: str) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{what} needs the TensorFlow backend of Keras, but the backend is "
            f"'{keras.backend.backend()}'. Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def require_model(model: Any, what: str) -> None:
    require_tensorflow(what)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`model` must be a Keras 3 model; `{what}` does not support Keras 2. "
            f"Received: {type(model).__module__}.{type(model).__name__}"
        )


def require_built_model(model: Any, what: str) -> None:
    require_model(model, what)
    if not model.built:
        raise ValueError(
            f"`{what}` creates no weights, and the model is not built. Call it on a batch first."
        )


def variables_of(model: Any) -> list[Any]:
    """Its weights and seeds, each once."""
    return list({id(variable): variable for variable in model.variables}.values())


def name_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def describe(variable: Any) -> Parameter:
    """A variable as the engine sees it, without any optimizer's state."""
    if not isinstance(variable, keras.Variable | tf.Variable):
        raise TypeError(f"Optimizers update variables. Received: {type(variable).__name__}")
    inner = keras_private.tf_variable(variable)
    is_keyed = inner is not None and Table.of(inner).keys is not None
    return Parameter(
        name_of(variable),
        inner,
        constraint=constraint_of(variable),
        projection=projection_of(variable),
        overwrite=not is_keyed and getattr(variable, "overwrite_with_gradient", False),
        placed=bool(inner is not None and Table.of(inner).state.devices),
    )


def constraint_of(variable: Any) -> Any:
    """The one that its user gave it. That of a keyed table is meant for stock optimizers."""
    if isinstance(variable, keras.Variable):
        return keras.Variable.constraint.fget(variable)
    return variable.constraint


def projection_of(variable: Any) -> int:
    """See `Parameter.projection`. It is known only of Keras's own constraints."""
    constraint, kinds = constraint_of(variable), keras.constraints
    if type(constraint) not in (kinds.NonNeg, kinds.MaxNorm, kinds.UnitNorm, kinds.MinMaxNorm):
        return 0
    config, rank = constraint.get_config(), max(len(variable.shape), 1)
    mixes_rows = "axis" in config and 0 in np.reshape(config["axis"] or 0, -1) % rank
    if mixes_rows or config.get("rate", 1) != 1:
        return 0
    return 1 + zlib.crc32(repr((type(constraint), config)).encode())


class Variable(keras.Variable):
    """A variable with a `placement`, all of whose rows Keras would put on the default device."""

    def assign(self, value: Any) -> Any:
        with tf.device(HOST):
            return super().assign(value)

    def numpy(self) -> Any:
        with tf.device(HOST):
            return super().numpy()


class _LargeVariable(keras.Variable):
    """A variable that may fill its device, where Keras would put an array before it assigns it."""

    def assign(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            with tf.device(HOST):
                value = tf.convert_to_tensor(value, self.dtype)
        return super().assign(value)


def move_in_parts(variable: Any) -> None:
    """As `whole_values.move_in_parts`, for a Keras variable."""
    inner = keras_private.tf_variable(variable)
    whole_values.move_in_parts(inner)
    if type(variable) is keras.Variable and whole_values.may_fill_device(inner):
        variable.__class__ = _LargeVariable


def keep_on_host(variable: Any) -> Any:
    variable.__class__ = Variable
    return variable


def table_of(variable: Any) -> Table:
    return Table.of(keras_private.tf_variable(variable))


def adopt(variable: Any) -> None:
    """Makes a new variable a layer's table: at once, or when a symbolic build gives it a value."""

    def start() -> None:
        table_of(variable).adopt(variable.path)
        move_in_parts(variable)
        export_private_variables(variable)

    keras_private.once_initialized(variable, start)


def adopt_converted(variable: Any, defers: bool) -> None:
    """Makes a stock layer's variable a table. If it `defers`, earlier traces must not read it."""
    if keras_private.tf_variable(variable) is None:
        adopt(variable)
    elif defers:
        table_of(variable).cut_off_traces()
        adopt(variable)
    else:
        table_of(variable).adopt_with_stock_traces()
        move_in_parts(variable)


def track(variable: Any) -> None:
    """Rows of a variable are about to be looked up, so `idle_rows="defer"` may be asked for."""
    table = table_of(variable)
    if table.pending is None and not table.state.owned_by_layer:
        table.track(variable.path)
        export_private_variables(variable)


def export_private_variables(variable: Any) -> None:
    """Lets a function that was traced with the variable before saving began be saved with it."""
    for holder in (variable, keras_private.tf_variable(variable)):
        private_variables.export_with(holder, table_of(variable).private_variables)


def is_table_of_layer(variable: Any) -> bool:
    """Whether one of this package's layers owns it as its table."""
    return (
        keras_private.tf_variable(variable) is not None and table_of(variable).state.owned_by_layer
    )
