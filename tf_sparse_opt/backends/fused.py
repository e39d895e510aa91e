"""What the back ends with kernels of their own have in common."""

from __future__ import annotations

import abc
import math

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.checks import after_checks, require
from tf_sparse_opt.core.scalars import times
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import tf_private

_PART_OF_STEP = "part of a step"


def declare_step() -> None:
    """Declares that the function being traced is part of a step, though no tape can see it."""
    tf_private.notes_of_function().add(_PART_OF_STEP)


def reads_may_be_fused(*inputs: tf.Variable | Tensor | None, in_any_step: bool = False) -> bool:
    """Whether a read of these inputs may use this package's kernels here.

    A traced function that does not train may be frozen or converted, so it gets only stock ops.
    With `in_any_step`, the steps of `predict` and `evaluate` get the kernels too. The kernels have
    no vectorised form, and no forward-mode derivative.
    """
    stays = tf_private.in_step() if in_any_step else tf_private.under_tape()
    stays = stays or _PART_OF_STEP in tf_private.notes_of_function()
    if not (stays or tf.executing_eagerly() or kernels.in_use()) or tf_private.in_vectorized_map():
        return False
    return not any(tf_private.has_tangent(x) for x in inputs if x is not None)


def differ(pooled: Tensor, again: Tensor) -> Tensor:
    """Whether pooling some bags again has given other rows, which shows that the table changed."""
    # A catch-up since the lookup may have changed the rounding, and so may the order in which a GPU
    # adds. One bag's sum can be far smaller than its terms, so all bags set the scale.
    with tf_private.unrecorded():
        slack = 1e-5 * tf.reduce_max(tf.abs(pooled))
        return tf.reduce_any(tf.abs(again - pooled) > slack)


def if_unchanged(gradient: Tensor, has_changed: Tensor, name: str) -> Tensor:
    """Returns the gradient of the ids' weights, unless the table has changed since the lookup.

    In that case it raises or, under XLA, returns NaN.
    """
    if tf_private.in_xla():
        return tf.where(has_changed, tf.constant(math.nan, gradient.dtype), gradient)
    message = (
        f"Variable '{name}' has changed since it was pooled, so the gradient of the ids' "
        "weights is lost. Take all gradients before you apply any."
    )
    with after_checks(require(~has_changed, [message])):
        return tf.identity(gradient)


class UnsummedGradient(Gradient):
    """A gradient whose duplicates a kernel adds up as it reaches each row, with no stored sum."""

    values: Tensor
    _plain_square_sum: Tensor | None = None

    def is_finite(self, parameter: Parameter) -> Tensor:
        # Squares of finite float64 values can overflow. Zero times them cannot, and keeps a NaN.
        if self.values.dtype == tf.float64:
            return tf.math.is_finite(self._measure(parameter, Transform(scale=0.0)))
        return tf.math.is_finite(self.square_sum(parameter, Transform()))

    def square_sum(self, parameter: Parameter, transform: Transform) -> Tensor:
        if transform.limit != math.inf or transform.l2:
            return self._measure(parameter, transform)
        # One pass serves the finite check, the clipping and the rule's norm.
        if self._plain_square_sum is None:
            self._plain_square_sum = self._measure_plainly(parameter)
        factor = times(transform.scale, transform.shrink)
        return times(times(factor, factor), self._plain_square_sum)

    def _measure_plainly(self, parameter: Parameter) -> Tensor:
        """The squared norm of the gradient as it is, without any transform."""
        return self._measure(parameter, Transform())

    @abc.abstractmethod
    def _measure(self, parameter: Parameter, transform: Transform) -> Tensor:
        """Computes `square_sum` by a pass over the gradient."""
