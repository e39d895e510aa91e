"""Finding the cast in a traced function that may have made distinct integers equal."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat.ancestry import inputs_of

#: The ops that only move values around, each with the inputs from which it takes them.
_MOVES = {
    **dict.fromkeys(["Cast", "EnsureShape", "Identity", "StopGradient"], slice(1)),
    **dict.fromkeys(["BroadcastTo", "ExpandDims", "Reshape", "Squeeze", "Tile"], slice(1)),
    **dict.fromkeys(["GatherNd", "GatherV2", "Slice", "SplitV", "StridedSlice"], slice(1)),
    **dict.fromkeys(["Pad", "PadV2", "ReverseV2", "Roll", "Transpose", "Unpack"], slice(1)),
    **dict.fromkeys(["RaggedTensorToTensor", "SparseReorder", "Split"], slice(1, 2)),
    **dict.fromkeys(["Select", "SelectV2"], slice(1, None)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
    "RaggedGather": slice(-2, -1),
    "RaggedTensorToSparse": slice(-1, None),
    "SparseToDense": slice(2, 3),
}


def lossy_cast(integers: Tensor) -> tuple[tf.DType, tf.DType] | None:
    """Searches the graph behind some integers for a cast from floats or from wider integers.

    Returns the source and target dtypes of such a cast, or None. The cast of a computed value, such
    as a bucket's number, is taken to be intended. The search ends at a hash, and at the arguments
    of the function. An eager tensor has no graph to search.
    """
    waiting: list[tuple[Tensor, Any]] = [(integers, None)]
    seen = set()
    while waiting:
        tensor, cast = waiting.pop()
        if (place := (tensor.ref(), cast)) in seen:
            continue
        seen.add(place)
        inputs = inputs_of(tensor)
        kind = tensor.op.type if inputs else None
        if kind == "Cast" and _loses(inputs[0].dtype, tensor.dtype):
            cast = inputs[0].dtype, tensor.dtype
        if kind in _MOVES:
            waiting += [(each, cast) for each in inputs[_MOVES[kind]]]
        elif kind == "Placeholder":
            waiting += [(each, cast) for each in inputs]
        elif cast and not any(each.dtype.is_numeric for each in inputs) and not _is_literal(tensor):
            return cast
        elif not tensor.dtype.is_floating and kind not in ("Shape", "Size"):
            # Arithmetic, such as an offset, does not part keys that are equal already.
            waiting += [(x, None) for x in inputs if x.dtype == tensor.dtype or kind == "AsString"]
    return None


def _loses(source: tf.DType, target: tf.DType) -> bool:
    return bool(target.is_integer and (source.is_floating or source.size > target.size))


def _is_literal(tensor: Tensor) -> bool:
    """Whether the tensor is a scalar constant of the program, such as a padding value."""
    return tf.is_symbolic_tensor(tensor) and tensor.op.type == "Const" and tensor.shape.rank == 0
