"""The initial values of tables.

`new_table` makes a whole table, with the very values that Keras would give it. `rows_from_draws`
makes single rows with the same distribution, for new keys and for `assign_rows`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import initializers
from keras.initializers import Initializer

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables import placement
from tf_sparse_opt.tf_compat import tf_private

_NORMAL = (initializers.RandomNormal, initializers.TruncatedNormal)
_RANDOM = (*_NORMAL, initializers.RandomUniform, initializers.VarianceScaling)
_CONSTANT = (initializers.Zeros, initializers.Ones, initializers.Constant)
#: The standard deviation of a standard normal distribution that is cut off at -2 and 2.
_TRUNCATED = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(2**0.5))
#: For each random op, by how much one element of its result advances its counter: first for
#: elements of up to 32 bits, then for elements of 64 bits.
_STRIDES = {
    "StatelessRandomUniformV2": (1 / 4, 1 / 2),
    "StatelessRandomNormalV2": (1 / 4, 1 / 2),
    "StatelessTruncatedNormalV2": (64, 64),
}


def _is_stock(initializer: Initializer, *kinds: type) -> bool:
    """Whether the initializer is of one of these kinds, and not a user's subclass of one."""
    return isinstance(initializer, kinds) and type(initializer).__module__.startswith("keras.")


def is_matrix(initializer: Initializer) -> bool:
    """Whether the initializer is a `Constant` that gives each row a value of its own."""
    shape = np.shape(initializer.value if isinstance(initializer, initializers.Constant) else 0)
    return len(shape) == 2 and shape[0] > 1


# Whole tables.


def new_table(
    initializer: Initializer,
    shape: tuple[int, ...],
    home: placement.Placement,
    arguments: Mapping[str, Any],
) -> tf.Variable:
    """Creates a table on the devices of `home`, or as the strategy would if that names none.

    `arguments` has the `dtype`, `name` and `aggregation` to give the `tf.Variable`.
    """
    dtype, name = tf.as_dtype(arguments["dtype"]), arguments["name"]
    with tf.init_scope(), tf_private.without_second_trace():
        if shard_count := home.shards(shape[0]):
            parts = _in_parts(initializer, shape, dtype, shard_count)
            return placement.table_on(home, shape, dtype, parts, name)
        strategy = home.workers.strategy
        whole = functools.partial(_whole, initializer, shape, dtype)
        with keras_private.creating_variables(strategy) if strategy else contextlib.nullcontext():
            return tf.Variable(whole, name=name, aggregation=arguments["aggregation"])


def _whole(initializer: Initializer, shape: tuple[int, ...], dtype: tf.DType) -> Tensor:
    """The initial values of a table, in one tensor."""
    if rows.is_large(shape) and _is_stock(initializer, *_RANDOM):
        # Eager ops would each make a copy. In a function, they work in one block of memory.
        with tf_private.unoptimized():
            values = _traced(initializer, shape, dtype)()
    else:
        values = initializer(shape, dtype=dtype.name)
    return tf.ensure_shape(tf.cast(values, dtype), shape)


def _traced(initializer: Initializer, shape: tuple[int, ...], dtype: tf.DType) -> Any:
    """A concrete function without arguments that calls the initializer."""
    function = tf.function(lambda: initializer(shape, dtype=dtype.name), autograph=False)
    return function.get_concrete_function()


def _in_parts(
    initializer: Initializer, shape: tuple[int, ...], dtype: tf.DType, shard_count: int
) -> Iterator[Tensor]:
    """Yields the initial rows of a table in order, all at once or a few at a time.

    They come a few at a time for a large, sharded table, if the initializer allows that.
    """
    is_cut = shard_count > 1 and rows.is_large(shape)
    if is_cut and _is_stock(initializer, *_RANDOM):
        yield from _random_in_chunks(initializer, shape, dtype)
    elif is_cut and _is_stock(initializer, *_CONSTANT) and not is_matrix(initializer):
        for chunk in rows.chunks(shape):
            yield initializer((chunk.stop - chunk.start, *shape[1:]), dtype=dtype.name)
    else:
        yield _whole(initializer, shape, dtype)


class _OneSeed(keras.random.SeedGenerator):
    """A seed generator that always gives the same seed. Keras takes no tensor for a seed."""

    def __init__(self, seed: Tensor) -> None:
        self.next = lambda ordered=True: seed


def _random_in_chunks(
    initializer: Initializer, shape: tuple[int, ...], dtype: tf.DType
) -> Iterator[Tensor]:
    """Yields, a few rows at a time, the very values that a random initializer gives a table.

    A stateless random op computes each element from a counter. So this runs the initializer's own
    graph once for each chunk, with the counter set to where that chunk begins.
    """
    if isinstance(initializer.seed, keras.random.SeedGenerator):
        # The generator must advance once for the table, and not once for each chunk.
        initializer = copy.copy(initializer)
        initializer.seed = _OneSeed(initializer.seed.next())
    graph = _traced(initializer, shape, dtype).graph
    (draw,) = (op for op in graph.get_operations() if op.type in _STRIDES)
    size, _, counter, *_ = draw.inputs

    def imported(inputs: dict[str, Tensor], output: Tensor) -> Tensor:
        return tf.graph_util.import_graph_def(graph.as_graph_def(), inputs, [output.name])[0]

    @tf.function(autograph=False)
    def part(length: Tensor, own_counter: Tensor) -> Tensor:
        own_size = tf.cast(tf.stack([length, *shape[1:]]), size.dtype)
        return imported({size.name: own_size, counter.name: own_counter}, graph.outputs[0])

    # The counter has 128 bits, in two words of which the low one comes first.
    low, high = map(int, tf.function(lambda: imported({}, counter), autograph=False)().numpy())
    per_row = math.prod(shape[1:]) * _STRIDES[draw.type][draw.outputs[0].dtype.size == 8]
    length = (
        4 * next(rows.chunks(shape)).stop
    )  # One value of the counter gives up to four elements.
    for first in range(0, shape[0], length):
        high_first = divmod(((high << 64) + low + int(first * per_row)) % 2**128, 2**64)
        own_counter = tf.constant(high_first[::-1], tf.uint64)
        yield part(tf.constant(min(length, shape[0] - first)), own_counter)


# Single rows.


def rows_from_draws(
    initializer: Initializer, width: int, table_size: int | None = None
) -> Callable[[Tensor], Tensor]:
    """Returns a function that turns uniform draws into rows with the initializer's distribution.

    A draw is a number between 0 and 1, one for each element. The initializer must be a stock
    uniform, normal or variance-scaling one, or a constant number or row; any other raises.

    A `VarianceScaling` scales as for a table of `table_size` rows. With None, both its fans are the
    width, so that the rows of a keyed layer do not depend on its capacity.
    """
    kind = initializer
    if _is_stock(kind, initializers.VarianceScaling):
        fan = width if table_size is None else _fan(kind, (table_size, width))
        deviation = math.sqrt(kind.scale / fan)
        kind = {
            "uniform": initializers.RandomUniform(-(3**0.5) * deviation, 3**0.5 * deviation, 0),
            "untruncated_normal": initializers.RandomNormal(0.0, deviation, 0),
            "truncated_normal": initializers.TruncatedNormal(0.0, deviation / _TRUNCATED, 0),
        }[kind.distribution]
    if _is_stock(kind, initializers.RandomUniform):
        return lambda draws: draws * float(kind.maxval - kind.minval) + float(kind.minval)
    if _is_stock(kind, *_NORMAL):
        mass = math.erf(2**0.5) if isinstance(kind, initializers.TruncatedNormal) else 1.0
        scale = 2**0.5 * kind.stddev
        return lambda draws: tf.math.erfinv((2 * draws - 1) * mass) * scale + float(kind.mean)
    if _is_stock(kind, *_CONSTANT):
        row = np.asarray(getattr(kind, "value", float(isinstance(kind, initializers.Ones))), float)
        if row.shape in ((), (width,), (1, width)):
            return lambda draws: tf.broadcast_to(row, tf.shape(draws))
    raise ValueError(
        "A new row depends on its key alone, so `embeddings_initializer` must be one of Keras's "
        "uniform, normal or variance-scaling ones, or a constant number or row. To give keys rows "
        f"of your own, use `assign`. Received: {getattr(kind, '__name__', type(kind).__name__)}"
    )


def _fan(initializer: initializers.VarianceScaling, shape: tuple[int, int]) -> float:
    """The number by which a `VarianceScaling` divides its variance for a matrix of that shape."""
    axes: list[Any] = [getattr(initializer, name, None) for name in ("input_axes", "output_axes")]
    fans = shape if None in axes else [math.prod(shape[i] for i in each) for each in axes]
    return {"fan_in": fans[0], "fan_out": fans[1], "fan_avg": sum(fans) / 2}[initializer.mode]


def fresh_rows(initializer: Initializer, table: tf.Variable, ids: Tensor) -> Tensor:
    """New values for some rows, with the distribution that they had when the table was new."""
    if not tf.executing_eagerly():
        raise RuntimeError("In a `tf.function`, `assign_rows` needs `values`.")
    old = rows.read(table, ids)
    if not len(ids):
        return old
    if _is_stock(initializer, initializers.Orthogonal, initializers.Identity):
        raise ValueError(f"{type(initializer).__name__} makes only whole tables. Pass `values`.")
    if is_matrix(initializer):
        return tf.gather(tf.convert_to_tensor(initializer.value), ids)
    # With the old rows as the seed, every worker draws the same, and a second call draws anew.
    generator = np.random.default_rng(zlib.crc32(ids.numpy().tobytes() + old.numpy().tobytes()))
    if not _is_stock(initializer, *_RANDOM):
        if hasattr(initializer, "seed"):  # Keras fixes one, even if the user has given none.
            initializer = copy.copy(initializer)
            initializer.seed = int(generator.integers(2**31))
        return initializer(tuple(old.shape), dtype=table.dtype.name)
    size, width = table.shape
    return rows_from_draws(initializer, width, size)(tf.constant(generator.random(old.shape)))
