"""Keeping the error for a bad id from cancelling a write on another device. It uses private names.

When an op raises, TensorFlow cancels the calls and the copies between devices that have yet to
finish. A keyed lookup admits keys on the host and then writes their rows on a GPU. So another
lookup's error would leave keys with rows that were never written, or written in only some copies.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_opt.tf_compat import ancestry, tf_private

#: The ops that raise for a bad id.
_CHECKS = frozenset({"Assert", "TsoGather", "TsoPool"})


def raise_only_after(handles: Sequence[tf.Tensor]) -> None:
    """Makes the checks that are traced so far wait for the calls so far that use these handles.

    A check on which such a call depends is left as it is, since it comes before the call's inputs.
    """
    wanted = set(map(id, handles))
    for graph in tf_private.traced_graphs():
        operations = graph.get_operations()
        checks = [op for op in operations if op.type in _CHECKS]
        calls = [
            op
            for op in (operations if checks else ())
            if op.type == "StatefulPartitionedCall"
            and any(id(ancestry.outermost(tensor)) in wanted for tensor in op.inputs)
        ]
        earlier = _before(calls, operations) if calls else checks
        for check in (check for check in checks if check not in earlier):
            check._add_control_inputs(calls)


def _before(targets: Sequence[tf.Operation], operations: list[tf.Operation]) -> set[tf.Operation]:
    """Returns the ops that some target may have to wait for, once their function is complete.

    A function then also runs in order the ops that use one resource, and the other stateful ops.
    """
    previous: dict[tf.Operation, list[tf.Operation]] = {}
    last: dict[object, tf.Operation] = {}
    for op in operations:
        chains: list[object] = [x.ref() for x in op.inputs if x.dtype == tf.resource]
        if not chains and op._is_stateful and "_independent_side_effects" not in op.node_def.attr:
            chains = [None]
        previous[op] = [last[chain] for chain in chains if chain in last]
        last |= dict.fromkeys(chains, op)
    found, waiting = set(), list(targets)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs, *previous[op]]
    return found
