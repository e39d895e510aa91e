"""Imports Keras 2, and wraps the private names of it that the package uses.

The exceptions are `_set_hyper`, `_serialize_hyperparameter` and `_decayed_lr`, which Keras 2 offers
to subclasses, and the private methods that the optimizers in `base`, `hooks` and `saved_state`
override. Each override stands with its class, and calls the original there.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Hashable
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


def _internal(module: str) -> Any:
    return importlib.import_module(f"{keras.__name__}.src.{module}")


_utils = _internal("optimizers.utils")

Optimizer: Any = keras.optimizers.legacy.Optimizer
Embedding: Any = keras.layers.Embedding
#: `keras.mixed_precision.LossScaleOptimizer` is only a factory that makes objects of this class.
LossScaleOptimizer: Any = _internal("mixed_precision.loss_scale_optimizer").LossScaleOptimizer
filter_empty_gradients: Any = _utils.filter_empty_gradients
#: Returns the key of a variable's slots. All copies of a mirrored variable have the same key.
variable_key: Callable[..., Hashable] = _internal("optimizers.legacy.optimizer_v2")._var_key
register: Any = keras.utils.register_keras_serializable("tf_sparse_opt.legacy")

# A hook is a method of Keras 2's optimizer that a subclass may override.

#: The hooks that run before it is known whether loss scaling skips the step.
EARLY_HOOKS = frozenset({"_transform_unaggregated_gradients", "_aggregate_gradients"})
#: The hooks that are given one variable's gradient, and write its update.
DENSE_HOOK, SPARSE_HOOK = "_resource_apply_dense", "_resource_apply_sparse"
DUPLICATES_HOOK = "_resource_apply_sparse_duplicate_indices"
#: If a subclass overrides one of these hooks, the variables are updated one by one.
VARIABLE_HOOKS = frozenset(
    {DENSE_HOOK, SPARSE_HOOK, DUPLICATES_HOOK, "_prepare", "_prepare_local", "_distributed_apply"}
)
TRANSFORM_HOOK, SLOTS_HOOK = "_transform_gradients", "_create_slots"
LOSS_HOOK, GRADIENTS_HOOK = "_transform_loss", "_get_gradients"
#: The hooks that must not run in a step that loss scaling skips.
LATE_HOOKS = VARIABLE_HOOKS | {TRANSFORM_HOOK, "apply_gradients"}
_HOOKS = EARLY_HOOKS | LATE_HOOKS | {SLOTS_HOOK, LOSS_HOOK, GRADIENTS_HOOK}


def overridden(optimizer: Optimizer, base: type) -> frozenset[str]:
    """Returns the names of the hooks that the optimizer does not inherit from `base`."""
    sources = [optimizer, *(kind for kind in type(optimizer).__mro__ if kind not in base.__mro__)]
    return frozenset(name for source in sources for name in _HOOKS & vars(source).keys())


def has_early_hooks(optimizer: Optimizer, hooks: frozenset[str]) -> bool:
    """Whether user code takes part in summing over replicas. `hooks` are those overridden."""
    return bool(hooks & EARLY_HOOKS) or not has_stock_aggregator(optimizer)


def aggregate(optimizer: Optimizer, pairs: Any) -> list[tuple[Any, tf.Variable]]:
    """Sums the gradients of `pairs` over the replicas, through the optimizer's `EARLY_HOOKS`."""
    pairs = optimizer._transform_unaggregated_gradients(pairs)
    return list(optimizer._aggregate_gradients(pairs))


def state_keyword(optimizer: Optimizer, sparse: bool, apply_state: Any) -> dict[str, Any]:
    """Returns the keyword arguments for the optimizer's sparse or dense hook.

    As in Keras 2, a hook is given `apply_state` only if it has an argument of that name.
    """
    names = optimizer._sparse_apply_args if sparse else optimizer._dense_apply_args
    return {"apply_state": apply_state} if "apply_state" in names else {}


def prepare_apply_state(optimizer: Optimizer, device: str, dtype: tf.DType) -> dict[str, Any]:
    """Returns the entries of `apply_state` that `_prepare_local` gives for a device and dtype."""
    return optimizer._fallback_apply_state(device, dtype)


def step_counter(optimizer: Optimizer) -> tf.Variable | None:
    """Returns the variable `iterations`, or None if it does not exist yet.

    The public property would create it, and Addons' wrappers could then not put in their own.
    """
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


def stored_hyperparameters(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the optimizer's hyper-parameters by name, in the form in which it holds them.

    Reading one as an attribute would turn them all into float32 variables.
    """
    return optimizer._hyper


def slots_of(optimizer: Optimizer, key: Hashable) -> dict[str, tf.Variable]:
    """Returns, by name, the slots of the variable with this `variable_key`."""
    return optimizer._slots.get(key, {})


def share_slots(optimizer: Optimizer, old: Hashable, new: Hashable) -> None:
    """Makes the variable with the key `new` use the slots of the one with the key `old`."""
    optimizer._slots[new] = optimizer._slots.setdefault(old, {})


def forget_slots(optimizer: Optimizer, key: Hashable) -> None:
    del optimizer._slots[key]


def has_stock_aggregator(optimizer: Optimizer) -> bool:
    return optimizer.gradient_aggregator is _utils.all_reduce_sum_gradients


def is_wrapped(optimizer: Optimizer) -> bool:
    """Whether the optimizer is inside a `LossScaleOptimizer`, ours or the stock one."""
    return getattr(optimizer, "_is_wrapped_by_loss_scale_optimizer", False)


def add_slot(
    optimizer: Optimizer, variable: tf.Variable, name: str, initial: Any, dtype: tf.DType
) -> tf.Variable:
    """Does what `Optimizer.add_slot` does, but the slot's dtype may differ from the variable's."""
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


def knows_slot(optimizer: Optimizer, variable: tf.Variable, name: str) -> bool:
    """Whether the slot exists, or a checkpoint is waiting for it to be created."""
    key = variable_key(variable)
    waiting = optimizer._deferred_slot_restorations.get(name, {})
    return name in optimizer._slots.get(key, {}) or key in waiting


def defer_slot(optimizer: Optimizer, variable: tf.Variable, name: str, position: Any) -> None:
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
    """Reads the value at a position in a checkpoint, as a NumPy array or scalar."""
    with tf.init_scope():
        return tf.__internal__.tracking.CheckpointInitialValue(position).wrapped_value.numpy()


def mark_restored(slot: tf.Variable, position: Any) -> None:
    """Tells the checkpoint, for `assert_consumed`, that this slot has been given its value."""
    slot._maybe_initialize_trackable()
    position.bind_object(slot)
    slot._update_uid = position.restore_uid


def order_weights(optimizer: Optimizer, ordered: list[tf.Variable | None]) -> None:
    """Moves these variables to the front of `weights`, in this order. A None is ignored."""
    places = {id(variable): place for place, variable in enumerate(ordered)}
    optimizer._weights.sort(key=lambda variable: places.get(id(variable), len(places)))


def _is_running(module: str, function: str) -> bool:
    """Whether the function of this name and module is on the call stack.

    Keras 2 does not tell an optimizer why it asks for its config or its slots, and the answer that
    a correct file needs differs from the one that other callers need.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return True
        frame = frame.f_back
    return False


def is_saving_model() -> bool:
    """Whether the caller runs within Keras 2's `model.save`, in any format."""
    return _is_running(f"{keras.__name__}.src.saving.saving_api", "save_model")


def is_writing_saved_model() -> bool:
    """Whether the caller runs while TensorFlow writes a SavedModel.

    TensorFlow's own save context does not serve, because it ends before the variables are written.
    """
    return _is_running("tensorflow.python.saved_model.save", "save_and_return_nodes")


def scale_variables(wrapper: LossScaleOptimizer) -> tuple[tf.Variable, tf.Variable]:
    """Returns a dynamic `LossScaleOptimizer`'s scale and its count of finite steps in a row."""
    return wrapper._loss_scale.current_loss_scale, wrapper._loss_scale.counter


def add_scale_counter(wrapper: LossScaleOptimizer, name: str) -> tf.Variable:
    """Creates an int64 scalar that is checkpointed with the wrapper's loss scale."""
    return wrapper._loss_scale._add_weight(name, initial_value=0, dtype=tf.int64)


def forget_input_shape(layer: Embedding) -> None:
    del layer._batch_input_shape
