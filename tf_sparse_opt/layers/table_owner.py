"""`TableOwner`: how a layer creates, saves, resizes and writes the table that it owns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.checks import after_checks, check_all, existing_rows
from tf_sparse_opt.core.arguments import check_choice, check_integer
from tf_sparse_opt.core.types import Array, Tensor
from tf_sparse_opt.keras3 import initial_values, weight_files
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import adopt, pass_through_host, table_of
from tf_sparse_opt.layers.table_layer import TableLayer
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables import placement as placements


class TableOwner(TableLayer):
    """A layer that owns a table.

    A subclass creates the table with `add_weight`, and then passes it to `adopt`. `tso.resize`
    uses `plain_table`, `prepare_resize` and `fit_earlier_weights`, and nothing else of the layer.
    """

    #: The default serves a converted layer, for which this constructor has not run.
    placement = "replicated"
    #: The devices and workers that `placement` stood for when the table was built.
    _home = placements.Placement()
    #: The names of the weights that `add_weight` is to create as tables, where `placement` says.
    _table_names: tuple[str, ...] = ()
    #: The names of the attributes that hold the table's size and its initializer.
    _size_name: str
    _initializer_name: str
    #: The least and the greatest size that `tso.resize` may ask for.
    _size_range = 1, 2**63 - 1

    def __init__(self, *args: Any, placement: str, **kwargs: Any) -> None:
        # This comes first because Keras's `Embedding`, given `weights`, builds in its constructor.
        self.placement = check_choice("placement", placement, placements.PLACEMENTS)
        super().__init__(*args, **kwargs)
        if placement == "host":
            self.supports_jit = False

    def get_config(self) -> dict[str, Any]:
        where = {} if self.placement == "replicated" else {"placement": self.placement}
        return {**super().get_config(), **where}

    def plain_table(self, action: str) -> keras.Variable:
        """The variable that holds the rows, for a caller that wants to change them.

        Raises `ValueError` if the layer is not built, is quantized or has LoRA. `action` is the
        verb for that message, as in "Cannot resize layer".
        """
        if reason := "it is not built yet" if not self.built else self._why_not_plain():
            raise ValueError(f"Cannot {action} layer '{self.name}': {reason}.")
        return self._table_variable()

    def _why_not_plain(self) -> str | None:
        """Why the layer's rows differ from those stored in its variable. None if they do not."""
        return None

    def _table_initializer(self) -> keras.Initializer:
        return keras.initializers.get(getattr(self, self._initializer_name))

    # Creating the table.

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        add = functools.partial(super().add_weight, *args, **kwargs)
        is_float = tf.as_dtype(kwargs.get("dtype") or self.variable_dtype).is_floating
        if kwargs.get("name") not in self._table_names or not is_float or "shape" not in kwargs:
            return add()
        self._home, shape = placements.resolve(self.placement, self.name), tuple(kwargs["shape"])
        strategy = tf.distribute.get_strategy()
        may_partition = isinstance(strategy, tf.distribute.ParameterServerStrategy)
        if not self._home.devices and (may_partition or not rows.is_large(shape)):
            return add()
        # Keras would ignore the placement, and need a second copy of a large table.
        initializer = keras.initializers.get(kwargs.get("initializer") or "glorot_uniform")
        make = functools.partial(initial_values.new_table, initializer, shape, self._home)
        variable = keras_private.create_around(add, make)
        return pass_through_host(variable) if self._home.devices else variable

    # Weight files.

    def save_own_variables(self, store: Any) -> None:
        if not self._goes_in_chunks():
            super().save_own_variables(store)
            return
        with weight_files.Store(store).writing() as in_chunks:
            super().save_own_variables(in_chunks)

    def load_own_variables(self, store: Any) -> None:
        entries, variables = weight_files.Store(store), keras_private.layer_variables(self)
        entries.check_whole()
        if not self._goes_in_chunks() or len(store.keys()) != len(variables):
            super().load_own_variables(store)
            return
        for place, variable in enumerate(variables):
            weight_files.assign(variable, entries[str(place)])

    def _goes_in_chunks(self) -> bool:
        """Whether the layer is saved and loaded a few rows at a time.

        That needs a plain table that is large, and no other large weight.
        """
        if not self.built or self._why_not_plain():
            return False
        large = [v for v in keras_private.layer_variables(self) if rows.is_large(v.shape)]
        return len(large) == 1 and large[0] is self._table_variable()

    # Resizing.

    def prepare_resize(self, size: int) -> Callable[[], None]:
        """Makes the table and its optimizer state at a new size, and returns a function to commit.

        This method may raise, and changes nothing. The returned function puts the new variables in
        place of the old. `size` is the number of rows, or for a keyed layer the capacity.
        """
        variable = self.plain_table("resize")
        size = check_integer("rows", size, *self._size_range)
        if size == getattr(self, self._size_name):
            return lambda: None
        return self._prepare_other_size(variable, size)

    def _prepare_other_size(self, variable: keras.Variable, size: int) -> Callable[[], None]:
        """Does the work of `prepare_resize`, for a size that is valid and not the present one."""
        initializer = self._table_initializer()
        if size < variable.shape[0] and initial_values.is_matrix(initializer):
            # Loading the model will call the initializer again, with the new shape.
            initializer = keras.initializers.Constant(np.asarray(initializer.value)[:size])
        new = self._table_of_size(size, initializer)

        def install() -> None:
            keras_private.replace_value(variable, new)
            setattr(self, self._size_name, size)
            setattr(self, self._initializer_name, initializer)
            adopt(variable)

        return table_of(variable).resize(new, install)

    def _table_of_size(self, size: int, initializer: keras.Initializer) -> tf.Variable:
        """A new variable of `size` rows, with the dtype and the placement of the present table."""
        variable = self._table_variable()
        old = keras_private.tf_variable(variable)
        strategy, shape = getattr(old, "distribute_strategy", None), (size, *old.shape[1:])
        arguments = {"dtype": old.dtype, "name": variable.name, "aggregation": old.aggregation}
        try:
            with strategy.scope() if strategy else tf.device(old.device):
                return initial_values.new_table(initializer, shape, self._home, arguments)
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            raise ValueError(
                f"The initializer of layer '{self.name}' cannot make {size} rows. Set its "
                f"`{self._initializer_name}` to one that can."
            ) from error

    def fit_earlier_weights(self, weights: Sequence[Array]) -> list[Array]:
        """Fits weights from before a resize to the present size of the table.

        `weights` are those of a model, from this layer's table on. The result replaces the first
        of them, or for a keyed layer the first few. Rows that they lack keep their present values.
        """
        fitted, earlier = np.array(self._table_variable().numpy()), weights[0]
        fitted[: len(earlier)] = earlier[: len(fitted)]
        return [fitted]

    # Writing rows.

    def assign_rows(self, ids: Any, values: Any = None) -> None:
        """Writes some rows of the table, and touches no other. See also `optimizer.reset_rows`.

        With `use_ema` it also replaces their moving average, once the optimizer is built. An
        initializer of your own is called with the shape of just these rows and, if it has an
        attribute `seed`, with a new seed each time.

        Args:
            ids: The rows, as integers of any shape.
            values: A row for each id, or a single row that all ids get. By default, fresh draws
                from the initializer; in a `tf.function`, it must be given.

        Example:

        >>> layer = tso.layers.Embedding(3, 2, "zeros")
        >>> layer.build()
        >>> layer.assign_rows([2], [[1.0, 2.0]])
        >>> print(layer(tf.constant([1, 2])).numpy())
        [[0. 0.]
         [1. 2.]]
        """
        variable = self.plain_table("assign rows of")
        table = keras_private.tf_variable(variable)
        size, width = variable.shape
        given = existing_rows(ids, variable.path, size)
        if values is None:
            ids = rows.distinct(given, size)
            values = initial_values.fresh_rows(self._table_initializer(), table, ids)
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
        table_of(variable).assign_rows(ids, values)


def _check_distinct(ids: Tensor) -> list[tf.Operation]:
    """Raises if an id occurs twice. In a traced function, it returns the ops that will raise."""
    ids, complaint = tf.sort(ids), "has several rows in `values`."
    differs = tf.not_equal(ids[1:], ids[:-1])
    if tf.executing_eagerly() and not tf.reduce_all(differs):
        raise ValueError(f"Id {int(ids[1:][~differs][0])} {complaint}")
    return check_all(differs, ids[1:], "Id", complaint)
