"""Keeping TensorFlow's graph optimizer from regrouping arithmetic. It rests on private names.

Grappler turns `a * (b * x)` into `(a * b) * x`, and regroups sums and roots likewise, wherever the
inner result has no other user and lies on the same device. So the same formula may round
differently for two copies of a variable, as it does if only the first one's gradient is measured.
Grappler merges no op that it is told to preserve.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_opt.tf_compat.tf_private import with_op_callback

#: The ops that Grappler may merge into their user in a way that changes the rounding.
_MERGEABLE = frozenset({"Add", "AddV2", "AddN", "Sub", "Mul", "Div", "RealDiv", "Sqrt"})
PRESERVED = "_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True)


@contextlib.contextmanager
def as_written(wanted: bool = True) -> Iterator[None]:
    """Within the block, the arithmetic that this thread traces keeps the order of the source."""
    if not wanted or tf.executing_eagerly():
        yield
        return

    def preserve(
        kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        is_mergeable = graph is not None and tf.compat.as_str(kind) in _MERGEABLE
        if is_mergeable and inputs[0].dtype.is_floating:
            graph.get_operation_by_name(op_name)._set_attr(*PRESERVED)
        # The next callback is given this result, and the wrappers of ops need a list.
        return None if outputs is None else list(outputs)

    with with_op_callback(preserve):
        yield
