"""`Signature`, the base of the mixins that declare the arguments of each optimizer."""

from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_sparse_opt.core.ranges import NON_NEGATIVE
from tf_sparse_opt.frontend.optimizer import FrontEnd

#: The value that TensorFlow Addons and Keras 2 use in place of an `epsilon` of None or 0.
DEFAULT_EPSILON = 1e-7


class Signature(FrontEnd):
    """Base of the mixins that give an optimizer its constructor, docstring and rule.

    A public optimizer derives from a signature and then from a front end's `SparseOptimizer`. The
    signature's constructor passes the learning rate and the shared options on to that class,
    declares each argument of the rule with `_hyperparameter` or `_constant`, and ends with
    `_check_combination()`.
    """

    #: Whether the front end is Keras 2, some of whose formulas differ.
    _keras_2: ClassVar[bool]
    #: Whether `idle_rows="auto"` skips idle rows, as the class that this one replaces does: in both
    #: front ends, or only in Keras 2.
    _is_lazy: ClassVar[bool] = False
    _is_lazy_in_keras_2: ClassVar[bool] = False
    #: Keras 3 saves one slot for all variables, and then the next slot. The slots named here are
    #: exceptions: each directly follows the previous slot of the same variable.
    _paired_slots: ClassVar[tuple[str, ...]] = ()
    #: Whether the stock Keras 3 class has one more scalar variable, as Nadam has, whose value this
    #: class computes from the step count.
    _stock_has_a_scalar: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Gives a class without a docstring that of its first base, which is its signature."""
        super().__init_subclass__(**kwargs)
        cls.__doc__ = cls.__doc__ or cls.__mro__[1].__doc__

    def _auto_mode(self) -> str:
        """Returns "skip" if the class that this one replaces skips idle rows, else "auto"."""
        return "skip" if self._is_lazy or (self._keras_2 and self._is_lazy_in_keras_2) else "auto"

    def _from_stock_slots(self, slots: dict[str, Any]) -> dict[str, Any]:
        """Converts one variable's slot values, by name, from the stock Keras 3 class to ours."""
        return slots

    def _epsilon(self, epsilon: float | None) -> None:
        """Declares `epsilon`. Keras 2 takes None and 0 to mean the default."""
        if self._keras_2:
            epsilon = epsilon or DEFAULT_EPSILON
        self._constant("epsilon", epsilon, NON_NEGATIVE)


def may_be_nonzero(value: Any) -> bool:
    """Returns False only for a plain 0. A tensor or a callable may change later."""
    return callable(value) or tf.is_tensor(value) or value != 0
