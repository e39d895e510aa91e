"""Reading rows of a variable, also where TensorFlow cannot transform its sparse read."""

from __future__ import annotations

import re

import tensorflow as tf

from tf_sparse_opt.core import ordering, tf_private
from tf_sparse_opt.core.types import Tensor

#: The name scope in which `tf.vectorized_map` traces its function.
_VECTORIZED = re.compile(r"(^|/)loop_body(_\d+)?(/|$)")


def read_rows(variable: tf.Variable, ids: Tensor) -> Tensor:
    """The rows. Their gradient with respect to the variable is `tf.IndexedSlices`."""
    # The sparse read has no forward-mode derivative. A tangent has the size of the table anyway.
    if tf_private.has_tangent(variable) or _would_become_a_loop():
        return tf.gather(variable.read_value(), ids)
    rows = variable.sparse_read(ids)
    # The barrier has no vectorised form, and is of use only where a step follows.
    if tf_private.in_xla() and tf_private.under_tape() and not in_vectorized_map():
        return ordering.finish_read(variable, rows)
    return rows


def _would_become_a_loop() -> bool:
    """Whether `tf.vectorized_map` would fall back on a loop, whose gradient is dense."""
    return not tf_private.vectorizes_sparse_reads() and in_vectorized_map()


def in_vectorized_map() -> bool:
    return any(_VECTORIZED.search(graph.get_name_scope()) for graph in tf_private.traced_graphs())
