"""Reading and writing what a variable stores, on each of its devices and past any guard."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private, tf_views


def copies(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """The copies of a mirrored variable. Any other variable is its own only copy."""
    if not isinstance(variable, tf.distribute.DistributedValues):
        return (variable,)
    return tuple(variable.values[:1] if tf_private.in_saved_model() else variable.values)


def copy_on(variable: tf.Variable, device: str | None) -> tf.Variable:
    """Returns the copy that lies on the device. For None it returns the whole variable."""
    return next(c for c in copies(variable) if c.device == device) if device else variable


def is_on_gpu(variable: tf.Variable) -> bool:
    return "GPU" in variable.device


def on_device_of(variable: tf.Variable) -> contextlib.AbstractContextManager[Any]:
    """Places ops on the variable's device. A SavedModel is left free to run anywhere."""
    return contextlib.nullcontext() if tf_private.in_saved_model() else tf.device(variable.device)


def read(variable: tf.Variable) -> Tensor:
    """Reads the whole stored value of the first copy."""
    variable = copies(variable)[0]
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    value.set_shape(variable.shape)
    return value


def assign(variable: tf.Variable, value: Tensor) -> None:
    """Gives every copy the same value."""
    for copy in copies(variable):
        with on_device_of(copy):
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)


def move_memory(source: tf.Variable, target: tf.Variable) -> None:
    """Gives the target the source's memory, without a copy. No step may be using either."""
    with on_device_of(target):
        for variable in (source, target):
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
        assign(target, read(source))


def invalidate(variable: tf.Variable) -> None:
    """Frees the variable's memory. The scalar left in its place makes old traces raise."""
    assign(variable, tf.constant(math.nan if variable.dtype.is_floating else -1, variable.dtype))


def renew_handles(variable: tf.Variable) -> list[tf.Variable]:
    """Moves each copy's memory to a new handle. Returns variables for the old, invalid handles."""
    olds = list(map(tf_views.unguarded_alias, copies(variable)))
    for copy, old in zip(copies(variable), olds, strict=True):
        with on_device_of(copy):
            tf_views.renew_handle(copy)
            move_memory(old, copy)
            invalidate(old)
    return olds


def increment(variable: tf.Variable, amount: Tensor) -> None:
    """Adds to every copy, atomically: parameter servers count the steps of many workers."""
    for copy in copies(variable):
        with on_device_of(copy):
            tf.raw_ops.AssignAddVariableOp(resource=copy.handle, value=tf.cast(amount, copy.dtype))
