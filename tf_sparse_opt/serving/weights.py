"""A model's weights as a server stores, reads and updates them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.files.npz import stored_dtype
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import COMPUTE_DTYPES
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tables.changes import Change, is_tracked
from tf_sparse_opt.tf_compat import tf_views

#: The name of the entry of an update that holds the product of all factors since the export.
FACTOR = "factor"


class Plain:
    """A weight that is stored as it is. Its variables have memory only while they are saved."""

    def __init__(self, source: tf.Variable) -> None:
        self.shape, self.dtype = tuple(source.shape), source.dtype
        self.has_ids = is_tracked(source)
        #: The variables that have an entry for each row, and those that have none.
        self.arrays = {"values": _blank(self.shape, self.dtype)}
        self.scalars: dict[str, tf.Variable] = {}
        #: What the model reads in the place of `source`.
        self.stand_in = self.arrays["values"]

    def variables(self) -> list[tf.Variable]:
        return [*self.arrays.values(), *self.scalars.values()]

    def encode(self, values: Tensor, factor: float) -> dict[str, Tensor]:
        """The entries of `arrays` for some rows."""
        return {"values": values}

    def encoded(self, name: str, source: Any, change: Change, factor: float) -> Iterator[Tensor]:
        return (self.encode(values, factor)[name] for values in change.values(source))

    def fill(self, source: tf.Variable) -> None:
        for variable in self.scalars.values():
            assign(variable, tf.ones([], variable.dtype))
        for name, variable in self.arrays.items():
            parts = self.encoded(name, source, Change(), 1.0)
            if not self.has_ids:
                assign(variable, next(parts))
                continue
            assign(variable, tf.zeros(variable.shape, variable.dtype))
            for (_, ids), values in zip(rows.in_parts(self.shape), parts, strict=True):
                rows.write(variable, ids, values)
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)

    def empty(self) -> None:
        for variable in self.variables():
            tf.raw_ops.DestroyResourceOp(resource=variable.handle)

    def specs(self) -> dict[str, tf.TensorSpec]:
        """Its entries in an update."""
        specs = {name: tf.TensorSpec([], v.dtype) for name, v in self.scalars.items()}
        for name, variable in self.arrays.items():
            shape = [None, *variable.shape[1:]] if self.has_ids else variable.shape
            specs[name] = tf.TensorSpec(shape, stored_dtype(variable.dtype))
        return specs | ({"ids": tf.TensorSpec([None], tf.int64)} if self.has_ids else {})

    def fits(self, entries: Mapping[str, Tensor]) -> Tensor:
        """Whether `update` can write all of them. A signature does not check shapes."""
        ids, fits = entries.get("ids"), []
        for name, variable in (self.arrays | self.scalars).items():
            shape = tf.constant(variable.shape.as_list(), tf.int64)
            if ids is not None and name in self.arrays:
                shape = tf.concat([tf.raw_ops.Shape(input=ids, out_type=tf.int64), shape[1:]], 0)
            given = tf.raw_ops.Shape(input=entries[name], out_type=tf.int64)
            fits.append(tf.reduce_all(tf.equal(given, shape)))
        if ids is not None:
            fits.append(tf.reduce_all((ids >= 0) & (ids < tf.constant(self.shape[0], tf.int64))))
        return tf.reduce_all(fits)

    def update(self, entries: Mapping[str, Tensor]) -> list[tf.Operation]:
        """Returns its writes. If they are cut short, they can be run again."""
        writes = []
        for name, variable in (self.arrays | self.scalars).items():
            values, handle = entries[name], variable.handle
            if values.dtype != variable.dtype:
                values = tf.bitcast(values, variable.dtype)
            if not self.has_ids or name in self.scalars:
                writes.append(tf.raw_ops.AssignVariableOp(resource=handle, value=values))
                continue
            ids = entries["ids"]
            write = tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=ids, updates=values)
            with tf.control_dependencies([write]):  # Or each dense read would copy the variable.
                writes.append(tf.raw_ops.DisableCopyOnRead(resource=handle))
        return writes


class Scaled(Plain):
    """A table whose rows are `values * scales * factor`, so that weight decay writes no row."""

    def __init__(self, source: tf.Variable, is_quantized: bool) -> None:
        super().__init__(source)
        self.is_quantized, self._wide = is_quantized, COMPUTE_DTYPES[self.dtype]
        self.arrays = {
            "values": _blank(self.shape, tf.int8 if is_quantized else self.dtype),
            "scales": _blank((self.shape[0], *[1] * (len(self.shape) - 1)), self._wide),
        }
        self.scalars = {FACTOR: _blank((), tf.float64)}
        #: Whether a function has been traced that reads all rows at once.
        self.is_read_whole = False
        self.stand_in = tf_views.decoding(self.arrays["values"], self.dtype, self)

    def encode(self, values: Tensor, factor: float) -> dict[str, Tensor]:
        scales = tf.ones([len(values), *self.arrays["scales"].shape[1:]], self._wide)
        if self.is_quantized:
            values = tf.cast(values, self._wide)
            scales = tf.reduce_max(tf.abs(values), range(1, len(self.shape)), keepdims=True) / 127
            values = tf.cast(tf.round(tf.math.divide_no_nan(values, scales)), tf.int8)
        return {"values": values, "scales": scales / factor}

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        return self._decoded(*(variable.sparse_read(ids) for variable in self.arrays.values()))

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        self.is_read_whole = True
        return self._decoded(*map(read, self.arrays.values()))

    def _decoded(self, values: Tensor, scales: Tensor) -> Tensor:
        scales *= tf.cast(read(self.scalars[FACTOR]), self._wide)
        return tf.cast(tf.cast(values, self._wide) * scales, self.dtype)


class Decaying(Plain):
    """A table that each request reads whole. An update applies its factor, once for all of them."""

    def __init__(self, source: tf.Variable) -> None:
        super().__init__(source)
        self.scalars = {FACTOR: _blank((), tf.float64)}

    def update(self, entries: Mapping[str, Tensor]) -> list[tf.Operation]:
        ratio = entries[FACTOR] / read(self.scalars[FACTOR])
        values = read(self.stand_in) * tf.cast(ratio, self.dtype)
        with tf.control_dependencies([self.stand_in.assign(values, read_value=False)]):
            return super().update(entries)


def _blank(shape: tuple[int, ...], dtype: tf.DType) -> tf.Variable:
    return tf_views.without_value(shape, dtype, "weight", trainable=False)
