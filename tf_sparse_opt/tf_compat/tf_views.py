"""Views: variables whose reads and writes go through a guard. It rests on private names.

A variable becomes a view by a change of its class. Other variables, and TensorFlow itself, stay as
they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import (
    BaseResourceVariable,
    ResourceVariable,
    UninitializedVariable,
    VariableSpec,
    variable_accessed,
)

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.host_variables import HostVariable, InPlace

_WRITES = ("assign", "scatter_", "batch_scatter_", "_strided_slice_assign", "_restore_from_tensors")


class Guard(Protocol):
    """Carries out the reads and writes of a view. Only raw ops on the handle get past it."""

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        """Returns the rows at `ids`. `stored` gathers rows from the variable's own memory."""

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the whole value. `stored` reads the raw memory; `rows` reads through the view."""

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        """Replaces some distinct rows, at a cost that follows their number."""

    def before_write(self) -> tf.Variable | None:
        """Prepares for any other write. It may return another variable to write to instead."""

    def after_write(self) -> None:
        """Is called after the write for which `before_write` prepared."""


class _View:
    """The first base class of a view, which sends TensorFlow's reads to the guard."""

    _guard: Guard
    _unviewed: Any

    def sparse_read(self, indices: Any, name: str | None = None) -> Tensor:
        variable_accessed(self)
        return self._guard.rows(lambda ids: self._unviewed.sparse_read(self, ids, name), indices)

    def gather_nd(self, indices: Any, name: str | None = None) -> Tensor:
        return tf.gather_nd(self._read_variable_op(), indices, name=name)

    def _read_variable_op(self, no_copy: bool = False) -> Tensor:
        stored = functools.partial(self._unviewed._read_variable_op, self, no_copy)
        return self._guard.dense(stored, self.sparse_read)

    def _lazy_read(self, op: Any) -> Any:
        # TensorFlow would return an alias of the memory that has no guard.
        return self

    def __tf_tracing_type__(self: Any, context: Any) -> Any:
        if tf_private.in_saved_model():
            return self._unviewed.__tf_tracing_type__(self, context)
        context.add_placeholder(_own_number(self), self)
        return _OwnSpec(self.shape, self.dtype, self.trainable, alias_id=_own_number(self))


def _own_number(variable: tf.Variable) -> int:
    """A number that identifies the view as an argument of a `tf.function`.

    It is negative, because TensorFlow numbers other arguments from 0, so that they can share a
    trace.
    """
    return -1 - variable.handle._id


class _OwnSpec(VariableSpec):
    """The type of a view as an argument. Its trace holds its guard, and so serves no other."""

    def to_tensors(self, value: tf.Variable) -> list[Tensor]:
        if _own_number(value) != self.alias_id:
            raise ValueError(
                "This concrete function was traced for a table of tf_sparse_opt or for its state, "
                "and cannot take another variable. Call the `tf.function` itself."
            )
        return super().to_tensors(value)


def _guarded_write(name: str) -> Callable[..., Any]:
    def write(self: _View, *args: Any, **kwargs: Any) -> Any:
        other = self._guard.before_write()
        result = getattr(self._unviewed, name)(self if other is None else other, *args, **kwargs)
        self._guard.after_write()
        return self if isinstance(result, tf.Variable) else result

    return write


@functools.cache
def _view_class(base: type) -> type:
    writes = {name: _guarded_write(name) for name in dir(base) if name.startswith(_WRITES)}
    members = {"_unviewed": base, "__module__": __name__, **writes}
    return type(base)(base.__name__, (_View, base), members)


def can_view(variable: Any) -> bool:
    """Whether it is an ordinary variable of TensorFlow 2, and not one of a parameter server."""
    is_plain = type(variable) in (ResourceVariable, HostVariable)
    is_plain |= isinstance(variable, UninitializedVariable)
    return is_plain and not variable._in_graph_mode and "/job:ps" not in variable.device


def view(variable: tf.Variable, guard: Guard) -> None:
    """Makes the variable a view. From now on, traced functions use it through the guard."""
    variable._guard = guard
    if not isinstance(variable, _View):
        base: type = type(variable)
        variable.__class__ = _view_class(base)


def guard_of(variable: tf.Variable) -> Guard | None:
    return variable._guard if isinstance(variable, _View) else None


def unguarded_sparse_read(variable: tf.Variable, ids: Tensor) -> Tensor:
    """TensorFlow's own `sparse_read` of the variable, which goes past any guard."""
    if isinstance(variable, _View):
        return variable._unviewed.sparse_read(variable, ids)
    return variable.sparse_read(ids)


def view_eagerly(variable: tf.Variable) -> None:
    """Makes eager ops use a view through its guard too. They bypass any `ResourceVariable`."""
    if isinstance(variable, ResourceVariable):
        if hasattr(variable.handle, "_distributed_container"):
            variable._distributed_container = variable.handle._distributed_container
        variable.__class__ = _view_class(_base_of(variable))


def unguarded_alias(variable: tf.Variable) -> tf.Variable:
    """Returns a second variable with the same memory, and no guard."""
    return _base_of(variable)(False, variable.shape, variable.dtype, variable.handle)


def decoding(variable: tf.Variable, dtype: tf.DType, reader: Any) -> tf.Variable:
    """Returns a read-only alias of the variable in another dtype, whose guard is `reader`."""
    name = BaseResourceVariable(False, variable.shape, dtype, variable.handle)
    view(name, reader)
    return name


def renew_handle(variable: tf.Variable) -> None:
    """Gives the variable a new handle on the current device, which has no value yet."""
    name = variable.name.removesuffix(":0")
    handle = without_value(variable.shape, variable.dtype, name, trainable=False).handle
    if hasattr(variable.handle, "_distributed_container"):
        handle._distributed_container = variable.handle._distributed_container
    variable._handle = handle


def _base_of(variable: tf.Variable) -> type:
    return InPlace if isinstance(variable, InPlace) else BaseResourceVariable


def unmirrored(value: Tensor, name: str, trainable: bool) -> tf.Variable:
    """Creates an ordinary variable on the current device, whatever the strategy."""
    return ResourceVariable(value, trainable, name=name)


def without_value(shape: Any, dtype: tf.DType, name: str, trainable: bool) -> tf.Variable:
    """Creates an unmirrored variable that has no memory yet. Eager ops do not bypass its view."""
    return UninitializedVariable(trainable, name=name, shape=shape, dtype=dtype)
