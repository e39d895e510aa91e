"""The values of an initializer for a large table: without a second copy, or in parts."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from keras import initializers
from keras.random import SeedGenerator

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tf_compat import tf_private

_DRAWN = (initializers.RandomUniform, initializers.RandomNormal, initializers.TruncatedNormal)
#: By how much an element advances the counter of each random op: one of up to 32 bits, and of 64.
_STRIDES = {
    "StatelessRandomUniformV2": (1 / 4, 1 / 2),
    "StatelessRandomNormalV2": (1 / 4, 1 / 2),
    "StatelessTruncatedNormalV2": (64, 64),
}


def whole(initializer: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """Eager ops would each make a copy. In a function, they work in one block of memory."""
    if not (rows.is_large(shape) and _is_drawn(initializer)):
        return initializer(shape, dtype=dtype)
    with tf_private.unoptimized():
        return _traced(initializer, shape, dtype)()


def _is_drawn(initializer: Any) -> bool:
    return is_stock(initializer, *_DRAWN, initializers.VarianceScaling)


def _traced(initializer: Any, shape: tuple[int, ...], dtype: str) -> Any:
    return tf.function(
        lambda: initializer(shape, dtype=dtype), autograph=False
    ).get_concrete_function()


def in_parts(initializer: Any, shape: tuple[int, ...], dtype: tf.DType) -> Iterator[Tensor] | None:
    """The rows of the initializer's whole table, a few at a time, if it can give them so."""
    if _is_drawn(initializer):
        return _drawn_in_parts(initializer, shape, dtype)
    is_constant = is_stock(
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


def is_stock(initializer: Any, *kinds: type) -> bool:
    return isinstance(initializer, kinds) and type(initializer).__module__.startswith("keras.")
