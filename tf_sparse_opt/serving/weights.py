"""How a server stores, reads and updates each weight of a model.

Each class is one *served form* of a weight. The names of the classes are part of an export's
digest, so renaming one makes every publisher write a new export.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Array, Number, Tensor
from tf_sparse_opt.files.npz import stored_dtype
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import compute_dtype_of
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tables.changes import Change, is_tracked
from tf_sparse_opt.tf_compat import tf_views

#: The name of a table's factor: the product of all its weight decay since the export.
FACTOR = "factor"


class Plain:
    """A weight that a server stores unchanged. It is also the base of the other served forms.

    The variables that it creates go into the export. They have memory only between `fill` and
    `free`, so a model can be traced with them without a second set of weights.
    """

    def __init__(self, live: tf.Variable) -> None:
        #: The variable of the live model whose values are served.
        self.live = live
        self.shape, self.dtype = tuple(live.shape), live.dtype
        #: Whether an update sends some rows with their ids. Otherwise it sends the whole weight.
        self.has_ids = is_tracked(live)
        #: The variables that a server stores, by name: `arrays` have an entry for each row of the
        #: weight, and `scalars` hold one number.
        self.arrays = {"values": _blank(self.shape, self.dtype)}
        self.scalars: dict[str, tf.Variable] = {}
        #: The variable that the traced model reads in place of `live`.
        self.stand_in = self.arrays["values"]

    def variables(self) -> dict[str, tf.Variable]:
        return self.arrays | self.scalars

    def encode(self, values: Tensor, factor: float) -> dict[str, Tensor]:
        """Returns what each of `arrays` stores for some rows, when the table has this factor."""
        return {"values": values}

    def decode(self, arrays: Mapping[str, Tensor], factor: Number) -> Tensor:
        """Returns the rows that a server computes from some rows of `arrays` and the factor."""
        return arrays["values"]

    def rounded(self, values: Tensor) -> Tensor:
        """Returns some rows as a server would read them right after they were sent to it."""
        return values

    def chunks(self, name: str, change: Change) -> Iterable[Tensor | Array]:
        """Returns, in chunks, the array `name` of an update that sends the rows of `change`."""
        if name == "ids":
            return [np.arange(self.shape[0], dtype=np.int64) if change.ids is None else change.ids]
        if name == FACTOR:
            return [np.array(change.factor, np.float64)]
        return (self.encode(values, change.factor)[name] for values in change.values(self.live))

    def fill(self) -> None:
        """Gives the served variables memory and the current values of the live weight."""
        for variable in self.scalars.values():
            assign(variable, tf.ones([], variable.dtype))
        for name, variable in self.arrays.items():
            chunks = self.chunks(name, Change())
            if not self.has_ids:
                assign(variable, next(iter(chunks)))
                continue
            assign(variable, tf.zeros(variable.shape, variable.dtype))
            for (_, ids), values in zip(rows.in_chunks(self.shape), chunks, strict=True):
                rows.write(variable, ids, values)
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)

    def free(self) -> None:
        """Frees the memory of the served variables."""
        for variable in self.variables().values():
            tf.raw_ops.DestroyResourceOp(resource=variable.handle)

    def specs(self, change: Change | None = None) -> dict[str, tf.TensorSpec]:
        """Returns the spec of each array that an update has for this weight, by name.

        Without a `change`, the number of rows that are sent is unknown, and is None in the shapes.
        """
        count = change.shape(self.live)[0] if change is not None and self.has_ids else None
        specs = {name: tf.TensorSpec([], v.dtype) for name, v in self.scalars.items()}
        for name, variable in self.arrays.items():
            shape = [count, *variable.shape[1:]] if self.has_ids else variable.shape
            specs[name] = tf.TensorSpec(shape, _sent_dtype(variable.dtype))
        return specs | ({"ids": tf.TensorSpec([count], tf.int64)} if self.has_ids else {})

    def fits(self, entries: Mapping[str, Tensor]) -> Tensor:
        """Returns whether this weight's arrays in an update have the right shapes and valid ids."""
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
        """Returns ops that write this weight's arrays from an update. They are safe to repeat.

        Every array is reshaped first. Otherwise Grappler would infer its shape from the variable,
        and then assume that the checks of `fits` hold.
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
            # After a scatter, each dense read would copy the variable unless that is turned off.
            with tf.control_dependencies([write]):
                writes.append(tf.raw_ops.DisableCopyOnRead(resource=handle))
        return writes


class Scaled(Plain):
    """A table whose rows are `values * scales * factor`, so that weight decay writes no row.

    `scales` has one number for each row, and `factor` one for the table. With `is_quantized`,
    `values` are int8. The object is also the guard of its `stand_in`, whose reads it decodes.
    """

    def __init__(self, live: tf.Variable, is_quantized: bool) -> None:
        super().__init__(live)
        self.is_quantized, self._wide = is_quantized, compute_dtype_of(self.dtype)
        self.arrays = {
            "values": _blank(self.shape, tf.int8 if is_quantized else self.dtype),
            "scales": _blank((self.shape[0], *[1] * (len(self.shape) - 1)), self._wide),
        }
        self.scalars = {FACTOR: _blank((), tf.float64)}
        #: Whether any trace has read all rows at once, as a matmul with the table does.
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
        """Carries out a lookup in `stand_in`: returns the decoded rows at `ids`."""
        arrays = {name: variable.sparse_read(ids) for name, variable in self.arrays.items()}
        return self.decode(arrays, read(self.scalars[FACTOR]))

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        """Carries out a read of all of `stand_in`: returns the decoded table."""
        self.is_read_whole = True
        arrays = {name: read(variable) for name, variable in self.arrays.items()}
        return self.decode(arrays, read(self.scalars[FACTOR]))


class Decaying(Plain):
    """A table under weight decay that each request reads whole.

    An update multiplies all rows by the change in the factor. That is one pass over the table for
    each update, where `Scaled` would take one for each request.
    """

    def __init__(self, live: tf.Variable) -> None:
        super().__init__(live)
        self.scalars = {FACTOR: _blank((), tf.float64)}

    def update(self, entries: Mapping[str, Tensor]) -> list[tf.Operation]:
        held = read(self.scalars[FACTOR])
        ratio = tf.cast(tf.reshape(entries[FACTOR], []) / held, self.dtype)
        values = read(self.stand_in) * ratio
        # Store the factor that was really applied, or the ratios' roundings would add up.
        with tf.control_dependencies([self.stand_in.assign(values, read_value=False)]):
            return super().update({**entries, FACTOR: held * tf.cast(ratio, tf.float64)})


def has_shape(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """Returns whether the tensor has exactly this shape, as a boolean tensor.

    It compares the ranks too, where `tf.equal` of two shapes would broadcast one of them.
    """
    wanted = [*shape, -1]
    given = tf.concat([tf.shape(tensor, tf.int64), [-1] * len(wanted)], 0)
    return tf.reduce_all(tf.equal(tf.slice(given, [0], [len(wanted)]), wanted))


def _sent_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype in which an update holds the values of a variable.

    All 16-bit types are sent as their bits in int16, the only 16-bit type that TensorFlow Serving
    reads from JSON.
    """
    return tf.int16 if dtype.size == 2 else stored_dtype(dtype)


def _blank(shape: tuple[int, ...], dtype: tf.DType) -> tf.Variable:
    """Returns a variable on the host that has no memory yet."""
    with tf.device(HOST):
        return tf_views.without_value(shape, dtype, "weight", trainable=False)
