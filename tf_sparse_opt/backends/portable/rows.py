"""Reading rows of a variable, also where TensorFlow cannot transform its sparse read."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import ordering, tf_private


def read_rows(variable: tf.Variable, ids: Tensor) -> Tensor:
    """The rows. Their gradient with respect to the variable is `tf.IndexedSlices`."""
    # The sparse read has no forward-mode derivative. A tangent has the size of the table anyway.
    if tf_private.has_tangent(variable) or _would_become_a_loop():
        return tf.gather(variable.read_value(), ids)
    rows = variable.sparse_read(ids)
    is_served = tf_private.in_saved_model() and not tf_private.under_tape()
    return rows if is_served else ordering.finish_read(variable, rows)


def _would_become_a_loop() -> bool:
    """Whether `tf.vectorized_map` would fall back on a loop, whose gradient is dense."""
    return not tf_private.vectorizes_sparse_reads() and tf_private.in_vectorized_map()
