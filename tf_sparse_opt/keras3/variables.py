"""What the package needs from Keras 3 variables: their description, and their `Table`."""

from __future__ import annotations

import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Array
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.storage import whole_values
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import private_variables


def require_tensorflow(what: str) -> None:
    """Raises unless Keras runs on TensorFlow. `what` names the class or function that needs it."""
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{what} needs the TensorFlow backend of Keras, but the backend is "
            f"'{keras.backend.backend()}'. Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def require_model(model: keras.Model, what: str) -> None:
    """Raises unless `model` is a Keras 3 model on TensorFlow. `what` names the caller."""
    require_tensorflow(what)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`model` must be a Keras 3 model; `{what}` does not support Keras 2. "
            f"Received: {type(model).__module__}.{type(model).__name__}"
        )


def require_built_model(model: keras.Model, what: str) -> None:
    require_model(model, what)
    if not model.built:
        raise ValueError(
            f"`{what}` creates no weights, and the model is not built. Call it on a batch first."
        )


def variables_of(model: keras.Model) -> list[keras.Variable]:
    """The model's weights and the states of its seed generators, each once."""
    return list({id(variable): variable for variable in model.variables}.values())


def name_of(variable: keras.Variable | tf.Variable) -> str:
    """The path of a Keras variable, or the name of a TensorFlow one."""
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def describe(variable: keras.Variable | tf.Variable) -> Parameter:
    """The `Parameter` by which the engine knows a variable, without any optimizer state."""
    if not isinstance(variable, keras.Variable | tf.Variable):
        raise TypeError(f"Optimizers update variables. Received: {type(variable).__name__}")
    inner = keras_private.tf_variable(variable)
    table = None if inner is None else Table.of(inner)
    # A keyed table would mistake a read of `overwrite_with_gradient` for a stock optimizer's step.
    is_keyed = table is not None and table.keys is not None
    return Parameter(
        name_of(variable),
        inner,
        constraint=constraint_of(variable),
        projection=projection_of(variable),
        overwrite=not is_keyed and getattr(variable, "overwrite_with_gradient", False),
        placed=table is not None and bool(table.state.devices),
    )


def constraint_of(variable: keras.Variable | tf.Variable) -> Any:
    """The constraint that the user gave a variable, or None.

    A keyed table's `constraint` property gives something else: a hook for stock optimizers.
    """
    if isinstance(variable, keras.Variable):
        return keras.Variable.constraint.fget(variable)
    return variable.constraint


def projection_of(variable: keras.Variable | tf.Variable) -> int:
    """A number that identifies the variable's constraint, if that projects each row on its own.

    Otherwise it is 0, as it is for every constraint that is not Keras's own. See
    `Parameter.projection`.
    """
    constraint, kinds = constraint_of(variable), keras.constraints
    if type(constraint) not in (kinds.NonNeg, kinds.MaxNorm, kinds.UnitNorm, kinds.MinMaxNorm):
        return 0
    config, rank = constraint.get_config(), max(len(variable.shape), 1)
    mixes_rows = "axis" in config and 0 in np.reshape(config["axis"] or 0, -1) % rank
    if mixes_rows or config.get("rate", 1) != 1:
        return 0
    return 1 + zlib.crc32(repr((type(constraint), config)).encode())


class PlacedVariable(keras.Variable):
    """A Keras variable whose `assign` and `numpy` pass the value through the host.

    Keras would put the whole value on the default device, where a table that is sharded or lies on
    the host may not fit.
    """

    def assign(self, value: Any) -> Any:
        with tf.device(HOST):
            return super().assign(value)

    def numpy(self) -> Array:
        with tf.device(HOST):
            return super().numpy()


class _LargeVariable(keras.Variable):
    """A Keras variable that may fill its device, and so takes an array through the host.

    Keras would first put a second copy of the array on that device.
    """

    def assign(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            with tf.device(HOST):
                value = tf.convert_to_tensor(value, self.dtype)
        return super().assign(value)


def move_in_chunks(variable: keras.Variable) -> None:
    """Makes whole reads and writes of a variable that may fill its device go a chunk at a time."""
    inner = keras_private.tf_variable(variable)
    whole_values.move_in_chunks(inner)
    if type(variable) is keras.Variable and whole_values.may_fill_device(inner):
        variable.__class__ = _LargeVariable


def pass_through_host(variable: keras.Variable) -> keras.Variable:
    """Makes a Keras variable a `PlacedVariable`, and returns it."""
    variable.__class__ = PlacedVariable
    return variable


def table_of(variable: keras.Variable | tf.Variable) -> Table:
    """The `Table` of a Keras or TensorFlow variable."""
    return Table.of(keras_private.tf_variable(variable))


def adopt(variable: keras.Variable) -> None:
    """Declares a new variable to be a layer's table, whose idle steps may be deferred.

    In a symbolic build, that takes effect when the variable gets its value.
    """

    def start() -> None:
        table_of(variable).adopt(variable.path)
        move_in_chunks(variable)
        export_private_variables(variable)

    keras_private.once_initialized(variable, start)


def adopt_converted(variable: keras.Variable, defers: bool) -> None:
    """Declares the variable of a stock layer that is being converted to be a layer's table.

    With `defers`, its idle steps may be deferred. Functions that were traced with it earlier would
    miss those steps, so they are made to raise. Without `defers`, they go on working.
    """
    if keras_private.tf_variable(variable) is None:
        adopt(variable)
    elif defers:
        table_of(variable).cut_off_traces()
        adopt(variable)
    else:
        table_of(variable).adopt_with_stock_traces()
        move_in_chunks(variable)


def track(variable: keras.Variable) -> None:
    """Before a lookup, lets steps defer a variable that none of this package's layers owns."""
    table = table_of(variable)
    if table.pending is None and not table.state.owned_by_layer:
        table.track(variable.path)
        export_private_variables(variable)


def export_private_variables(variable: keras.Variable) -> None:
    """Lets a SavedModel hold a function that was traced with the variable before saving began.

    Such a function also uses the table's private variables, such as its backlog.
    """
    for holder in (variable, keras_private.tf_variable(variable)):
        private_variables.export_with(holder, table_of(variable).private_variables)


def is_table_of_layer(variable: keras.Variable | tf.Variable) -> bool:
    """Whether the variable is the table of one of this package's layers."""
    inner = keras_private.tf_variable(variable)
    return inner is not None and Table.of(inner).state.owned_by_layer
