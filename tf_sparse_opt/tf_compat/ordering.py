"""Under XLA, making each write wait for the reads before it, so that it happens in place.

XLA copies a whole variable if some read of the old value might still be to come. It orders ops only
by their data, and it may repeat a gather inside each of its users. So every read ends in a barrier,
past which XLA cannot move a gather, and the next write takes its indices through another barrier.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence

import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private, xla_ops

_EVERY_VARIABLE = None
_CALLS = ("StatefulPartitionedCall", "If", "Case", "While")


def finish_read(variable: tf.Variable, values: Tensor) -> Tensor:
    """Ends a read of the variable in a barrier. Use the result in place of `values`."""
    # `tf.vectorized_map` cannot convert a barrier.
    if tf_private.in_xla() and not tf_private.in_vectorized_map():
        (values,) = xla_ops.barrier([values])
        _pending().setdefault(id(variable.handle), []).append(values)
    return values


def begin_step(gradients: Sequence[Tensor]) -> None:
    """Makes a step's writes wait for its gradients, and for reads in inner functions.

    A read inside a called function, a branch or a loop shows only in the results of that op.
    """
    operations = tf.compat.v1.get_default_graph().get_operations()
    calls = (op for op in operations if op.type in _CALLS)
    readers = (op for op in calls if any(x.dtype == tf.resource for x in op.inputs))
    results = [x for op in readers for x in op.outputs if x.dtype.is_floating]
    write_only_after([*gradients, *results])


def write_only_after(tensors: Sequence[Tensor]) -> None:
    """Under XLA, makes all later writes of variables wait for these tensors."""
    if not tf_private.in_xla() or not tensors:
        return
    # XLA drops from a barrier what nothing else uses, so a zero is computed from them.
    firsts = (x[(slice(1),) * (x.shape.rank or 0)] for x in xla_ops.barrier(tensors))
    any_zero = tf.reduce_any([tf.reduce_any(tf.equal(x, tf.zeros([], x.dtype))) for x in firsts])
    zero = tf.minimum(tf.cast(any_zero, tf.int64), integer(0))
    _pending()[_EVERY_VARIABLE] = [sum(_pending().get(_EVERY_VARIABLE, ()), zero)]


def after_reads(variables: Iterable[tf.Variable], numbers: Tensor) -> Tensor:
    """Returns `numbers` unchanged, but only once all earlier reads of the variables are done.

    A write that uses the result thus follows those reads.
    """
    if not tf_private.in_xla():
        return numbers
    keys = [id(variable.handle) for variable in variables]
    zeros, reads = (
        [each for pending in _in_reach() for key in wanted for each in pending.get(key, ())]
        for wanted in ([_EVERY_VARIABLE], keys)
    )
    for key in keys:
        _pending().pop(key, None)  # Later writes follow this one.
    numbers = sum((tf.cast(zero, numbers.dtype) for zero in zeros), numbers)
    return xla_ops.barrier([numbers, *reads])[0] if reads else numbers


def in_one_kernel(gate: Tensor) -> Tensor:
    """Returns the gate unchanged. Under XLA, the small updates that use it then share a kernel.

    XLA merges the users of a vector, but gives each user of a scalar a kernel of its own.
    """
    return xla_ops.barrier([tf.stack([gate, gate])])[0][0] if tf_private.in_xla() else gate


def unclustered() -> contextlib.AbstractContextManager[object]:
    """Keeps ops out of `--tf_xla_auto_jit`'s clusters, which copy each variable that they write."""
    if tf.executing_eagerly() or tf_private.in_xla():
        return contextlib.nullcontext()
    return tf.xla.experimental.jit_scope(compile_ops=False)


def _pending() -> dict[Hashable, list[Tensor]]:
    """The reads of the current graph that no write has followed yet, by variable."""
    return tf_private.once_per_graph(__name__, dict)


def _in_reach() -> Iterator[dict[Hashable, list[Tensor]]]:
    """Yields `_pending` for the current loop or branch, and for those around it in its function."""
    for graph in tf_private.traced_graphs():
        yield tf_private.once_per_graph(__name__, dict, graph)
        if not graph.is_control_flow_graph:
            return
