"""Checks of the keys that users give to a keyed layer, and their conversion to int64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Array, Tensor
from tf_sparse_opt.tf_compat import call_hooks, casts, tf_private

KEY_DTYPES = ("int64", "string")


def check_dtype(dtype: Any, key_dtype: str, layer: str) -> None:
    """Raises unless keys of that dtype suit the `key_dtype` of the layer named `layer`."""
    dtype = tf.as_dtype(dtype)
    if dtype == tf.string if key_dtype == "string" else dtype.is_integer:
        return
    hint = ""
    if dtype.is_floating:
        hint = (
            " A float cannot hold every key, and Keras makes floats of a model's inputs unless it "
            f'begins with `keras.Input(shape, dtype="{key_dtype}")`. To export a subclassed '
            "model, pass an `input_signature`."
        )
    elif dtype == tf.string:
        hint = ' For strings, give the layer `key_dtype="string"`.'
    kind = "strings" if key_dtype == "string" else "integers"
    raise TypeError(f"The keys of layer '{layer}' must be {kind}. Received: {dtype.name}.{hint}")


def checked(keys: Any, key_dtype: str, layer: str) -> Any:
    """Returns the keys as a dense, ragged or sparse tensor. Raises unless they suit `key_dtype`."""
    if not any(map(tf.is_tensor, tf.nest.flatten(keys))):
        keys = _as_array(keys, key_dtype, layer)
    if not isinstance(keys, tf.RaggedTensor | tf.SparseTensor):
        keys = tf.convert_to_tensor(keys)
        # To build a subclassed model that it loads, Keras traces it on floats, in a dry run.
        if keys.dtype.is_floating and tf_private.in_dry_run():
            keys = tf.zeros_like(keys, key_dtype)
    check_dtype(keys.dtype, key_dtype, layer)
    return keys


def check_source(keys: Any, layer: str) -> None:
    """Raises if traced keys came through a cast that may have made distinct ones equal."""
    while isinstance(keys, tf.RaggedTensor | tf.SparseTensor):
        keys = keys.values
    if (cast := casts.lossy_cast(keys)) is None:
        return
    source, target = cast
    remedy = 'Give `keras.Input` the dtype "int64", and keep that dtype up to the layer.'
    if source.is_floating:
        remedy = (
            "A float cannot hold every key, and Keras turns float64 into float32. Read the keys as "
            "int64, and pass them in an array of their own, apart from any floats, to a "
            '`keras.Input` of dtype "int64".'
        )
    message = (
        f"The keys of layer '{layer}' were cast from {source.name} to {target.name}, so distinct "
        f"ones may have become one. {remedy}"
    )
    if not tf_private.in_step():  # A call hook might never run, as in a trace for an export.
        raise TypeError(message)
    call_hooks.refuse(TypeError, message)


def _as_array(keys: Any, key_dtype: str, layer: str) -> Array | Tensor:
    """Converts Python or NumPy keys to an array or a tensor, without changing any.

    Left to itself, NumPy would make floats of large numbers that stand beside negative ones, and
    strings of numbers that stand beside strings.
    """
    if hasattr(keys, "dtype") and np.asarray(keys).dtype != object:
        return np.asarray(keys)
    array = np.array(keys, object)
    kinds = (str, bytes) if key_dtype == "string" else (int, np.integer)
    for key in array.flat:
        if not isinstance(key, kinds) or isinstance(key, bool):
            if isinstance(key, str | bytes | float | int | np.generic):
                check_dtype(tf.constant(key).dtype, key_dtype, layer)
            raise TypeError(
                f"Layer '{layer}' cannot take {key!r} for a key. Lists of different lengths must "
                "be padded, or made a `tf.RaggedTensor`."
            )
        if key_dtype == "int64" and not -(2**63) <= int(key) < 2**64:
            raise ValueError(f"The keys of layer '{layer}' must fit 64 bits. Received: {key!r}")
    if key_dtype == "string":
        return tf.constant(array, tf.string)
    bits = np.array([int(key) % 2**64 for key in array.flat], np.uint64)
    return bits.view(np.int64).reshape(array.shape)


def as_int64(keys: Tensor) -> Tensor:
    """The keys as an int64 vector. A string becomes its fingerprint; a uint64 keeps its bits."""
    keys = tf.reshape(keys, [-1])
    if keys.dtype == tf.string:
        return tf.reshape(tf.bitcast(tf.fingerprint(keys, "farmhash64"), tf.int64), [-1])
    return tf.cast(keys, tf.int64)


def map_keys(function: Callable[[Tensor], Tensor], keys: Any) -> Any:
    """Applies `function`, which maps an int64 vector element by element, to keys of any shape.

    The result has the shape of the keys, and is ragged or sparse if they are.
    """
    if isinstance(keys, tf.RaggedTensor):
        return keys.with_flat_values(map_keys(function, keys.flat_values))
    if isinstance(keys, tf.SparseTensor):
        mapped = keys.with_values(map_keys(function, keys.values))
        mapped.set_shape(keys.shape)
        return mapped
    mapped = tf.reshape(function(as_int64(keys)), tf.shape(keys))
    mapped.set_shape(keys.shape)
    return mapped
