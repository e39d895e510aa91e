"""The arguments of `Adam` and its relatives."""

from __future__ import annotations

from typing import Any, ClassVar

from tf_sparse_opt.core.ranges import BELOW_ONE
from tf_sparse_opt.frontend.signatures.base import DEFAULT_EPSILON, Signature
from tf_sparse_opt.rules.adam import Adam
from tf_sparse_opt.rules.adamax import Adamax
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.nadam import Nadam
from tf_sparse_opt.rules.rowwise_adam import RowwiseAdam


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
    _paired_slots: ClassVar[tuple[str, ...]] = ("v",)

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
        self._constant("amsgrad", amsgrad)
        self._ready()

    def _make_rule(self) -> Rule:
        return Adam(self.amsgrad)


class AdamWSignature(AdamSignature):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        w -= learning_rate * weight_decay * w           # then the step of `Adam`

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        weight_decay: At least 0. See also `exclude_from_weight_decay`.
        beta_1, beta_2, epsilon, amsgrad, **kwargs: As for `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> optimizer = tso.AdamW(0.1, weight_decay=0.5)
    >>> optimizer.apply([tf.IndexedSlices(tf.ones(1), tf.constant([0]))], [w])
    >>> print(w.numpy().round(4))
    [0.85 0.95]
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

    _is_lazy = True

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


class _Betas(Signature):
    """Adam's arguments, without `amsgrad`."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._hyperparameter("beta_1", beta_1, BELOW_ONE)
        self._hyperparameter("beta_2", beta_2, BELOW_ONE)
        self._epsilon(epsilon)
        self._ready()


class RowwiseAdamSignature(_Betas):
    """Adam with one `v` for each row, so that its state is half as large.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * mean(g**2)      # over the row
        w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    A row is all that lies at one index of axis 0; in a vector, one element.

    Args:
        learning_rate, beta_1, beta_2, epsilon, **kwargs: As for `Adam`.

    Example:

    >>> w = tf.Variable(tf.ones([2, 2]))
    >>> optimizer = tso.RowwiseAdam(0.5)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([[1.0, 7.0]]), tf.constant([0]))], [w])
    >>> print(w.numpy().round(4))
    [[0.9 0.3]
     [1.  1. ]]
    """

    _is_lazy = True

    def _make_rule(self) -> Rule:
        return RowwiseAdam()


class AdamaxSignature(_Betas):
    """Adamax, at a cost that follows the rows a batch touches.

        m = beta_1 * m + (1 - beta_1) * g
        u = max(beta_2 * u, abs(g))
        w -= learning_rate / (1 - beta_1**t) * m / (u + epsilon)

    Args:
        learning_rate, beta_1, beta_2, epsilon, **kwargs: As for `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Adamax(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.9 1. ]
    """

    _is_lazy_in_keras_2 = True
    _paired_slots: ClassVar[tuple[str, ...]] = ("squared_norm",)

    def _make_rule(self) -> Rule:
        return Adamax()

    def _from_stock_slots(self, slots: dict[str, Any]) -> dict[str, Any]:
        return {**slots, "squared_norm": slots["squared_norm"] ** 2}


class NadamSignature(_Betas):
    """Adam with Nesterov's momentum, at a cost that follows the rows a batch touches.

        mu(t) = beta_1 * (1 - 0.96**t / 2);  p(t) = mu(1) * ... * mu(t)
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        d = mu(t + 1) * m / (1 - p(t + 1)) + (1 - mu(t)) * g / (1 - p(t))
        w -= learning_rate * d / (sqrt(v / (1 - beta_2**t)) + epsilon)

    In `legacy`, as in Keras 2, the power of 0.96 is `schedule_decay * t`, by default `0.004 * t`.

    Args:
        learning_rate, beta_1, beta_2, epsilon, **kwargs: As for `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Nadam(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.8937 1.    ]
    """

    _paired_slots: ClassVar[tuple[str, ...]] = ("v",)
    _stock_has_a_scalar = True

    def _make_rule(self) -> Rule:
        return Nadam(pace=1.0)

    def _auto_mode(self) -> str:
        return "fade" if self._keras_2 else "auto"
