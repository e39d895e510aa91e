"""Reading and writing weights, which may be stored in 16 bits but are worked on in 32."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.hashing import mix32, top_bits
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region, Write, gated

MASTER = "master"

#: For each dtype: the gap between 1 and the next number, and the smallest gap. That of bfloat16 is
#: too small for float32, and is given as 0.
_GAPS = {tf.float16: (2.0**-10, 2.0**-24), tf.bfloat16: (2.0**-7, 0.0)}


def load(parameter: Parameter, region: Region) -> Tensor:
    """Reads the weights of a region, in the dtype of the arithmetic."""
    weights = tf.cast(region.read(parameter.variable), parameter.compute_dtype)
    if MASTER not in parameter.state:
        return weights
    # A weight that is not its master's rounding was assigned from outside, and wins. So the
    # master needs no initial value, and `set_weights` cannot leave it stale.
    master = region.read(parameter.state[MASTER])
    return tf.where(tf.equal(_nearest(master, parameter.dtype), weights), master, weights)


def writes(
    parameter: Parameter, region: Region, new: Tensor, old: Tensor, gate: Gate, key: Tensor | None
) -> list[Write]:
    """Returns the writes that store `new` weights in place of the `old` ones that `load` gave.

    16-bit weights are rounded at random with `key`, or without one to the nearest number.
    """
    of_master = []
    if MASTER in parameter.state:
        master = parameter.state[MASTER]
        kept = new if gate is None else gated(gate, new, region.read(master))
        of_master = [Write(region, master, kept)]
    elif parameter.is_16_bit and key is not None:
        counter = key + tf.cast(region.offsets(parameter.shape), tf.uint32)
        new = round_stochastically(new, parameter.dtype, counter)
    weights = tf.cast(gated(gate, new, old), parameter.dtype)
    return [*of_master, Write(region, parameter.variable, weights)]


def rounding_seed(parameter: Parameter) -> int:
    return parameter.index + 1 + (parameter.shard.number << 20 if parameter.shard else 0)


def rounding_key(parameter: Parameter, calls: Tensor | None) -> Tensor | None:
    """The seed of one step's rounding: the same on all replicas and back ends, and in reruns."""
    if not parameter.is_16_bit or calls is None:
        return None
    seed = tf.constant(rounding_seed(parameter), tf.uint32)
    return mix32(tf.cast(calls, tf.uint32) + mix32(seed))


def round_stochastically(value: Tensor, dtype: tf.DType, counter: Tensor) -> Tensor:
    """Rounds up or down to a number of `dtype`, at random, so that the mean is exact."""
    gap, usable = _gap(value, dtype)
    steps = value / gap
    below = tf.floor(steps)
    chance = tf.cast(top_bits(mix32(counter), 24), tf.float32) * 2.0**-24
    rounded = (below + tf.cast(chance < steps - below, tf.float32)) * gap
    return tf.where(usable & tf.math.is_finite(rounded), rounded, value)


def _nearest(value: Tensor, dtype: tf.DType) -> Tensor:
    # Not a cast there and back, which XLA is free to leave out.
    gap, usable = _gap(value, dtype)
    return tf.where(usable, tf.math.rint(value / gap) * gap, value)


def _gap(value: Tensor, dtype: tf.DType) -> tuple[Tensor, Tensor]:
    """Returns the gap to the next number of `dtype`, and whether that is usable. If not, 1."""
    precision, smallest = _GAPS[dtype]
    exponent = tf.bitwise.bitwise_and(tf.bitcast(value, tf.uint32), 0x7F800000)
    gap = tf.maximum(tf.bitcast(exponent, tf.float32) * precision, smallest)
    # The gap of a tiny bfloat16 is flushed to zero.
    usable = gap > 0
    return tf.where(usable, gap, tf.ones_like(gap)), usable
