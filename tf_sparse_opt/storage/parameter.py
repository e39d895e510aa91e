"""A variable as the engine sees it, with the state that the optimizer keeps for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.shards import Shard, parts_of, shards_of
from tf_sparse_opt.storage.variables import copies
from tf_sparse_opt.tf_compat import tf_private

FLOAT_DTYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


def compute_dtype_of(dtype: tf.DType) -> tf.DType:
    """The dtype in which values that are stored in `dtype` are added up and updated."""
    return tf.float64 if dtype == tf.float64 else tf.float32


@dataclass(frozen=True)
class StateSpec:
    """Describes one variable of optimizer state, which a front end must create."""

    name: str
    shape: tuple[int, ...]
    dtype: tf.DType
    initial: float = 0
    #: Whether it has an entry for each row, and so is sharded and resized with the variable.
    by_rows: bool = True
    #: Whether it is read and written through `integer_state`.
    scattered_integers: bool = False
    #: Whether it is an average of the weights, and so is replaced when rows of them are.
    is_average: bool = False


@dataclass(frozen=True, eq=False)
class Parameter:
    """A variable, its optimizer state by name, and all that a step must know about it."""

    name: str
    variable: tf.Variable
    state: Mapping[str, tf.Variable] = field(default_factory=dict)
    #: The variable's place among the optimizer's variables, which seeds its stochastic rounding.
    index: int = 0
    #: The variable's place among the copies of a mirrored variable.
    copy: int = 0
    decays: bool = True
    constraint: Callable[[Tensor], Tensor] | None = None
    #: A number that identifies the constraint, if that is a projection of each row on its own, so
    #: that applying it twice changes nothing. Otherwise 0.
    projection: int = 0
    #: Whether the gradient replaces the value, as for the scales of float8 layers.
    overwrite: bool = False
    #: What the step does with its idle rows: a mode of engine/idle_rows.py.
    idle_rows: str = "skip"
    #: Whether anything reads or writes it by rows. Then a dense update must not copy it.
    sparse_access: bool = False
    #: Whether it is a sharded or host table, which has one copy however many replicas there are.
    placed: bool = False
    #: Which shard the variable is, if it is a part of a sharded one.
    shard: Shard | None = None
    #: For a lookup: whether the table is one whose steps can be deferred.
    deferrable: bool = False
    #: Whether the step updates it in compiled calls of its own. See engine/on_gpus.py.
    in_compiled_call: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in FLOAT_DTYPES or not self.variable.shape.is_fully_defined():
            raise ValueError(
                f"Variable '{self.name}' must have a fixed shape and be float16, bfloat16, float32 "
                f"or float64. Received: shape={self.variable.shape}, dtype={self.dtype.name}"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def unsharded_shape(self) -> tuple[int, ...]:
        return self.shard.shape if self.shard else self.shape

    @property
    def workers(self) -> Workers:
        """The workers that hold the table's shards. For any other variable, just this process."""
        return self.shard.workers if self.shard else Workers()

    @property
    def dtype(self) -> tf.DType:
        return self.variable.dtype.base_dtype

    @property
    def compute_dtype(self) -> tf.DType:
        return compute_dtype_of(self.dtype)

    @property
    def is_16_bit(self) -> bool:
        return self.dtype != self.compute_dtype

    @property
    def norm_group(self) -> Hashable:
        """A key that is equal for all shards of one variable, since they share one norm."""
        if self.shard:
            return self.shard.table_id
        owner = tf_private.partitioned_variable_of(self.variable)
        return id(self.variable if owner is None else owner)

    def note_access(self) -> None:
        """Tells tapes and exports that the variable is used. A shard stays hidden from them."""
        if self.shard is None:
            tf_private.note_access(self.variable)

    def shards(self) -> list[Parameter]:
        """One parameter for each of this worker's shards. State without rows is common to them."""
        if (shards := shards_of(self.variable)) is None:
            return [self]
        state = {name: parts_of(variable) for name, variable in self.state.items()}
        return [
            replace(
                self,
                variable=part,
                shard=shard,
                state={name: parts[shard.place % len(parts)] for name, parts in state.items()},
            )
            for shard, part in shards
        ]

    def copies(self) -> list[Parameter]:
        """One parameter for each device that holds the variable."""
        state = {name: copies(variable) for name, variable in self.state.items()}
        return [
            replace(self, variable=variable, copy=i, state={name: state[name][i] for name in state})
            for i, variable in enumerate(copies(self.variable))
        ]
