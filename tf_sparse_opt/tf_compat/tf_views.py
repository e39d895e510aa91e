"""Variables whose value is not simply what they store. It rests on private TensorFlow names."""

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
    """Says what a viewed variable holds. Only ops on its handle get past."""

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        """The rows at `ids`. `stored` gathers them from the variable's own memory."""

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        """The whole value, from the variable's own memory or put together from its `rows`."""

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        """Replaces some distinct rows, at their cost alone."""

    def before_write(self) -> tf.Variable | None:
        """Returns the variable to write to in its place, if any."""

    def after_write(self) -> None: ...


class _View:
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
        return self  # What a write returns must not be a bare second name for the memory.

    def __tf_tracing_type__(self: Any, context: Any) -> Any:
        if tf_private.in_saved_model():
            return self._unviewed.__tf_tracing_type__(self, context)
        context.add_placeholder(_own_number(self), self)
        return _OwnSpec(self.shape, self.dtype, self.trainable, alias_id=_own_number(self))


def _own_number(variable: tf.Variable) -> int:
    """Arguments of a `tf.function` are numbered from 0, so that variables can share a trace."""
    return -1 - variable.handle._id


class _OwnSpec(VariableSpec):
    """The type of an argument whose guard is in the trace, which must therefore serve no other."""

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
    """From now on, traced functions use the variable through the guard."""
    variable._guard = guard
    if not isinstance(variable, _View):
        base: type = type(variable)
        variable.__class__ = _view_class(base)


def guard_of(variable: tf.Variable) -> Guard | None:
    return variable._guard if isinstance(variable, _View) else None


def view_eagerly(variable: tf.Variable) -> None:
    """Eager ops too use a viewed variable through its guard: they bypass a `ResourceVariable`."""
    if isinstance(variable, ResourceVariable):
        if hasattr(variable.handle, "_distributed_container"):
            variable._distributed_container = variable.handle._distributed_container
        variable.__class__ = _view_class(_base_of(variable))


def unguarded_alias(variable: tf.Variable) -> tf.Variable:
    """A second, unguarded name for the variable's memory."""
    return _base_of(variable)(False, variable.shape, variable.dtype, variable.handle)


def decoding(variable: tf.Variable, dtype: tf.DType, reader: Any) -> tf.Variable:
    """A read-only name for the variable, whose reads in that dtype are those of `reader`."""
    name = BaseResourceVariable(False, variable.shape, dtype, variable.handle)
    view(name, reader)
    return name


def renew_handle(variable: tf.Variable) -> None:
    """Gives the variable a handle of the current device that no trace holds, and no value yet."""
    name = variable.name.removesuffix(":0")
    handle = without_value(variable.shape, variable.dtype, name, trainable=False).handle
    if hasattr(variable.handle, "_distributed_container"):
        handle._distributed_container = variable.handle._distributed_container
    variable._handle = handle


def _base_of(variable: tf.Variable) -> type:
    return InPlace if isinstance(variable, InPlace) else BaseResourceVariable


def unmirrored(value: Tensor, name: str, trainable: bool) -> tf.Variable:
    """A variable on the current device, whatever the strategy."""
    return ResourceVariable(value, trainable, name=name)


def without_value(shape: Any, dtype: tf.DType, name: str, trainable: bool) -> tf.Variable:
    """As `unmirrored`, but it has no memory yet. Eager ops too use it through its view."""
    return UninitializedVariable(trainable, name=name, shape=shape, dtype=dtype)
