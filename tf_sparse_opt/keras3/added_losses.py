"""Mean losses that remember their count, so that a strategy can weigh each replica's mean."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor


def mean_over(losses: Tensor, count: Tensor) -> Tensor:
    """The sum of `losses` divided by `count`, or by 1 if that is 0. See also `count_of_mean`."""
    mean = tf.reduce_sum(losses) / tf.cast(tf.maximum(count, 1), losses.dtype)
    mean._tso_count = count
    return mean


def count_of_mean(loss: Tensor) -> Tensor | None:
    """The `count` of a loss that `mean_over` returned. None for any other loss."""
    return getattr(loss, "_tso_count", None)
