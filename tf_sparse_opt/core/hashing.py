"""Mixing the bits of integers. It must give the same results as kernels/math/hashing.h."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor

#: Each round of `mix64` is a pair: how many top bits it XORs into the low bits, and the factor by
#: which it then multiplies. A last round only XORs in `MIX64_LAST` top bits.
MIX64_ROUNDS, MIX64_LAST = ((34, 0xBF58476D1CE4E5B9), (37, 0x94D049BB133111EB)), 33


def top_bits(x: Tensor, count: int) -> Tensor:
    """Returns the highest `count` bits of uint32 or int64 numbers, as non-negative numbers."""
    shifted = tf.bitwise.right_shift(x, integer(8 * x.dtype.size - count, x.dtype))
    return shifted if x.dtype.is_unsigned else low_bits(shifted, count)


def low_bits(x: Tensor, count: int) -> Tensor:
    return tf.bitwise.bitwise_and(x, integer(2**count - 1, x.dtype))


def times(x: Tensor, odd: int) -> Tensor:
    """Multiplies int64 numbers by a constant `odd` of at least 2**63, modulo 2**64."""
    return x * integer(odd - 2**64)


def mix32(x: Tensor) -> Tensor:
    """The last stage of MurmurHash3, for uint32."""
    for bits, factor in ((16, 0x85EBCA6B), (19, 0xC2B2AE35)):
        x = tf.bitwise.bitwise_xor(x, top_bits(x, bits)) * integer(factor, tf.uint32)
    return tf.bitwise.bitwise_xor(x, top_bits(x, 16))


def mix64(x: Tensor) -> Tensor:
    """The last stage of SplitMix64, for int64. Distinct inputs give distinct outputs."""
    for bits, factor in MIX64_ROUNDS:
        x = times(tf.bitwise.bitwise_xor(x, top_bits(x, bits)), factor)
    return tf.bitwise.bitwise_xor(x, top_bits(x, MIX64_LAST))
