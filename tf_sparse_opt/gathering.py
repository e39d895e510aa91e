"""`gather` and `pool`: lookups in the variables of TensorFlow and of either Keras."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_sparse_opt._keras_version import HAS_KERAS_3
from tf_sparse_opt.storage.parameter import compute_dtype_of
from tf_sparse_opt.tables.lookup import lookup, source_of
from tf_sparse_opt.tables.pooling import Pooler
from tf_sparse_opt.tables.stores.protocol import UNPREPARED, Preparation
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private

if HAS_KERAS_3:
    import keras

    from tf_sparse_opt.keras3 import private as keras_private
    from tf_sparse_opt.keras3.private import note_shape_inference
    from tf_sparse_opt.keras3.variables import track


@tf.autograph.experimental.do_not_convert
def gather(variable: Any, indices: Any, axis: int = 0) -> Any:
    """Like `tf.gather`, but never reads, copies or casts the rest of the variable.

    Along axis 0 its gradient is `tf.IndexedSlices`. Along another axis the gradient with respect
    to the variable is dense; to avoid that, see `ColumnSlices`. Inside a mixed-precision layer
    the result has the layer's compute dtype, as a read of the variable would.

    Jacobians and higher derivatives work as with `tf.gather`. Forward mode and `tf.vectorized_map`
    work too, but read the whole variable.

    Args:
        variable: A Keras or TensorFlow variable, which may be mirrored or partitioned.
        indices: Integers of any shape. With axis 0, also a ragged or sparse tensor.
        axis: The axis that the indices refer to.

    Raises:
        tf.errors.InvalidArgumentError: If an index is negative or too large. XLA cannot raise,
            so there such an index gives NaN. In a step of a model, or under a gradient tape, the
            error then comes within 16 calls.

    Example:

    >>> table = tf.Variable([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
    >>> print(tso.gather(table, [2, 0]).numpy())
    [[4. 5.]
     [0. 1.]]
    """
    table, name, dtype = _resolved(variable, axis)
    return tf.cast(lookup(table, indices, axis, name), dtype)


@tf.autograph.experimental.do_not_convert
def gather_prepared(variable: Any, ids: Any, preparation: Preparation) -> Any:
    """Like `gather` along axis 0, for a layer that prepares its lookups."""
    table, name, dtype = _resolved(variable, 0)
    return tf.cast(lookup(table, ids, 0, name, preparation), dtype)


@tf.autograph.experimental.do_not_convert
def pool(
    variable: Any,
    ids: Any,
    weights: Any,
    combiner: str,
    mask_zero: bool,
    preparation: Preparation = UNPREPARED,
) -> Any:
    """Returns one row for each bag of ids, in at least 32 bits. See `EmbeddingBag`."""
    table, name, _ = _resolved(variable, 0)
    source = source_of(table)
    rows = functools.partial(source.pool, name=name)
    if isinstance(source, Table):
        rows = functools.partial(source.pool, name=name, preparation=preparation)
    return Pooler(rows, name, compute_dtype_of(table.dtype), combiner, mask_zero)(ids, weights)


def _resolved(variable: Any, axis: int) -> tuple[Any, str, Any]:
    """Returns the TensorFlow variable or tensor to read, its name, and the dtype of the result."""
    if HAS_KERAS_3:
        note_shape_inference()
    if HAS_KERAS_3 and isinstance(variable, keras.Variable):
        inner = keras_private.tf_variable(variable)
        if isinstance(stand_in := keras_private.stateless_value(variable), tf.Variable):
            return stand_in, variable.path, variable.dtype
        if inner is None or stand_in is not None:
            return tf.convert_to_tensor(variable.value), variable.path, variable.dtype
        if axis in (0, -len(variable.shape)):
            track(variable)
        return inner, variable.path, variable.dtype
    if not (isinstance(variable, tf.Variable) or tf_private.is_sharded(variable)):
        raise TypeError(
            "`variable` must be a Keras or TensorFlow variable; for a tensor, use `tf.gather`. "
            f"Received: {type(variable).__name__}"
        )
    return variable, variable.name.removesuffix(":0"), tf_private.read_dtype(variable)
