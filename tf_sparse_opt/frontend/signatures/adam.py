"""The constructor and docstring of `Adam` and its relatives."""

from __future__ import annotations

from typing import Any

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

    `w` is the weight, `g` its gradient, and `t` the number of the update, from 1.

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        beta_1: The decay of `m`, in [0, 1).
        beta_2: The decay of `v`, in [0, 1).
        epsilon: Keeps the denominator above zero.
        amsgrad: If True, divide by the largest `v` so far, instead of the current one.
        **kwargs: The options that all of this package's optimizers share. They are Keras's, such as
            `weight_decay`, `clipnorm` and `use_ema`, and the four below.

    Keyword Args:
        idle_rows: What a step does to the rows that have no gradient. `"auto"` (the default) gives
            the results of the class that this one replaces, at the least cost. `"skip"` leaves
            those rows and their slots as they are. `"update"` gives them the dense optimizer's
            step, in a pass over the table. `"defer"` gives each row those steps when it is next
            needed; it needs Keras 3.
        fused: None (the default) uses this package's C++ or CUDA kernels wherever they can run.
            False uses only stock ops. True raises where the kernels cannot run.
        l2: A factor of at least 0. `l2 * w` is added to the gradient, after clipping.
        master_weights: If True, keep a float32 copy of each 16-bit variable, and update that. If
            False (the default), round each update to 16 bits stochastically.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Adam(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.9 1. ]
    """

    amsgrad: bool
    _paired_slots = ("v",)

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
        self._check_combination()

    def _make_rule(self) -> Rule:
        return Adam(self.amsgrad)


class AdamWSignature(AdamSignature):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        w -= learning_rate * weight_decay * w           # then the step of `Adam`

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        weight_decay: At least 0. `exclude_from_weight_decay` exempts variables from it.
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

    By default, the rows without a gradient stay as they are, and so do their `m` and `v`.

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


class _BetasSignature(Signature):
    """The constructor of Adam's relatives: `Adam`'s, without `amsgrad`."""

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
        self._check_combination()


class RowwiseAdamSignature(_BetasSignature):
    """Adam with one `v` for each row, so that its state is half as large.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * mean(g**2)      # over the row
        w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    A row is the slice at one index of axis 0, so each element of a vector is a row. By default,
    rows without a gradient stay as they are.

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


class AdamaxSignature(_BetasSignature):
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
    _paired_slots = ("squared_norm",)

    def _make_rule(self) -> Rule:
        return Adamax()

    def _from_stock_slots(self, slots: dict[str, Any]) -> dict[str, Any]:
        # Keras keeps `u` itself, and this package keeps its square.
        return {**slots, "squared_norm": slots["squared_norm"] ** 2}


class NadamSignature(_BetasSignature):
    """Adam with Nesterov's momentum. A step visits every row, unless you pass `idle_rows="skip"`.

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

    _paired_slots = ("v",)
    _stock_has_a_scalar = True

    def _make_rule(self) -> Rule:
        return Nadam(pace=1.0)

    def _auto_mode(self) -> str:
        # Keras 2's Nadam decays the slots of idle rows, but does not move their weights.
        return "fade" if self._keras_2 else "auto"
