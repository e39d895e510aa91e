"""Where Keras 2 is, and every private name of it that the package calls.

The methods that Keras 2 asks its optimizers to override are in `base`.
"""

from __future__ import annotations

import importlib
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tf_sparse_opt._keras_version import HAS_KERAS_3

try:
    keras: Any = importlib.import_module("tf_keras" if HAS_KERAS_3 else "keras")
except ImportError as error:
    raise ImportError(
        "tf_sparse_opt.legacy needs Keras 2. Install the tf-keras release that matches your "
        f"TensorFlow: `pip install 'tf-keras~={tf.__version__}'`."
    ) from error


def _source(module: str) -> Any:
    return importlib.import_module(f"{keras.__name__}.src.{module}")


Optimizer: Any = keras.optimizers.legacy.Optimizer
Embedding: Any = keras.layers.Embedding
#: The public name is only a factory for this class.
LossScaleOptimizer: Any = _source("mixed_precision.loss_scale_optimizer").LossScaleOptimizer
filter_empty_gradients: Any = _source("optimizers.utils").filter_empty_gradients
register: Any = keras.utils.register_keras_serializable("tf_sparse_opt.legacy")


def variable_key(variable: tf.Variable) -> Hashable:
    return _source("optimizers.legacy.optimizer_v2")._var_key(variable)


def has_stock_aggregator(optimizer: Any) -> bool:
    return optimizer.gradient_aggregator is _source("optimizers.utils").all_reduce_sum_gradients


def is_wrapped(optimizer: Any) -> bool:
    return getattr(optimizer, "_is_wrapped_by_loss_scale_optimizer", False)


def add_slot(
    optimizer: Any, variable: tf.Variable, name: str, initial: Any, dtype: tf.DType
) -> Any:
    """`Optimizer.add_slot`, for a slot whose dtype need not be its variable's."""
    if name not in optimizer._slot_names:
        optimizer._slot_names.append(name)
    slots = optimizer._slots.setdefault(variable_key(variable), {})
    if name not in slots:
        with optimizer._distribution_strategy_scope():
            extended = tf.distribute.get_strategy().extended
            if not extended.variable_created_in_scope(variable):
                raise ValueError(
                    f"Variable '{variable.name}' and the optimizer were not created in the same "
                    "`strategy.scope()`. Create the model and the optimizer inside one."
                )
            with extended.colocate_vars_with(variable):
                slots[name] = tf.Variable(
                    initial, name=f"{variable._shared_name}/{name}", dtype=dtype, trainable=False
                )
        optimizer._restore_slot_variable(name, variable, slots[name])
        optimizer._weights.append(slots[name])
    return slots[name]


def scale_variables(wrapper: Any) -> tuple[tf.Variable, tf.Variable]:
    """The scale and the count of good steps of a dynamic LossScaleOptimizer."""
    return wrapper._loss_scale.current_loss_scale, wrapper._loss_scale.counter


def add_scale_counter(wrapper: Any, name: str) -> tf.Variable:
    """A further variable that is checkpointed with the scale."""
    return wrapper._loss_scale._add_weight(name, initial_value=0, dtype=tf.int64)
