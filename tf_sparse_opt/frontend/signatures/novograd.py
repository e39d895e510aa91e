"""The constructor and docstring of `NovoGrad`."""

from __future__ import annotations

from typing import Any

from tf_sparse_opt.core.ranges import FRACTION, NON_NEGATIVE
from tf_sparse_opt.frontend.signatures.base import DEFAULT_EPSILON, Signature
from tf_sparse_opt.rules.novograd import NovoGrad


class NovoGradSignature(Signature):
    """NovoGrad: momentum on a gradient that is normalised variable by variable.

        v = beta_2 * v + (1 - beta_2) * |g|**2          # starts at the first |g|**2 above 0
        u = g / (sqrt(v) + epsilon) + weight_decay * w
        u *= 1 - beta_1                                 # with `grad_averaging`, once `v` started
        m = beta_1 * m - learning_rate * u
        w += m

    `v` is one number for each variable. By default, decay and momentum reach only the rows that
    have a gradient; `idle_rows` changes that.

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        beta_1: The momentum, in [0, 1].
        beta_2: The decay of `v`, in [0, 1].
        epsilon: Keeps the denominator above zero.
        weight_decay: The factor of `w` in the formula. It replaces Keras's decoupled decay.
            `exclude_from_weight_decay` exempts variables from it.
        grad_averaging: If True, `m` is a moving average of the steps. If False, it is their
            decaying sum.
        amsgrad: If True, divide by the largest `v` so far, instead of the current one.
        name: The optimizer's name.
        **kwargs: The options that all optimizers share, such as `idle_rows`: see `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.NovoGrad(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.9 1. ]
    """

    _is_lazy = True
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
        self._constant("amsgrad", amsgrad)
        self._check_combination()

    def _make_rule(self) -> NovoGrad:
        return NovoGrad(self.amsgrad)
