"""Adam (Kingma and Ba, 2015) and AMSGrad (Reddi et al., 2018), under their three names."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.rules.adam_idle import AdamIdle
from tf_sparse_opt.rules.base import Hyper, Number, Rule, Slot, Tensor
from tf_sparse_opt.rules.signature import BELOW_ONE, DEFAULT_EPSILON, Signature


class Adam(Rule):
    class Coefficients(NamedTuple):
        rate: Number
        one_minus_beta_1: Number
        one_minus_beta_2: Number
        epsilon: Number

    def __init__(self, amsgrad: bool) -> None:
        self.amsgrad = amsgrad
        self.kernel = "amsgrad" if amsgrad else "adam"
        self.slots = (Slot("m"), Slot("v", paired=True), *[Slot("vhat")] * amsgrad)

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        beta_1, beta_2 = h["beta_1"], h["beta_2"]
        rate = h["learning_rate"] * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
        return self.Coefficients(rate, 1 - beta_1, 1 - beta_2, h["epsilon"])

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        m, v, *peak = slots
        m += c.one_minus_beta_1 * (g - m)
        v += c.one_minus_beta_2 * (tf.square(g) - v)
        peak = [tf.maximum(peak[0], v)] if self.amsgrad else []
        return w - c.rate * m / (tf.sqrt(peak[0] if peak else v) + c.epsilon), m, v, *peak

    def idle(self) -> AdamIdle:
        return AdamIdle(self.amsgrad)


class AdamSignature(Signature):
    """Adam, at a cost that follows the rows a batch touches.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        beta_1: The decay of `m`, in [0, 1).
        beta_2: The decay of `v`, in [0, 1).
        epsilon: Keeps the denominator above zero.
        amsgrad: Whether to divide by the largest `v` so far.
        **kwargs: The options of every Keras optimizer, and `idle_rows`, `fused`, `l2` and
            `master_weights`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Adam(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.9 1. ]
    """

    amsgrad: bool

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._hyperparameter("beta_1", beta_1, BELOW_ONE)
        self._hyperparameter("beta_2", beta_2, BELOW_ONE)
        self._epsilon(epsilon)
        self._setting("amsgrad", amsgrad)
        self._ready()

    def _make_rule(self) -> Rule:
        return Adam(self.amsgrad)


class AdamWSignature(AdamSignature):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        w -= learning_rate * weight_decay * w           # then the step of `Adam`

    By default only rows with a gradient decay. `idle_rows="defer"` gives the results of the dense
    optimizer at nearly the same cost.

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        weight_decay: At least 0. See also `exclude_from_weight_decay`.
        beta_1, beta_2, epsilon, amsgrad, **kwargs: As for `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> optimizer = tso.AdamW(0.1, weight_decay=0.5)
    >>> optimizer.apply([tf.IndexedSlices(tf.ones(1), tf.constant([0]))], [w])
    >>> print(w.numpy().round(4))
    [0.85 1.  ]
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: Any = 0.004,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if weight_decay is None:
            raise ValueError("`weight_decay` must be a number. Received: weight_decay=None")
        kwargs["weight_decay"] = weight_decay
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, *args, **kwargs)


class LazyAdamSignature(AdamSignature):
    """`Adam` under the name and with the arguments that it has in TensorFlow Addons.

    Rows without a gradient, and their moments, stay as they are.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.LazyAdam(0.1).apply([tf.IndexedSlices(tf.ones(1), tf.constant([0]))], [w])
    >>> print(w.numpy().round(4))
    [0.9 1. ]
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float | None = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        **kwargs: Any,
    ) -> None:
        epsilon = epsilon or DEFAULT_EPSILON
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, name=name, **kwargs)
