"""`PortableKeys.ids` again, with only the ops that both ONNX Runtime and TFLite have.

They have neither bitwise ops nor a division for int64. So a number is taken apart into its bits by
multiplications that overflow. That is many times slower, and TensorFlow itself does not run it.

The private functions keep the numbers for a batch of keys in a column, of shape `[keys, 1]`.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_sparse_opt.backends.portable.buckets import TAG_FACTOR
from tf_sparse_opt.backends.portable.keys import PortableKeys
from tf_sparse_opt.core import hashing
from tf_sparse_opt.core import keys as layout
from tf_sparse_opt.core.keys import Header, KeyWeights, Policy
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import converters

#: 2**0 to 2**63, as int64.
_POWERS = (np.uint64(1) << np.arange(64, dtype=np.uint64)).view(np.int64).tolist()


def read_ids(weights: KeyWeights, policy: Policy, keys: Tensor) -> Tensor:
    """Returns `PortableKeys.ids`, in a convertible form too if the function may be exported."""
    stamps = [] if policy.max_idle_steps is None else [weights.stamps]
    return converters.with_convertible_form(
        f"tso_key_ids_{weights.capacity}_{policy.max_idle_steps}_{policy.mask_key}",
        lambda: PortableKeys(weights, policy).ids(keys),
        lambda: convertible_ids(weights, policy, keys),
        [keys, weights.header, weights.keys, weights.buckets, *stamps],
    )


def convertible_ids(weights: KeyWeights, policy: Policy, keys: Tensor) -> Tensor:
    """Returns the id of the row that each key of an int64 vector reads."""
    header, keys = tf.convert_to_tensor(weights.header), tf.expand_dims(keys, 1)
    step, salt = (tf.gather(header, [Header._fields.index(name)]) for name in ("step", "salt"))
    rows = _rows(weights, keys, _hashes(keys, salt))
    if policy.max_idle_steps is not None:
        seen = _field(tf.gather(weights.stamps, rows), layout.COUNT_BITS + 1)
        rows *= tf.cast((seen > 0) & (step - seen <= integer(1 + policy.max_idle_steps)), tf.int32)
    rows = tf.maximum(rows, layout.UNKNOWN)
    if policy.mask_key is not None:
        rows *= tf.cast(tf.not_equal(keys, integer(policy.mask_key)), tf.int32)
    return tf.cast(tf.reshape(rows, [-1]), tf.int64)


def _hashes(keys: Tensor, salt: Tensor) -> Tensor:
    """Computes `Header.hashes` without bitwise ops."""

    def folded(x: Tensor, count: int) -> Tensor:
        return _xor(_bits(x), _bits(x, 64 - count))

    x = _xor(_bits(keys), _bits(salt))
    for count, factor in hashing.MIX64_ROUNDS:
        x = hashing.times(folded(x, count), factor)
    return folded(x, hashing.MIX64_LAST)


def _rows(weights: KeyWeights, keys: Tensor, hashes: Tensor) -> Tensor:
    """Returns each key's int32 row in the index, or 0 if it has none. See `Buckets`."""
    half, most = weights.buckets.shape[0] // 2, weights.capacity + layout.FIRST - 1
    words = _field(hashes, 33), _field(hashes, 0, 31)
    first, second = (_field(word * integer(half), 31) for word in words)
    entries = tf.gather(weights.buckets, tf.concat([first, second + half], 1))
    tags = _field(hashing.times(hashes, TAG_FACTOR), 33 + most.bit_length())
    tags = tf.cast(tags * integer(2 ** most.bit_length()), tf.int32)
    rows = tf.reshape(entries, [-1, 2 * layout.BUCKET]) - tags
    rows *= tf.cast((rows > 0) & (rows <= most), tf.int32)
    is_own = tf.equal(tf.gather(weights.keys, rows), keys)
    return tf.reduce_max(rows * tf.cast(is_own, tf.int32), 1, keepdims=True)


def _bits(x: Tensor, start: int = 0, stop: int = 64) -> Tensor:
    """Returns 64 booleans for each number: its bits from `start` up to `stop`, and then False.

    Each factor moves one bit into the place of the sign.
    """
    return x * integer(_POWERS[::-1][start:stop] + [0] * (64 - stop + start)) < 0


def _field(x: Tensor, start: int, stop: int = 64) -> Tensor:
    """Returns the number formed by the bits from `start` up to `stop`: at most 53 of them."""
    return _sum(_bits(x, start, stop), _POWERS)


def _xor(first: Tensor, second: Tensor) -> Tensor:
    """Returns the XOR of two numbers, each given as a result of `_bits`."""
    bits, zeros = tf.not_equal(first, second), [0] * 32
    return _sum(bits, _POWERS[:32] + zeros) + _sum(bits, zeros + _POWERS[32:])


def _sum(bits: Tensor, values: list[int]) -> Tensor:
    """Sums the `values` whose bit is set.

    The sum must span at most 53 bits, since ONNX Runtime adds int64 numbers as float64.
    """
    return tf.reduce_sum(tf.cast(bits, tf.int64) * integer(values), 1, keepdims=True)
