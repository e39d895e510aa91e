"""What a layer's `add_loss` needs on several replicas."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.tf_compat import tf_private


def mean_over(losses: Tensor, count: Tensor) -> Tensor:
    """The sum of the losses over their count, which may be 0. `count_behind` gives that count."""
    mean = tf.reduce_sum(losses) / tf.cast(tf.maximum(count, 1), losses.dtype)
    mean._tso_count = count
    return mean


def count_behind(loss: Tensor) -> Tensor | None:
    return getattr(loss, "_tso_count", None)


def before_merge_call() -> None:
    """Keeps the other replicas, which run meanwhile, from replacing the losses of this call."""
    model = keras_private.outermost_layer()
    if model is not None and tf_private.local_replica() is not None:
        keras_private.keep_losses_apart(model)
