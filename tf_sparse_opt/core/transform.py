"""What the options do to a gradient and a weight before the rule sees them."""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.scalars import is_fixed_at
from tf_sparse_opt.core.types import Number, Tensor


class Transform(NamedTuple):
    """The numbers that unscale, clip and regularise a gradient, and that decay a weight.

    Its fields must match those of `Transform` in kernels/math/transform.h, in order.
    """

    #: Undoes loss scaling, and takes the mean of accumulated gradients.
    scale: Number = 1.0
    #: The optimizer's `clipvalue`: the largest magnitude of an element of the gradient.
    limit: float = math.inf
    #: The factor by which the gradient is clipped to a norm.
    shrink: Number = 1.0
    #: The multiple of the weight that is added to the gradient.
    l2: float = 0.0
    #: The learning rate times the decoupled weight decay.
    decay: Number = 0.0

    def gradient(self, g: Tensor, w: Tensor | None) -> Tensor:
        """Returns the gradient `g` as the rule is to see it. Only `l2` needs the weights `w`."""
        g = g if is_fixed_at(self.scale, 1) else g * self.scale
        if self.limit != math.inf:
            g = tf.clip_by_value(g, -self.limit, self.limit)
        g = g if is_fixed_at(self.shrink, 1) else g * self.shrink
        return g + self.l2 * w if self.l2 else g  # type: ignore[operator]

    def weight(self, w: Tensor) -> Tensor:
        """Returns the weights after decoupled weight decay."""
        return w if is_fixed_at(self.decay, 0) else w - self.decay * w
