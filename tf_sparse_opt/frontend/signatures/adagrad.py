"""The constructor and docstring of `Adagrad` and `RowwiseAdagrad`."""

from __future__ import annotations

from typing import Any

from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.frontend.signatures.base import Signature
from tf_sparse_opt.rules.adagrad import Adagrad
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.rowwise_adagrad import RowwiseAdagrad


class AdagradSignature(Signature):
    """Adagrad, at a cost that follows the rows a batch touches.

        h += g**2
        w -= learning_rate * g / sqrt(h + epsilon)      # in `legacy`: / (sqrt(h) + epsilon)

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        initial_accumulator_value: The first value of `h`. The default is Keras's. If the loss is
            a mean over a large batch, a table's squared gradients are far smaller than that, and
            its rows barely move. Pass `1e-8` for such a table.
        epsilon: Keeps the denominator above zero.
        **kwargs: The options that all optimizers share, such as `idle_rows`: see `Adam`.

    Example:

    >>> w = tf.Variable([1.0, 1.0])
    >>> tso.Adagrad(0.1).apply([tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]))], [w])
    >>> print(w.numpy().round(4))
    [0.9012 1.    ]
    """

    _is_lazy_in_keras_2 = True
    initial_accumulator_value: float

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self._constant("initial_accumulator_value", initial_accumulator_value, NON_NEGATIVE)
        self._epsilon(epsilon)
        self._check_combination()

    def _make_rule(self) -> Rule:
        return Adagrad(self.initial_accumulator_value, epsilon_inside=not self._keras_2)


class RowwiseAdagradSignature(AdagradSignature):
    """Adagrad with one accumulator per row, so that its state is far smaller than the table.

        h += mean(g**2)                                 # over the row
        w -= learning_rate * g / (sqrt(h) + epsilon)

    A row is the slice at one index of axis 0, so each element of a vector is a row. By default,
    rows without a gradient stay as they are.

    Args:
        learning_rate: A number, a schedule, or a callable without arguments.
        initial_accumulator_value: The first value of `h`. With the default of 0, which is
            FBGEMM's, the size of a step does not depend on the scale of the loss.
        epsilon: Keeps the denominator above zero.
        **kwargs: The options that all optimizers share, such as `idle_rows`: see `Adam`.

    Example:

    >>> w = tf.Variable(tf.ones([2, 2]))
    >>> optimizer = tso.RowwiseAdagrad(0.5)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([[1.0, 7.0]]), tf.constant([0]))], [w])
    >>> print(w.numpy().round(4))
    [[0.9 0.3]
     [1.  1. ]]
    """

    _is_lazy = True

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, initial_accumulator_value, epsilon, *args, **kwargs)

    def _make_rule(self) -> Rule:
        return RowwiseAdagrad(self.initial_accumulator_value)
