"""The arguments that all CUDA kernels share: a table's layout, its variables, and scalars."""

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
    """Returns the name of the kernel's field for the per-element slot at `index`."""
    return f"table.slots[{index}]"


@dataclass(frozen=True)
class Layout:
    """The shape, dtypes and slots of a table, from which a kernel's C++ types are made.

    The number of rows is no part of those types: a kernel gets it as an argument.
    """

    #: Rows are sorted as 32-bit keys.
    MOST_ROWS = tf.int32.max - 1

    shape: tuple[int, ...]
    dtype: tf.DType
    compute_dtype: tf.DType
    #: The role of each per-element slot in the closed form of idle steps, or None.
    slots: tuple[str | None, ...] = ()
    #: Whether there is a per-row slot with the role `row_v` in that closed form.
    has_row_v: bool = False

    @classmethod
    def of(
        cls, parameter: Parameter, slots: Iterable[str | None] = (), has_row_v: bool = False
    ) -> Layout:
        dtypes = parameter.dtype, parameter.compute_dtype
        return cls(parameter.shape, *dtypes, tuple(slots), has_row_v)

    @staticmethod
    def fits(shape: Sequence[int]) -> bool:
        """Whether the kernels can serve a variable of this shape: not empty, scalar or too long."""
        return bool(shape) and all(shape) and shape[0] <= Layout.MOST_ROWS

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        """The number of elements in a row."""
        return math.prod(self.shape[1:])

    @property
    def vector(self) -> int:
        """The number of elements that a thread loads at once."""
        return math.gcd(self.width, _WIDEST_LOAD // self.dtype.size)

    @property
    def lanes(self) -> int:
        """The number of threads in a team, which works on one row together."""
        return min(1 << (self.width // self.vector - 1).bit_length(), _WARP)

    @property
    def number(self) -> str:
        """The C++ type of the arithmetic."""
        return launch.TYPES[self.compute_dtype].cpp

    @property
    def team(self) -> str:
        """The C++ type of a team of threads. See kernels/cuda/team.h."""
        return f"Team<{self.number}, {self.width}, {self.vector}, {self.lanes}>"

    @property
    def table(self) -> str:
        """The C++ type of the table with its slots. See kernels/cuda/table.h."""
        places = {role: self.slots.index(role) if role in self.slots else -1 for role in ROLES}
        roles = ", ".join(map(str, (places | {"row_v": self.has_row_v - 1}).values()))
        stored = launch.TYPES[self.dtype].cpp
        histories = stamps.histories()
        return f"Table<{self.team}, {stored}, {len(self.slots)}, Roles<{roles}>, {histories}>"

    def blocks(self, tasks: int | None) -> int:
        """Returns how many thread blocks give each task a team. `tasks` is None if unknown."""
        return launch.blocks_for(tasks, launch.THREADS // self.lanes)

    def read(self, tensors: Mapping[str, Tensor], all_in_use: bool = True) -> dict[str, Tensor]:
        """Under XLA: returns the values of the resource handles among `tensors`, by field.

        Pass `all_in_use=False` if the stamps or a slot may be out of use, and so have only one row.
        """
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
    """Returns the kernel's argument that holds the factors of pending steps, by its field."""
    return {FACTORS: tf.ensure_shape(snapshot.factors, [stamps.histories(), len(Factors._fields)])}


def numbers(
    dtype: tf.DType,
    gate: Gate = None,
    stamp: Number = 0.0,
    transform: Transform | None = None,
    coefficients: Iterable[Number] = (),
) -> Tensor:
    """Packs a step's scalars into the vector that `Numbers` in kernels/cuda/step.h reads."""
    scalars = [1.0 if gate is None else gate, stamp]
    if transform is not None:
        # `enable_check_numerics` would raise on an infinity. The kernels read 0 as no limit.
        limit = 0.0 if transform.limit == math.inf else transform.limit
        scalars += [*transform._replace(limit=limit), *coefficients]
    return tf.stack(
        [tf.cast(x, dtype) if tf.is_tensor(x) else tf.constant(x, dtype) for x in scalars]
    )


def sizes(*counts: int | Tensor) -> Tensor:
    """Packs counts into an int64 vector, for a kernel's `sizes` field."""
    return tf.stack([tf.cast(count, tf.int64) for count in counts])


def length(tensor: Tensor) -> int | Tensor:
    """Returns the size of the first axis: an int if it is static, and otherwise an int32 tensor."""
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
    """Runs a kernel that changes variables in place.

    Args:
        kernel: The kernel's C++ type.
        blocks: The number of thread blocks.
        variables: The variables to change, by the names of the kernel's fields.
        tensors: The other arguments, likewise. They must include "numbers".
        sizes_field: The field that gets the length of `tensors[counted]` and the table's row count.
    """
    inputs = {**tensors, "numbers": ordering.after_reads(variables.values(), tensors["numbers"])}
    handles = {field: variable.handle for field, variable in variables.items()}
    under_xla(_update, (kernel, blocks, layout, sizes_field, counted), handles | inputs)


def _update(fixed: tuple[str, int, Layout, str, str], tensors: dict[str, Tensor]) -> None:
    """The part of `update_in_place` that XLA compiles."""
    kernel, blocks, layout, sizes_field, counted = fixed
    old = layout.read(tensors)
    inputs = {field: tensor for field, tensor in tensors.items() if field not in old}
    inputs[sizes_field] = sizes(length(inputs[counted]), layout.rows)
    for field, new in zip(old, launch.update(kernel, blocks, inputs, old), strict=True):
        tf.raw_ops.AssignVariableOp(resource=tensors[field], value=new)
