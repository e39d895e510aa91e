"""Optimizer state that has an int64 for each row, of which a step reads and writes a few.

To scatter integers on a GPU, TensorFlow copies the whole vector to the host and back. So on a GPU
the step works on a *twin*: a second variable with the same numbers as float64. To files and to
everyone else, the variable still holds integers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import variables
from tf_sparse_opt.storage.parameter import StateSpec
from tf_sparse_opt.storage.regions import WHOLE, Region
from tf_sparse_opt.storage.shards import parts_of
from tf_sparse_opt.tf_compat import tf_private, tf_views
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable


def adopt(variable: tf.Variable, spec: StateSpec) -> None:
    """Gives a new state variable a twin if it needs one. Front ends call this for each variable."""
    stores = (copy for part in parts_of(variable) for copy in variables.copies(part))
    for copy in stores if spec.scattered_integers else ():
        needs_twin = variables.is_on_gpu(copy) and copy.shape[0] > 0
        if needs_twin and tf_views.can_view(copy) and not tf_views.guard_of(copy):
            with tf.init_scope(), tf.device(copy.device):
                tf_views.view(copy, _Twin(copy))
                tf_views.view_eagerly(copy)


def read(variable: tf.Variable, region: Region) -> Tensor:
    twin = _twin_of(variable)
    return region.read(variable) if twin is None else twin.read(region)


def write(variable: tf.Variable, region: Region, values: Tensor) -> None:
    if (twin := _twin_of(variable)) is None:
        region.write(variable, values)
    else:
        region.write(twin.floats, tf.cast(values, tf.float64))


def _twin_of(variable: tf.Variable) -> _Twin | None:
    """Returns the guard that holds the variable's numbers as float64, or None if it has none.

    It also returns None while a function is traced for a SavedModel, which uses the integers.
    """
    guard = None if tf_private.in_saved_model() else tf_views.guard_of(variable)
    return guard if isinstance(guard, _Twin) else None


class _Twin:
    """The guard of an integer variable, which keeps its current values in a float64 variable."""

    def __init__(self, variable: tf.Variable) -> None:
        self._integers = tf_views.unguarded_alias(variable)
        self.floats = PrivateVariable(tf.zeros([1], tf.float64), "twin")
        self.after_write()

    def read(self, region: Region) -> Tensor:
        values = tf.cast(region.read(self.floats), tf.int64)
        if region is WHOLE:
            values.set_shape(self._integers.shape)
        return values

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        return stored(ids) if tf_private.in_saved_model() else self.read(Region(0, ids))

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        return stored() if tf_private.in_saved_model() else self.read(WHOLE)

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        Region(0, ids).write(self.floats, tf.cast(values, tf.float64))

    def before_write(self) -> None:
        if not tf_private.in_saved_model():
            variables.assign(self._integers, self.read(WHOLE))

    def after_write(self) -> None:
        if not tf_private.in_saved_model():
            variables.assign(self.floats, tf.cast(variables.read(self._integers), tf.float64))
