"""Where Keras 2 is, and every private name of it that the package calls.

The methods that Keras 2 asks its optimizers to override are in `base`, `hooks` and `saved_state`.
"""

from __future__ import annotations

import importlib
import inspect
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

#: What a subclass may override. These run before it is known whether the step is skipped.
EARLY_HOOKS = frozenset({"_transform_unaggregated_gradients", "_aggregate_gradients"})
#: These are given one variable's gradient, and write its update.
DENSE_HOOK, SPARSE_HOOK = "_resource_apply_dense", "_resource_apply_sparse"
DUPLICATES_HOOK = "_resource_apply_sparse_duplicate_indices"
#: With one of these, variables are updated one by one.
VARIABLE_HOOKS = frozenset(
    {DENSE_HOOK, SPARSE_HOOK, DUPLICATES_HOOK, "_prepare", "_prepare_local", "_distributed_apply"}
)
TRANSFORM_HOOK, SLOTS_HOOK = "_transform_gradients", "_create_slots"
LOSS_HOOK, GRADIENTS_HOOK = "_transform_loss", "_get_gradients"
#: These do not run in a step that is skipped.
LATE_HOOKS = VARIABLE_HOOKS | {TRANSFORM_HOOK, "apply_gradients"}
_HOOKS = EARLY_HOOKS | LATE_HOOKS | {SLOTS_HOOK, LOSS_HOOK, GRADIENTS_HOOK}


def overridden(optimizer: Any, base: type) -> frozenset[str]:
    """The hooks that the optimizer has from anywhere but `base`."""
    owners = [optimizer, *(kind for kind in type(optimizer).__mro__ if kind not in base.__mro__)]
    return frozenset(name for owner in owners for name in _HOOKS & vars(owner).keys())


def has_early_hooks(optimizer: Any, hooks: frozenset[str]) -> bool:
    return bool(hooks & EARLY_HOOKS) or not has_stock_aggregator(optimizer)


def aggregate(optimizer: Any, pairs: Any) -> list[tuple[Any, Any]]:
    pairs = optimizer._transform_unaggregated_gradients(pairs)
    return list(optimizer._aggregate_gradients(pairs))


def state_keyword(optimizer: Any, sparse: bool, apply_state: Any) -> dict[str, Any]:
    """A hook is given `apply_state` only if it has an argument of that name."""
    names = optimizer._sparse_apply_args if sparse else optimizer._dense_apply_args
    return {"apply_state": apply_state} if "apply_state" in names else {}


def prepare_apply_state(optimizer: Optimizer, device: str, dtype: tf.DType) -> dict[str, Any]:
    """Returns the entries of `apply_state` that `_prepare_local` gives for a device and dtype."""
    return optimizer._fallback_apply_state(device, dtype)


def step_counter(optimizer: Any) -> tf.Variable | None:
    """`iterations`, without creating it: Addons' wrappers lend an optimizer their own."""
    return optimizer._iterations


def add_counter(optimizer: Optimizer, name: str) -> tf.Variable:
    """Creates an int64 scalar that is checkpointed, and listed in the optimizer's `weights`."""
    with optimizer._distribution_strategy_scope():
        counter = optimizer.add_weight(name, [], tf.int64, trainable=False)
    optimizer._weights.append(counter)
    return counter


def build(optimizer: Optimizer, variables: list[tf.Variable]) -> None:
    """Creates whatever state the optimizer still lacks for the variables, also during a trace."""
    with tf.init_scope():
        optimizer._create_all_weights(variables)


def name_of(optimizer: Optimizer) -> str:
    return optimizer._name


def initial_decay(optimizer: Optimizer) -> float:
    """Returns the `decay` argument of the optimizer's constructor."""
    return optimizer._initial_decay


def stored_hyperparameters(optimizer: Any) -> dict[str, Any]:
    """Reading one as an attribute would turn them all into float32 variables."""
    return optimizer._hyper


def slots_of(optimizer: Any, key: Hashable) -> dict[str, tf.Variable]:
    return optimizer._slots.get(key, {})


def share_slots(optimizer: Any, old: Hashable, new: Hashable) -> None:
    optimizer._slots[new] = optimizer._slots.setdefault(old, {})


def forget_slots(optimizer: Any, key: Hashable) -> None:
    del optimizer._slots[key]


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


def knows_slot(optimizer: Any, variable: Any, name: str) -> bool:
    """Whether the slot exists, or a checkpoint is waiting for it to be created."""
    key = variable_key(variable)
    waiting = optimizer._deferred_slot_restorations.get(name, {})
    return name in optimizer._slots.get(key, {}) or key in waiting


def defer_slot(optimizer: Any, variable: Any, name: str, position: Any) -> None:
    """Leaves a slot in its checkpoint, to be read if it is ever created."""
    waiting = optimizer._deferred_slot_restorations.setdefault(name, {})
    waiting.setdefault(variable_key(variable), []).append(position)


def is_child_waiting(optimizer: Optimizer, name: str) -> bool:
    """Whether a restored checkpoint has a value for a child of this name that is yet to be made."""
    return name in optimizer._deferred_dependencies


def restore_child(optimizer: Optimizer, name: str, variable: tf.Variable) -> None:
    """Gives the variable the value that a restored checkpoint has waiting under `name`, if any."""
    optimizer._handle_deferred_dependencies(name, variable)


def saved_value(position: Any) -> Any:
    with tf.init_scope():
        return tf.__internal__.tracking.CheckpointInitialValue(position).wrapped_value.numpy()


def mark_restored(slot: Any, position: Any) -> None:
    """Tells the checkpoint, for `assert_consumed`, that this slot has been given its value."""
    slot._maybe_initialize_trackable()
    position.bind_object(slot)
    slot._update_uid = position.restore_uid


def order_weights(optimizer: Any, ordered: list[tf.Variable]) -> None:
    """Puts these first in `weights`, whatever the order of their creation."""
    places = {id(variable): place for place, variable in enumerate(ordered)}
    optimizer._weights.sort(key=lambda variable: places.get(id(variable), len(places)))


def _is_running(module: str, function: str) -> bool:
    """Keras 2 tells neither an optimizer nor a layer why it is being asked for something."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return True
        frame = frame.f_back
    return False


def is_saving_model() -> bool:
    return _is_running(f"{keras.__name__}.src.saving.saving_api", "save_model")


def is_writing_saved_model() -> bool:
    """Unlike TensorFlow's save context, this includes the writing of the variables."""
    return _is_running("tensorflow.python.saved_model.save", "save_and_return_nodes")


def scale_variables(wrapper: Any) -> tuple[tf.Variable, tf.Variable]:
    """The scale and the count of good steps of a dynamic LossScaleOptimizer."""
    return wrapper._loss_scale.current_loss_scale, wrapper._loss_scale.counter


def add_scale_counter(wrapper: Any, name: str) -> tf.Variable:
    """A further variable that is checkpointed with the scale."""
    return wrapper._loss_scale._add_weight(name, initial_value=0, dtype=tf.int64)


def forget_input_shape(layer: Any) -> None:
    del layer._batch_input_shape
