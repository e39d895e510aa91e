"""A table's L2 regularizer, which reads all of it, becomes an `l2` of the optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.converting import counterparts
from tf_sparse_opt.engine.features import accumulation
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import as_l2
from tf_sparse_opt.layers import Embedding, converted
from tf_sparse_opt.optimizers import SplitOptimizer
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tables.table import Table


def wanted_l2(table: Any) -> float | None:
    """The `l2` for its regularizer, or for the one that it had. None if that is no L2."""
    if table.regularizer is None:
        return Table.of(keras_private.tf_variable(table)).l2
    return as_l2(table.regularizer)


def obstacle(model: Any, optimizer: Any, variables: Sequence[Any], table: Any) -> str | None:
    """Why an `l2` of `optimizer`, which is None unless it is one of ours, would not do the same."""
    if optimizer is None:
        return "it needs an optimizer that has a counterpart. Compile, and convert again"
    if isinstance(optimizer, SplitOptimizer):
        return "a SplitOptimizer has no `l2` for one table. Give `tables` an `l2` in its place"
    if not any(table is variable for variable in variables):
        return "the optimizer does not train this table"
    if optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm:
        return "its gradient is clipped, and an `l2` is not. Use the optimizer's `l2` in its place"
    if any(
        getattr(type(model), name) is not getattr(keras.Model, name)
        for name in ("compute_loss", "train_step")
    ):
        return (
            "the model computes its own loss, which may or may not hold it. Use the optimizer's "
            "`l2` in its place"
        )
    return None


def would_move_regularizer(model: Any, layer: Any) -> bool:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    table = keras_private.embedding_table(layer)
    return bool(
        (isinstance(layer, Embedding) or not converted.obstacle(layer))
        and (isinstance(optimizer, SparseOptimizer) or counterparts.class_for(optimizer))
        and as_l2(table.regularizer)
        and not obstacle(model, optimizer, model.trainable_variables, table)
    )


def move(layer: Any, optimizer: SparseOptimizer, place: int, l2: float) -> None:
    """For a built optimizer, whose variable at `place` is the layer's table."""
    table = keras_private.embedding_table(layer)
    parameter = list(optimizer._registry.current().values())[place]
    calls = int(keras_private.call_counter(optimizer).numpy())
    waiting = calls % (optimizer.gradient_accumulation_steps or 1)
    if waiting and table.regularizer is not None:  # The gradients that wait hold its share.
        total = parameter.state[accumulation.SUM]
        assign(total, read(total) - waiting * l2 * tf.cast(table, total.dtype))
    table.regularizer = layer.embeddings_regularizer = None
    Table.of(parameter.variable).l2 = l2


def restore(layer: Any) -> None:
    """Undoes `move`. An optimizer that has the `l2` leaves it out of the steps traced from now."""
    table = keras_private.embedding_table(layer)
    owner = Table.of(keras_private.tf_variable(table))
    table.regularizer = layer.embeddings_regularizer = keras.regularizers.L2(owner.l2 / 2)
    owner.l2 = 0.0
