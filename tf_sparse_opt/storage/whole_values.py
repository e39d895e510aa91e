"""Reading and writing all of a table or slot that may fill its device.

A second value of that size would not fit there. So whole values are put together and taken apart on
the host, and the device holds one chunk at a time.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Array, Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.variables import copies, on_device_of
from tf_sparse_opt.tf_compat import saved_values, tf_private, tf_views


def may_fill_device(variable: tf.Variable) -> bool:
    """Whether it is a large variable of floats, with a copy that is not on the host."""
    if not (variable.dtype.is_floating and variable.dtype.size > 1):
        return False
    each = copies(variable)
    is_plain = all(tf_views.guard_of(copy) or tf_views.can_view(copy) for copy in each)
    is_away = is_plain and not all(copy.device.endswith(HOST) for copy in each)
    return is_away and rows.is_large(variable.shape)


def move_in_chunks(variable: tf.Variable) -> None:
    """Makes checkpoints, `numpy` and `assign` work in chunks, if the variable is that large."""
    if may_fill_device(variable):
        # An export saves a single copy of a mirrored variable, so each copy is redirected too.
        for each in (variable, *copies(variable)):
            _redirect(each)


def _redirect(variable: tf.Variable) -> None:
    found: Any = weakref.ref(variable)  # A cycle would keep the variable's memory for longer.
    variable.numpy = lambda: _to_numpy(found())
    variable.assign = lambda value, *args, **kwargs: _assign(found(), value, *args, **kwargs)
    saved_values.redirect(variable, _to_tensor, _write)


def _to_numpy(variable: tf.Variable) -> Array:
    if not tf.executing_eagerly():
        return type(variable).numpy(variable)  # Raises TensorFlow's own error.
    whole = np.empty(variable.shape, variable.dtype.as_numpy_dtype)
    _read_in_chunks(variable, lambda part, _, values: np.copyto(whole[part], values.numpy()))
    return whole


def _to_tensor(variable: tf.Variable) -> Tensor:
    """Returns the value on the host. Converting `_to_numpy`'s array would triple its memory."""
    with tf.device(HOST):
        if not tf.executing_eagerly():
            return _joined_in_loop(variable)
        whole = tf_views.unmirrored(tf.zeros(variable.shape, variable.dtype), "whole", False)
        _read_in_chunks(variable, lambda _, ids, values: rows.write(whole, ids, values))
        return whole.read_value_no_copy()


def _read_in_chunks(variable: tf.Variable, take: Callable[[slice, Tensor, Tensor], None]) -> None:
    """Eagerly calls `take` with the slice, the ids and the values of each chunk."""
    with on_device_of(first := copies(variable)[0]):
        for chunk, ids in rows.in_chunks(variable.shape):
            take(chunk, ids, rows.read(first, ids))
    _end_use_by_rows(first)


def _joined_in_loop(variable: tf.Variable) -> Tensor:
    """In a traced function, puts the value together from chunks, on the current device."""
    first, parts = copies(variable)[0], list(rows.chunks(variable.shape))

    def add_part(number: Tensor, found: tf.TensorArray) -> tuple[Tensor, tf.TensorArray]:
        start = tf.cast(number, tf.int64) * parts[0].stop
        ids = tf.range(start, tf.minimum(start + parts[0].stop, parts[-1].stop))
        with on_device_of(first):
            values = rows.read(first, ids)
        return number + 1, found.write(number, values)

    shape = [None, *variable.shape[1:]]
    found = tf.TensorArray(variable.dtype, len(parts), element_shape=shape, infer_shape=False)
    _, found = tf.while_loop(
        lambda number, _: number < len(parts), add_part, (0, found), parallel_iterations=1
    )
    return tf.ensure_shape(found.concat(), variable.shape)


def _assign(
    variable: tf.Variable,
    value: Any,
    use_locking: Any = None,
    name: str | None = None,
    read_value: bool = True,
) -> Any:
    """Replaces `Variable.assign`. It writes in chunks if all copies get a value from the host."""
    is_for_all = tf.executing_eagerly() and tf_private.local_replica() is None
    is_on_host = isinstance(value, np.ndarray) or (
        isinstance(value, tf.Tensor) and value.device.endswith(HOST)
    )
    if not (is_for_all and is_on_host and variable.shape == value.shape):
        return type(variable).assign(variable, value, use_locking, name, read_value)
    _write(variable, value)
    return variable if read_value else None


def _write(variable: tf.Variable, value: Any) -> Any:
    """Gives every copy the value. An eager call writes it in chunks."""
    each = copies(variable)
    if not tf.executing_eagerly():
        return tf.group([type(copy).assign(copy, value, read_value=False) for copy in each])
    for guard in filter(None, map(tf_views.guard_of, each)):
        guard.before_write()
    with tf.device(HOST):
        value = tf.convert_to_tensor(value, variable.dtype)
        for chunk, ids in rows.in_chunks(variable.shape):
            rows.write(variable, ids, value[chunk])
    for copy in each:
        _end_use_by_rows(copy)
    return None


def _end_use_by_rows(copy: tf.Variable) -> None:
    """Ends TensorFlow's sparse mode, in which each dense read would copy the variable."""
    with on_device_of(copy):
        tf.raw_ops.DisableCopyOnRead(resource=copy.handle)
