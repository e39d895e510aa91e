"""The arguments that all kernels share: how a table is laid out, its variables, and scalars."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_sparse_opt.backends.cuda import launch
from tf_sparse_opt.backends.cuda.compiling import under_xla
from tf_sparse_opt.backends.pending import Snapshot
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Number, Tensor
from tf_sparse_opt.rules.idle import ROLES, Factors
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import ordering

#: Fields of `Table` in kernels/cuda/table.h.
WEIGHTS, MASTER, ROW_SLOT = "table.weights", "table.master", "table.row_slot"
STAMPS, FACTORS, ROUNDING_KEY = "table.stamps", "table.factors", "table.rounding_key"
_WARP, _WIDEST_LOAD = 32, 16


def slot_field(index: int) -> str:
    return f"table.slots[{index}]"


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for, and the number of rows, which it is given."""

    #: Rows are sorted as 32-bit keys.
    MOST_ROWS = tf.int32.max - 1

    shape: tuple[int, ...]
    dtype: tf.DType
    compute_dtype: tf.DType
    #: The role of each per-element slot in the closed form of idle steps, or None.
    slots: tuple[str | None, ...] = ()
    #: Whether the per-row slot has a role.
    has_row_v: bool = False

    @classmethod
    def of(
        cls, parameter: Parameter, slots: Iterable[str | None] = (), has_row_v: bool = False
    ) -> Layout:
        dtypes = parameter.dtype, parameter.compute_dtype
        return cls(parameter.shape, *dtypes, tuple(slots), has_row_v)

    @staticmethod
    def fits(shape: Sequence[int]) -> bool:
        return bool(shape) and all(shape) and shape[0] <= Layout.MOST_ROWS

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def vector(self) -> int:
        """The elements in one load."""
        return math.gcd(self.width, _WIDEST_LOAD // self.dtype.size)

    @property
    def lanes(self) -> int:
        """The threads that share a row."""
        return min(1 << (self.width // self.vector - 1).bit_length(), _WARP)

    @property
    def number(self) -> str:
        return launch.TYPES[self.compute_dtype].cpp

    @property
    def team(self) -> str:
        return f"Team<{self.number}, {self.width}, {self.vector}, {self.lanes}>"

    @property
    def table(self) -> str:
        places = {role: self.slots.index(role) if role in self.slots else -1 for role in ROLES}
        roles = ", ".join(map(str, (places | {"row_v": self.has_row_v - 1}).values()))
        stored = launch.TYPES[self.dtype].cpp
        histories = stamps.histories()
        return f"Table<{self.team}, {stored}, {len(self.slots)}, Roles<{roles}>, {histories}>"

    def blocks(self, tasks: int | None) -> int:
        """For a team to each task."""
        return launch.blocks_for(tasks, launch.THREADS // self.lanes)

    def read(self, tensors: Mapping[str, Tensor], all_in_use: bool = True) -> dict[str, Tensor]:
        """Under XLA: the values of those that are handles. State that is not in use has one row."""
        values = {}
        for field, handle in tensors.items():
            if handle.dtype == tf.resource:
                dtype = {WEIGHTS: self.dtype, STAMPS: tf.float32}.get(field, self.compute_dtype)
                rows = self.rows if all_in_use or field == WEIGHTS else None
                rest = () if field in (STAMPS, ROW_SLOT) else self.shape[1:]
                values[field] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                values[field].set_shape([rows, *rest])
        return values


def factors_of(snapshot: Snapshot) -> dict[str, Tensor]:
    return {FACTORS: tf.ensure_shape(snapshot.factors, [stamps.histories(), len(Factors._fields)])}


def numbers(
    dtype: tf.DType,
    gate: Gate = None,
    stamp: Number = 0.0,
    transform: Transform | None = None,
    coefficients: Iterable[Number] = (),
) -> Tensor:
    """What `Numbers` in kernels/cuda/step.h reads."""
    scalars = [1.0 if gate is None else gate, stamp]
    if transform is not None:
        # `enable_check_numerics` would raise on an infinity. The kernels read 0 as no limit.
        limit = 0.0 if transform.limit == math.inf else transform.limit
        scalars += [*transform._replace(limit=limit), *coefficients]
    return tf.stack(
        [tf.cast(x, dtype) if tf.is_tensor(x) else tf.constant(x, dtype) for x in scalars]
    )


def sizes(*counts: int | Tensor) -> Tensor:
    return tf.stack([tf.cast(count, tf.int64) for count in counts])


def length(tensor: Tensor) -> int | Tensor:
    return tf.shape(tensor, tf.int32)[0] if tensor.shape[0] is None else tensor.shape[0]


def update_in_place(
    kernel: str,
    blocks: int,
    layout: Layout,
    variables: Mapping[str, tf.Variable],
    tensors: Mapping[str, Tensor],
    sizes_field: str,
    counted: str,
) -> None:
    """Runs a kernel that changes the variables.

    `sizes_field` gets the length of the tensor `counted`, and the rows of the table.
    """
    inputs = {**tensors, "numbers": ordering.after_reads(variables.values(), tensors["numbers"])}
    handles = {field: variable.handle for field, variable in variables.items()}
    under_xla(_update, (kernel, blocks, layout, sizes_field, counted), handles | inputs)


def _update(fixed: tuple[str, int, Layout, str, str], tensors: dict[str, Tensor]) -> None:
    kernel, blocks, layout, sizes_field, counted = fixed
    old = layout.read(tensors)
    inputs = {field: tensor for field, tensor in tensors.items() if field not in old}
    inputs[sizes_field] = sizes(length(inputs[counted]), layout.rows)
    for field, new in zip(old, launch.update(kernel, blocks, inputs, old), strict=True):
        tf.raw_ops.AssignVariableOp(resource=tensors[field], value=new)
