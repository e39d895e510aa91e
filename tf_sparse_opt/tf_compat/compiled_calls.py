"""Compiling one part of a function that XLA does not compile as a whole.

XLA compiles a call once for each set of shapes that it is given. So a tensor whose length varies
must go through `padded` before a compiled call uses it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.tf_compat import ordering, tf_private

_Result = TypeVar("_Result")

#: The lengths to which tensors are padded.
_LENGTHS = [*(1 << bits for bits in range(6, 31)), tf.int32.max]


def are_possible() -> bool:
    """Whether a function is being traced that XLA does not compile, and that is not for export."""
    is_plain = not (tf_private.in_xla() or tf_private.in_vectorized_map())
    return is_plain and tf_private.in_lasting_function() and tf.inside_function()


def call(function: Callable[[], _Result], device: str, name: str) -> _Result:
    """Traces `function` as one compiled call on the device, and returns its result.

    The function takes its inputs from its closure, and may use only variables of that device. Its
    result is any nest. The tensors in it that the function has computed become outputs of the call,
    and all other leaves are returned as they are. The call has no gradient.
    """
    results: list[Any] = []

    def traced() -> list[tf.Tensor]:
        result, graph = function(), tf.compat.v1.get_default_graph()
        leaves = tf.nest.flatten(result)
        own = {id(x): x for x in leaves if tf.is_symbolic_tensor(x) and x.graph is graph}
        results[:] = result, leaves, own
        return list(own.values())

    traced.__name__ = traced.__qualname__ = name
    # What is padded may hold NaN, and XLA has no op for `enable_check_numerics`.
    with tf.device(device), tf_private.unrecorded(), tf_private.without_op_callbacks():
        compiled = tf.function(traced, jit_compile=True, autograph=False).get_concrete_function()
        with ordering.unclustered():
            outputs = compiled()
    result, leaves, own = results
    by_id = dict(zip(own, outputs, strict=True))
    return tf.nest.pack_sequence_as(result, [by_id.get(id(x), x) for x in leaves])


def padded(tensors: Sequence[tf.Tensor], fills: Sequence[int]) -> list[tf.Tensor]:
    """Lengthens each tensor to a power of two, with rows that hold its entry of `fills`.

    Only the first axis of a tensor may vary. A traced tensor of static length is returned as it is.

    In a traced function a padded length never shrinks from one call to the next. Otherwise, tensors
    whose lengths vary independently would have a program compiled for each combination of them.
    """
    places = [i for i, x in enumerate(tensors) if tf.executing_eagerly() or x.shape[0] is None]
    result = list(tensors)
    if not places:
        return result
    varying = [tensors[i] for i in places]
    shapes = []
    for tensor in varying:
        with tf.device(tensor.device):
            shapes.append(tf.shape(tensor, tf.int32))
    with tf.device(HOST):
        ranks = [x.shape.rank for x in varying]
        sizes = tf.concat(shapes, 0) if shapes[1:] else shapes[0]
        is_length = [axis == 0 for rank in ranks for axis in range(rank)]
        buckets = tf.raw_ops.Bucketize(input=sizes, boundaries=[n + 1 for n in _LENGTHS[:-1]])
        wanted = _never_less(tf.gather(_LENGTHS, buckets))
        added = tf.where(is_length, wanted - sizes, sizes) if max(ranks) > 1 else wanted - sizes
        added = tf.split(added, ranks) if ranks[1:] else [added]
    for i, tensor, shape in zip(places, varying, added, strict=True):
        with tf.device(tensor.device):  # Not `tf.pad`, which has no GPU kernel for int64.
            result[i] = tf.concat([tensor, tf.fill(shape, tf.constant(fills[i], tensor.dtype))], 0)
        result[i].set_shape([None, *tensor.shape[1:]])
    return result


def _never_less(lengths: tf.Tensor) -> tf.Tensor:
    """Returns the most that each entry of a vector has been, in any call of the traced function."""
    if tf.executing_eagerly():
        return lengths
    # A hash table without a name belongs to its op, so nothing has to create, save or free it.
    table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int32, value_dtype=tf.int32)
    tf_private.run_independently(table.op)
    keys = tf.constant(list(range(lengths.shape[0])))
    so_far = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=0)
    most = tf.maximum(lengths, so_far)
    tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=most)
    most.set_shape(lengths.shape)
    return most
