"""Keras 3's variables as the rest of the package sees them."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.shards import parts_of
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.tables.ledger import Ledger
from tf_sparse_opt.tables.table import Table


def require_tensorflow(what: str) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{what} needs the TensorFlow backend of Keras, but the backend is "
            f"'{keras.backend.backend()}'. Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def require_built_model(model: Any, what: str) -> None:
    require_tensorflow(what)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`model` must be a Keras 3 model; `{what}` does not support Keras 2. "
            f"Received: {type(model).__module__}.{type(model).__name__}"
        )
    if not model.built:
        raise ValueError(
            f"`{what}` creates no weights, and the model is not built. Call it on a batch first."
        )


def name_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def describe(variable: Any) -> Parameter:
    """A variable as the engine sees it, without any optimizer's state."""
    if not isinstance(variable, keras.Variable | tf.Variable):
        raise TypeError(f"Optimizers update variables. Received: {type(variable).__name__}")
    inner = keras_private.tf_variable(variable)
    return Parameter(
        name_of(variable),
        inner,
        constraint=variable.constraint,
        overwrite=getattr(variable, "overwrite_with_gradient", False),
        placed=bool(inner is not None and Table.of(inner).devices),
    )


def watch(variable: Any, looked_up: bool = False) -> None:
    """From now on, every use of a Keras variable is ready for its idle steps being deferred."""
    inner = keras_private.tf_variable(variable)
    if isinstance(variable, keras.Variable) and inner is not None:
        for part in parts_of(inner):
            if (ledger := Table.watch(part, variable.path)) is not None:
                ledger.looked_up |= looked_up


def ledgers(variable: Any) -> list[Ledger]:
    """Those that the variable has so far: one, or one for each shard."""
    inner = keras_private.tf_variable(variable)
    found = (Table.of(part).ledger for part in (() if inner is None else parts_of(inner)))
    return [ledger for ledger in found if ledger is not None]


def is_table_of_layer(variable: Any) -> bool:
    """Whether one of this package's layers owns it as its table."""
    holders = (variable, keras_private.tf_variable(variable))
    return any(Table.of(each).owned_by_layer for each in holders if each is not None)
