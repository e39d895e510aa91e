"""What a table starts from: all of it without a second copy, or some rows afresh."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from keras import initializers
from keras.random import SeedGenerator

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables import placement
from tf_sparse_opt.tf_compat import tf_private

_DRAWN = (initializers.RandomUniform, initializers.RandomNormal, initializers.TruncatedNormal)
#: The standard deviation of a standard normal distribution that is cut off at -2 and 2.
_TRUNCATED = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(2**0.5))
#: By how much an element advances the counter of each random op: one of up to 32 bits, and of 64.
_STRIDES = {
    "StatelessRandomUniformV2": (1 / 4, 1 / 2),
    "StatelessRandomNormalV2": (1 / 4, 1 / 2),
    "StatelessTruncatedNormalV2": (64, 64),
}


def new_table(
    initializer: Any, shape: tuple[int, ...], home: placement.Home, like: Mapping[str, Any]
) -> tf.Variable:
    """`like` has the `dtype`, `name` and `aggregation` of a `tf.Variable`."""
    dtype, name, count = tf.as_dtype(like["dtype"]), like["name"], home.shards(shape[0])

    def initial() -> Tensor:
        return tf.ensure_shape(tf.cast(_whole(initializer, shape, dtype.name), dtype), shape)

    def parts() -> Iterator[Tensor]:
        in_parts = count > 1 and rows.is_large(shape) and _in_parts(initializer, shape, dtype)
        yield from in_parts or [initial()]

    with tf.init_scope(), tf_private.without_second_trace():
        if count:
            return placement.table_on(home, shape, dtype, parts(), name)
        strategy = home.workers.strategy
        with keras_private.creating_variables(strategy) if strategy else contextlib.nullcontext():
            return tf.Variable(initial, name=name, aggregation=like["aggregation"])


def _whole(initializer: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """Eager ops would each make a copy. In a function, they work in one block of memory."""
    if not (rows.is_large(shape) and _is_drawn(initializer)):
        return initializer(shape, dtype=dtype)
    with tf_private.unoptimized():
        return _traced(initializer, shape, dtype)()


def _is_drawn(initializer: Any) -> bool:
    return _is_stock(initializer, *_DRAWN, initializers.VarianceScaling)


def _traced(initializer: Any, shape: tuple[int, ...], dtype: str) -> Any:
    return tf.function(
        lambda: initializer(shape, dtype=dtype), autograph=False
    ).get_concrete_function()


def _in_parts(initializer: Any, shape: tuple[int, ...], dtype: tf.DType) -> Iterator[Tensor] | None:
    """The rows of the initializer's whole table, a few at a time, if it can give them so."""
    if _is_drawn(initializer):
        return _drawn_in_parts(initializer, shape, dtype)
    is_constant = _is_stock(
        initializer, initializers.Zeros, initializers.Ones, initializers.Constant
    )
    if not is_constant or np.ndim(getattr(initializer, "value", 0)) == len(shape):
        return None
    sizes = (part.stop - part.start for part in rows.parts(shape))
    return (initializer((size, *shape[1:]), dtype=dtype.name) for size in sizes)


class _OneSeed(SeedGenerator):
    def __init__(self, seed: Tensor) -> None:
        self.next = lambda ordered=True: seed


def _drawn_in_parts(initializer: Any, shape: tuple[int, ...], dtype: tf.DType) -> Iterator[Tensor]:
    """Runs the initializer's own graph, with the counter of its random op set to each part."""
    if isinstance(initializer.seed, SeedGenerator):  # It is to move on once, and not for each part.
        initializer = copy.copy(initializer)
        initializer.seed = _OneSeed(initializer.seed.next())
    graph = _traced(initializer, shape, dtype.name).graph
    (draw,) = (op for op in graph.get_operations() if op.type in _STRIDES)
    size, _, counter, *_ = draw.inputs

    def imported(inputs: dict[str, Tensor], output: Tensor) -> Tensor:
        return tf.graph_util.import_graph_def(graph.as_graph_def(), inputs, [output.name])[0]

    @tf.function(autograph=False)
    def part(length: Tensor, own_counter: Tensor) -> Tensor:
        own_size = tf.cast(tf.stack([length, *shape[1:]]), size.dtype)
        return imported({size.name: own_size, counter.name: own_counter}, graph.outputs[0])

    low, high = map(int, tf.function(lambda: imported({}, counter), autograph=False)().numpy())
    per_row = math.prod(shape[1:]) * _STRIDES[draw.type][draw.outputs[0].dtype.size == 8]
    length = 4 * next(rows.parts(shape)).stop  # One turn of the counter gives up to four elements.
    for first in range(0, shape[0], length):
        high_first = divmod(((high << 64) + low + int(first * per_row)) % 2**128, 2**64)
        own_counter = tf.constant(high_first[::-1], tf.uint64)
        yield part(tf.constant(min(length, shape[0] - first)), own_counter)


def _is_stock(initializer: Any, *kinds: type) -> bool:
    return isinstance(initializer, kinds) and type(initializer).__module__.startswith("keras.")


def fresh_rows(initializer: Any, variable: tf.Variable, ids: Tensor, seed: int) -> Tensor:
    """Rows with the distribution that they had in the new table. `seed` joins the initializer's."""
    shape, dtype = (len(ids), *variable.shape[1:]), variable.dtype.name
    if _is_stock(initializer, initializers.Orthogonal, initializers.Identity):
        raise ValueError(f"{type(initializer).__name__} makes only whole tables. Pass `values`.")
    if isinstance(initializer, initializers.Constant):
        value = tf.convert_to_tensor(initializer.value)
        if value.shape.rank == len(shape) and len(value) > 1:
            return tf.gather(value, ids)
    if _is_stock(initializer, initializers.VarianceScaling):  # It scales by the shape that it gets.
        scale = initializer.scale * len(ids) / _fan(initializer, tuple(variable.shape))
        how = "fan_in", initializer.distribution, initializer.get_config()["seed"]
        initializer = initializers.VarianceScaling(scale, *how)
    if isinstance(initializer, initializers.Initializer) and "seed" in (
        config := initializer.get_config()
    ):  # With its own seed it would give the same rows every time.
        own = config["seed"] if isinstance(config["seed"], int) else 0
        initializer = type(initializer).from_config({**config, "seed": (own + seed) % 2**31})
    return initializer(shape, dtype=dtype)


def by_draws(initializer: Any, width: int) -> Callable[[Tensor], Tensor]:
    """What makes rows with the initializer's distribution out of uniform draws, one an element.

    Both fans of a `VarianceScaling` are the width, so that the rows do not depend on their number.
    """
    kind, mean = initializer, getattr(initializer, "mean", 0.0)
    if _is_stock(kind, initializers.VarianceScaling):
        deviation = math.sqrt(kind.scale / width)
        kind = {
            "uniform": initializers.RandomUniform(-(3**0.5) * deviation, 3**0.5 * deviation, 0),
            "untruncated_normal": initializers.RandomNormal(0.0, deviation, 0),
            "truncated_normal": initializers.TruncatedNormal(0.0, deviation / _TRUNCATED, 0),
        }[kind.distribution]
    if _is_stock(kind, initializers.RandomUniform):
        return lambda draws: draws * float(kind.maxval - kind.minval) + float(kind.minval)
    if _is_stock(kind, initializers.RandomNormal, initializers.TruncatedNormal):
        share = math.erf(2**0.5) if isinstance(kind, initializers.TruncatedNormal) else 1.0
        scale = 2**0.5 * kind.stddev
        return lambda draws: tf.math.erfinv((2 * draws - 1) * share) * scale + float(mean)
    if _is_stock(kind, initializers.Zeros, initializers.Ones, initializers.Constant):
        row = np.asarray(getattr(kind, "value", float(isinstance(kind, initializers.Ones))), float)
        if row.shape in ((), (width,), (1, width)):
            return lambda draws: tf.broadcast_to(row, tf.shape(draws))
    raise ValueError(
        "A new row depends on its key alone, so `embeddings_initializer` must be one of Keras's "
        "uniform, normal or variance-scaling ones, or a constant number or row. To give keys rows "
        f"of your own, use `assign`. Received: {getattr(kind, '__name__', type(kind).__name__)}"
    )


def _fan(initializer: Any, shape: tuple[int, ...]) -> float:
    """What a `VarianceScaling` divides by for a matrix of that shape."""
    axes: list[Any] = [getattr(initializer, name, None) for name in ("input_axes", "output_axes")]
    fans = shape if None in axes else [math.prod(shape[i] for i in each) for each in axes]
    return {"fan_in": fans[0], "fan_out": fans[1], "fan_avg": sum(fans) / 2}[initializer.mode]
