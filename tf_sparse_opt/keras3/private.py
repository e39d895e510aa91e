"""Every private Keras 3 name that the package relies on."""

from __future__ import annotations

import contextlib
import copyreg
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import tensorflow as tf


def tf_variable(variable: Any) -> Any:
    """The TensorFlow variable inside a Keras one, without a read and without autocasting.

    None while the variable has no value yet, as during a symbolic build.
    """
    return variable._value if isinstance(variable, keras.Variable) else variable


def stateless_value(variable: Any) -> Any:
    """The tensor that stands in for the variable within `keras.StatelessScope`, or None."""
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    scope = get_stateless_scope()
    return scope and scope.state_mapping.get(id(variable))


def embedding_table(layer: Any) -> Any:
    """The table of an Embedding; its `embeddings` property would add LoRA to every row."""
    return layer._embeddings


def variable_key(optimizer: Any, variable: Any) -> Hashable:
    return keras.Optimizer._var_key(optimizer, tf_variable(variable))


def call_counter(optimizer: Any) -> Any:
    """The count of calls; `iterations` divides it by the accumulation steps."""
    return optimizer._iterations


def built_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def own_variables(optimizer: Any) -> list[Any]:
    """Without those of an inner optimizer."""
    return list(optimizer._variables)


def decays(optimizer: Any, variable: Any) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def strategy(optimizer: Any) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


@contextlib.contextmanager
def creating_variables(optimizer: Any, beside: Any = None) -> Iterator[None]:
    """The scope for an optimizer's variables, also when it is built outside its strategy's."""
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(tf.init_scope())
        if not tf.distribute.has_strategy():
            scopes.enter_context(strategy(optimizer).scope())
        if beside is not None:
            scopes.enter_context(tf.distribute.get_strategy().extended.colocate_vars_with(beside))
        yield


class WatchedVariable(keras.Variable):
    """What a variable's class is changed to, so that `before_use` runs before its value is used."""

    before_use: Callable[[], None]

    @property
    def value(self) -> Any:
        # Keras's optimizers ask for the value just to tell variables apart.
        if sys._getframe(1).f_code.co_name != "_var_key":
            self.before_use()
        return super().value

    @property
    def handle(self) -> Any:
        return self._value.handle  # Gradient tapes ask for this.

    def _direct_assign(self, value: Any) -> None:
        self.before_use()
        super()._direct_assign(value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain variable."""
        self.before_use()
        state = {k: v for k, v in vars(self).items() if k not in ("before_use", "_tso_table")}
        return copyreg._reconstructor, (keras.Variable, object, None), state  # type: ignore[attr-defined]

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        self.before_use()  # A checkpoint or SavedModel is about to be written.
        return super()._trackable_children(*args, **kwargs)


def members(optimizer: Any) -> list[Any]:
    """The optimizers inside a `MultiOptimizer`; any other is its own one member."""
    is_multi = isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))
    return list(optimizer.optimizers) if is_multi else [optimizer]
