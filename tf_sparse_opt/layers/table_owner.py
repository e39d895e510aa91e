"""A layer's own table: where it lies, how it is saved, and how its rows are replaced."""

from __future__ import annotations

import contextlib
import functools
import zlib
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.checks import after_checks, check_all, existing_rows
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.keras3 import initial_values, weight_files
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import keep_on_host
from tf_sparse_opt.layers.table_layer import TableLayer
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables import placement
from tf_sparse_opt.tables.table import Table


class TableOwner(TableLayer):
    #: What `placement` meant when the table was built.
    _home = placement.Placement()
    placement = "replicated"
    #: The names of the weights that are tables, and of the attributes for their size and values.
    _table_names: tuple[str, ...]
    _size_name: str
    _initializer_name: str

    def _table(self) -> tuple[Any, Any]:
        """The variable that holds the rows, and its initializer."""
        raise NotImplementedError

    def _why_not_plain(self) -> str | None:
        """Why the rows are not simply those of that variable, if so."""
        return None

    def _why_not_resized(self) -> str | None:
        """Why a table that is plain cannot change its size, if so."""
        return None

    def _place(self, where: Any) -> None:
        self.placement = placement.check(where)
        if where == "host":
            self.supports_jit = False

    def get_config(self) -> dict[str, Any]:
        where = {} if self.placement == "replicated" else {"placement": self.placement}
        return {**super().get_config(), **where}

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        add = functools.partial(super().add_weight, *args, **kwargs)
        is_float = tf.as_dtype(kwargs.get("dtype") or self.variable_dtype).is_floating
        if kwargs.get("name") not in self._table_names or not is_float or "shape" not in kwargs:
            return add()
        self._home, shape = placement.resolve(self.placement, self.name), tuple(kwargs["shape"])
        if self._keras_makes_table(shape):
            return add()
        initializer = keras.initializers.get(kwargs.get("initializer") or "glorot_uniform")
        make = functools.partial(self._first_table, initializer, shape)
        variable = keras_private.create_around(add, make)
        return keep_on_host(variable) if self._home.devices else variable

    def _keras_makes_table(self, shape: tuple[int, ...]) -> bool:
        """Whether a table of that shape is made as any weight is, and not by `_first_table`."""
        return not self._home.devices and (not rows.is_large(shape) or self._may_be_partitioned())

    def _first_table(self, initializer: Any, shape: tuple[int, ...], like: Any) -> tf.Variable:
        return initial_values.new_table(initializer, shape, self._home, like)

    def _whole_on_host(self) -> contextlib.AbstractContextManager[Any]:
        """The scope for a tensor that has all rows."""
        return contextlib.nullcontext() if self.placement == "replicated" else tf.device(HOST)

    def _may_be_partitioned(self) -> bool:
        return isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)

    def save_own_variables(self, store: Any) -> None:
        if not self._goes_in_parts():
            super().save_own_variables(store)
            return
        with weight_files.Store(store).writing() as in_parts:
            super().save_own_variables(in_parts)

    def load_own_variables(self, store: Any) -> None:
        variables = keras_private.layer_variables(self)
        weight_files.Store(store).check_whole()
        if not self._goes_in_parts() or len(store.keys()) != len(variables):
            super().load_own_variables(store)
            return
        for place, variable in enumerate(variables):
            weight_files.assign(variable, weight_files.Store(store)[str(place)])

    def _goes_in_parts(self) -> bool:
        """Whether the table is large, and no other weight of the layer is."""
        if not self.built or self._why_not_plain():
            return False
        large = [v for v in keras_private.layer_variables(self) if rows.is_large(v.shape)]
        return list(map(id, large)) == [id(self._table()[0])]

    def _plain_table(self, action: str) -> tuple[Any, Any]:
        if reason := "it is not built yet" if not self.built else self._why_not_plain():
            raise ValueError(f"Cannot {action} layer '{self.name}': {reason}.")
        variable, initializer = self._table()
        return variable, keras.initializers.get(initializer)

    def assign_rows(self, ids: Any, values: Any = None) -> None:
        """Writes some rows of the table, at their cost alone. See also `optimizer.reset_rows`.

        With `use_ema` it also replaces their average, once the optimizer is built. An initializer
        of your own is called with the shape of just these rows.

        Args:
            ids: The rows, as integers of any shape.
            values: A row for each id, or one for all. By default, fresh draws from the initializer;
                in a `tf.function`, it must be given.

        Example:

        >>> layer = tso.layers.Embedding(3, 2, "zeros")
        >>> layer.build()
        >>> layer.assign_rows([2], [[1.0, 2.0]])
        >>> print(layer(tf.constant([1, 2])).numpy())
        [[0. 0.]
         [1. 2.]]
        """
        variable, initializer = self._plain_table("assign rows of")
        table, (size, width) = keras_private.tf_variable(variable), variable.shape
        given = existing_rows(ids, variable.path, size)
        if values is None:
            ids = rows.distinct(given, size)
            values = _fresh_rows(initializer, table, ids)
        elif (values := tf.convert_to_tensor(values, dtype_hint=table.dtype)).shape == [width]:
            ids = rows.distinct(given, size)
            values = tf.broadcast_to(values, [tf.size(ids), width])
        else:
            expected = tf.convert_to_tensor(ids).shape.concatenate([width])
            if not expected.is_compatible_with(values.shape):
                raise ValueError(
                    f"`values` must have shape {expected.as_list()} or [{width}]. "
                    f"Received: {values.shape}"
                )
            with after_checks(_check_distinct(given)):
                ids, values = tf.identity(given), tf.reshape(values, [tf.size(given), width])
        Table.of(table).assign_rows(ids, values)


def _fresh_rows(initializer: Any, table: tf.Variable, ids: Tensor) -> Tensor:
    if not tf.executing_eagerly():
        raise RuntimeError("In a `tf.function`, `assign_rows` needs `values`.")
    before = rows.read(table, ids)
    if not len(ids):
        return before
    # Every worker draws the same, and a second call draws anew.
    seed = zlib.crc32(ids.numpy().tobytes() + before.numpy().tobytes())
    return initial_values.fresh_rows(initializer, table, ids, seed)


def _check_distinct(ids: Tensor) -> list[Any]:
    ids, complaint = tf.sort(ids), "has several rows in `values`."
    differs = tf.not_equal(ids[1:], ids[:-1])
    if tf.executing_eagerly() and not tf.reduce_all(differs):
        raise ValueError(f"Id {int(ids[1:][~differs][0])} {complaint}")
    return check_all(differs, ids[1:], "Id", complaint)
