"""Under XLA, making each write wait for the reads before it, so that it happens in place.

XLA copies a whole variable if some read of the old value might still be to come. It knows no order
but that of the data, and it may repeat a gather inside each of its users. So every read ends in a
barrier, which it cannot move a gather past, and the next write takes its indices through another.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence

import tensorflow as tf

from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.types import Tensor

_EVERY_VARIABLE = None


def finish_read(variable: tf.Variable, values: Tensor) -> Tensor:
    """The values, which were just taken from the variable. Use only the result."""
    if not tf_private.in_xla():
        return values
    (values,) = tf_private.barrier([values])
    _pending().setdefault(id(variable.handle), []).append(values)
    return values


def write_only_after(tensors: Sequence[Tensor]) -> None:
    """No variable is written before these exist. That covers reads in other functions."""
    if tf_private.in_xla() and tensors:
        earlier = _pending().get(_EVERY_VARIABLE, [tf.constant(0)])
        _pending()[_EVERY_VARIABLE] = tf_private.barrier([*earlier, *tensors])[:1]


def after_reads(variable: tf.Variable, tensor: Tensor) -> Tensor:
    """The tensor, for a write that depends on it."""
    if not tf_private.in_xla():
        return tensor
    keys = _EVERY_VARIABLE, id(variable.handle)
    reads = [read for pending in _in_reach() for key in keys for read in pending.get(key, ())]
    _pending().pop(keys[1], None)  # Later writes follow this one.
    return tf_private.barrier([tensor, *reads])[0] if reads else tensor


def unclustered() -> contextlib.AbstractContextManager[object]:
    """Keeps ops from `--tf_xla_auto_jit`, whose clusters copy each variable that they write."""
    if tf.executing_eagerly() or tf_private.in_xla():
        return contextlib.nullcontext()
    return tf.xla.experimental.jit_scope(compile_ops=False)


def _pending() -> dict[Hashable, list[Tensor]]:
    return tf_private.once_per_graph(__name__, dict)


def _in_reach() -> Iterator[dict[Hashable, list[Tensor]]]:
    """The reads of the function being traced, from its innermost loop or branch outwards."""
    for graph in tf_private.traced_graphs():
        yield tf_private.once_per_graph(__name__, dict, graph)
        if not graph.is_control_flow_graph:
            return
