"""What a table starts from: all of it where it is to lie, or some rows afresh."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from keras import initializers

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import large_tables
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.large_tables import is_stock
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables import placement
from tf_sparse_opt.tf_compat import tf_private

#: The standard deviation of a standard normal distribution that is cut off at -2 and 2.
_TRUNCATED = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(2**0.5))


def new_table(
    initializer: Any, shape: tuple[int, ...], home: placement.Placement, like: Mapping[str, Any]
) -> tf.Variable:
    """`like` has the `dtype`, `name` and `aggregation` of a `tf.Variable`."""
    dtype, name, count = tf.as_dtype(like["dtype"]), like["name"], home.shards(shape[0])

    def initial() -> Tensor:
        values = large_tables.whole(initializer, shape, dtype.name)
        return tf.ensure_shape(tf.cast(values, dtype), shape)

    def parts() -> Iterator[Tensor]:
        is_cut = count > 1 and rows.is_large(shape)
        yield from (is_cut and large_tables.in_parts(initializer, shape, dtype)) or [initial()]

    with tf.init_scope(), tf_private.without_second_trace():
        if count:
            return placement.table_on(home, shape, dtype, parts(), name)
        strategy = home.workers.strategy
        with keras_private.creating_variables(strategy) if strategy else contextlib.nullcontext():
            return tf.Variable(initial, name=name, aggregation=like["aggregation"])


def fresh_rows(initializer: Any, variable: tf.Variable, ids: Tensor, seed: int) -> Tensor:
    """Rows with the distribution that they had in the new table. `seed` joins the initializer's."""
    shape, dtype = (len(ids), *variable.shape[1:]), variable.dtype.name
    if is_stock(initializer, initializers.Orthogonal, initializers.Identity):
        raise ValueError(f"{type(initializer).__name__} makes only whole tables. Pass `values`.")
    if isinstance(initializer, initializers.Constant):
        value = tf.convert_to_tensor(initializer.value)
        if value.shape.rank == len(shape) and len(value) > 1:
            return tf.gather(value, ids)
    if is_stock(initializer, initializers.VarianceScaling):  # It scales by the shape that it gets.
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
    if is_stock(kind, initializers.VarianceScaling):
        deviation = math.sqrt(kind.scale / width)
        kind = {
            "uniform": initializers.RandomUniform(-(3**0.5) * deviation, 3**0.5 * deviation, 0),
            "untruncated_normal": initializers.RandomNormal(0.0, deviation, 0),
            "truncated_normal": initializers.TruncatedNormal(0.0, deviation / _TRUNCATED, 0),
        }[kind.distribution]
    if is_stock(kind, initializers.RandomUniform):
        return lambda draws: draws * float(kind.maxval - kind.minval) + float(kind.minval)
    if is_stock(kind, initializers.RandomNormal, initializers.TruncatedNormal):
        share = math.erf(2**0.5) if isinstance(kind, initializers.TruncatedNormal) else 1.0
        scale = 2**0.5 * kind.stddev
        return lambda draws: tf.math.erfinv((2 * draws - 1) * share) * scale + float(mean)
    if is_stock(kind, initializers.Zeros, initializers.Ones, initializers.Constant):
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
