"""A model's weights as a server stores, reads and updates them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Array, Number, Tensor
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

    def __init__(self, live: tf.Variable) -> None:
        #: The variable of the live model whose values are served.
        self.live = live
        self.shape, self.dtype = tuple(live.shape), live.dtype
        #: Whether an update sends some rows with their ids. Otherwise it sends the whole weight.
        self.has_ids = is_tracked(live)
        #: The variables that have an entry for each row, and those that have none.
        self.arrays = {"values": _blank(self.shape, self.dtype)}
        self.scalars: dict[str, tf.Variable] = {}
        #: What the model reads in the place of `live`.
        self.stand_in = self.arrays["values"]

    def variables(self) -> dict[str, tf.Variable]:
        return self.arrays | self.scalars

    def encode(self, values: Tensor, factor: float) -> dict[str, Tensor]:
        """The entries of `arrays` for some rows."""
        return {"values": values}

    def decode(self, arrays: Mapping[str, Tensor], factor: Number) -> Tensor:
        """The rows that a server reads from some entries of `arrays`."""
        return arrays["values"]

    def rounded(self, values: Tensor) -> Tensor:
        """What a server would read for some rows that it has just been sent."""
        return values

    def chunks(self, name: str, change: Change) -> Iterable[Tensor | Array]:
        if name == "ids":
            return [np.arange(self.shape[0], dtype=np.int64) if change.ids is None else change.ids]
        if name == FACTOR:
            return [np.array(change.factor, np.float64)]
        return (self.encode(values, change.factor)[name] for values in change.values(self.live))

    def fill(self) -> None:
        for variable in self.scalars.values():
            assign(variable, tf.ones([], variable.dtype))
        for name, variable in self.arrays.items():
            chunks = self.chunks(name, Change())
            if not self.has_ids:
                assign(variable, next(iter(chunks)))
                continue
            assign(variable, tf.zeros(variable.shape, variable.dtype))
            for (_, ids), values in zip(rows.in_parts(self.shape), chunks, strict=True):
                rows.write(variable, ids, values)
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)

    def free(self) -> None:
        for variable in self.variables().values():
            tf.raw_ops.DestroyResourceOp(resource=variable.handle)

    def specs(self, change: Change | None = None) -> dict[str, tf.TensorSpec]:
        """Its entries in an update. A length of None is the number of ids."""
        count = change.shape(self.live)[0] if change is not None and self.has_ids else None
        specs = {name: tf.TensorSpec([], v.dtype) for name, v in self.scalars.items()}
        for name, variable in self.arrays.items():
            shape = [count, *variable.shape[1:]] if self.has_ids else variable.shape
            specs[name] = tf.TensorSpec(shape, _sent_dtype(variable.dtype))
        return specs | ({"ids": tf.TensorSpec([count], tf.int64)} if self.has_ids else {})

    def fits(self, entries: Mapping[str, Tensor]) -> Tensor:
        """Whether `update` can write all of them, which may have any shape."""
        ids, fits = entries.get("ids"), []
        for name, spec in self.specs().items():
            shape = [tf.size(ids, tf.int64) if n is None else n for n in spec.shape]
            fits.append(has_shape(entries[name], shape))
            if len(shape) > 1:  # In JSON, an array of no rows is `[]`, whatever its width.
                fits[-1] |= tf.equal(shape[0], 0) & has_shape(entries[name], [0])
        if ids is not None:
            fits.append(tf.reduce_all((ids >= 0) & (ids < tf.constant(self.shape[0], tf.int64))))
        return tf.reduce_all(fits)

    def update(self, entries: Mapping[str, Tensor]) -> list[tf.Operation]:
        """Returns its writes. If they are cut short, they can be run again.

        Every entry is reshaped. Otherwise Grappler would infer its shape from the variable, and
        then take the checks of `fits` for true.
        """
        writes = []
        for name, variable in self.variables().items():
            values, handle = entries[name], variable.handle
            if values.dtype != variable.dtype:
                values = tf.bitcast(values, variable.dtype)
            if not self.has_ids or name in self.scalars:
                values = tf.reshape(values, variable.shape)
                writes.append(tf.raw_ops.AssignVariableOp(resource=handle, value=values))
                continue
            ids = tf.reshape(entries["ids"], [-1])
            values = tf.reshape(values, [-1, *variable.shape[1:]])
            write = tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=ids, updates=values)
            with tf.control_dependencies([write]):  # Or each dense read would copy the variable.
                writes.append(tf.raw_ops.DisableCopyOnRead(resource=handle))
        return writes


class Scaled(Plain):
    """A table whose rows are `values * scales * factor`, so that weight decay writes no row."""

    def __init__(self, live: tf.Variable, is_quantized: bool) -> None:
        super().__init__(live)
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

    def decode(self, arrays: Mapping[str, Tensor], factor: Number) -> Tensor:
        scales = arrays["scales"] * tf.cast(factor, self._wide)
        return tf.cast(tf.cast(arrays["values"], self._wide) * scales, self.dtype)

    def rounded(self, values: Tensor) -> Tensor:
        return self.decode(self.encode(values, 1.0), 1.0) if self.is_quantized else values

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        arrays = {name: variable.sparse_read(ids) for name, variable in self.arrays.items()}
        return self.decode(arrays, read(self.scalars[FACTOR]))

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        self.is_read_whole = True
        arrays = {name: read(variable) for name, variable in self.arrays.items()}
        return self.decode(arrays, read(self.scalars[FACTOR]))


class Decaying(Plain):
    """A table that each request reads whole. An update applies its factor, once for all of them."""

    def __init__(self, live: tf.Variable) -> None:
        super().__init__(live)
        self.scalars = {FACTOR: _blank((), tf.float64)}

    def update(self, entries: Mapping[str, Tensor]) -> list[tf.Operation]:
        held = read(self.scalars[FACTOR])
        ratio = tf.cast(tf.reshape(entries[FACTOR], []) / held, self.dtype)
        values = read(self.stand_in) * ratio
        # It keeps the factor that it has really applied, or the ratios' roundings would add up.
        with tf.control_dependencies([self.stand_in.assign(values, read_value=False)]):
            return super().update({**entries, FACTOR: held * tf.cast(ratio, tf.float64)})


def has_shape(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """It compares the ranks too, where `tf.equal` of two shapes would broadcast one of them."""
    wanted = [*shape, -1]
    given = tf.concat([tf.shape(tensor, tf.int64), [-1] * len(wanted)], 0)
    return tf.reduce_all(tf.equal(tf.slice(given, [0], [len(wanted)]), wanted))


def _sent_dtype(dtype: tf.DType) -> tf.DType:
    """TensorFlow Serving reads no other 16-bit type from JSON than int16, so that has the bits."""
    return tf.int16 if dtype.size == 2 else stored_dtype(dtype)


def _blank(shape: tuple[int, ...], dtype: tf.DType) -> tf.Variable:
    with tf.device(HOST):
        return tf_views.without_value(shape, dtype, "weight", trainable=False)
