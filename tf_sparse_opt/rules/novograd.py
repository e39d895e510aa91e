"""NovoGrad (Ginsburg et al., 2019)."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.rules.base import Hyper, Number, Rule, Slot, Tensor
from tf_sparse_opt.rules.idle import Coasting, Idle
from tf_sparse_opt.rules.signature import DEFAULT_EPSILON, FRACTION, NON_NEGATIVE, Signature


class NovoGrad(Rule):
    kernel = "novograd"
    owns_weight_decay = True

    class Coefficients(NamedTuple):
        gradient_rate: Number
        decay_rate: Number
        beta_1: Number

    def __init__(self, amsgrad: bool) -> None:
        self.slots = (Slot("m"), Slot("v", "variable"), *[Slot("vhat", "variable")] * amsgrad)

    def coefficients(self, h: Hyper, step: Tensor) -> Hyper:
        return h

    def begin_variable(self, c: Hyper, square_sum: Tensor, *slots: Tensor) -> tuple[Any, ...]:
        v, *peak = slots
        # The average starts at the first gradient that is not zero, whenever that comes.
        started = tf.cast(v > 0, tf.float64)
        memory = started * c["beta_2"]
        v = memory * v + (1 - memory) * square_sum
        peak = [tf.maximum(old, v) for old in peak]
        rate = c["learning_rate"] * (1 - started * (c["grad_averaging"] * c["beta_1"]))
        norm = tf.sqrt(peak[0] if peak else v) + c["epsilon"]
        return self.Coefficients(rate / norm, rate * c["weight_decay"], c["beta_1"]), v, *peak

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        m = c.beta_1 * slots[0] - (c.gradient_rate * g + c.decay_rate * w)
        return w + m, m

    def idle(self) -> Idle:
        return Coasting(self, takes_l2=False)  # With `l2`, the norm needs every row.


class NovoGradSignature(Signature):
    """NovoGrad: momentum on a gradient that is normalised variable by variable.

        v = beta_2 * v + (1 - beta_2) * |g|**2          # starts at the first |g|**2 above 0
        u = g / (sqrt(v) + epsilon) + weight_decay * w
        u *= 1 - beta_1                                 # with `grad_averaging`, once `v` started
        m = beta_1 * m - learning_rate * u
        w += m

    On a sparse gradient, decay and momentum reach only the gathered rows, unless `idle_rows`
    says otherwise.

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        beta_1: The momentum, in [0, 1].
        beta_2: The decay of `v`, in [0, 1].
        epsilon: Keeps the denominator above zero.
        weight_decay: The term above; Keras's decoupled decay is not applied as well. See also
            `exclude_from_weight_decay`.
        grad_averaging: Whether `m` is an average of `u` rather than a sum.
        amsgrad: Whether to divide by the largest `v` so far.
        name: The optimizer's name.
        **kwargs: The options of every Keras optimizer, and `idle_rows`, `fused`, `l2` and
            `master_weights`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.NovoGrad(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.9 1. ]
    """

    amsgrad: bool

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float | None = 1e-7,
        weight_decay: Any = 0.0,
        grad_averaging: bool = False,
        amsgrad: bool = False,
        name: str = "NovoGrad",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, name=name, **kwargs)
        self._hyperparameter("beta_1", beta_1, FRACTION)
        self._hyperparameter("beta_2", beta_2, FRACTION)
        self._epsilon(epsilon or DEFAULT_EPSILON)
        decay = 0.0 if weight_decay is None else weight_decay
        self._hyperparameter("weight_decay", decay, NON_NEGATIVE)
        self._hyperparameter("grad_averaging", grad_averaging)
        self._setting("amsgrad", amsgrad)
        self._ready()

    def _make_rule(self) -> Rule:
        return NovoGrad(self.amsgrad)
