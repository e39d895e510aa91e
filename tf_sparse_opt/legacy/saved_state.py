"""Saving and restoring the state of a Keras 2 optimizer.

TensorFlow checkpoints, SavedModels and `.h5` models hold that state. A saved slot that fits is
restored, one that is unused or missing warns, and one of the wrong shape raises. Keras 2 leaves the
state out of `.keras` files and HDF5 weight files, and `load_model` does not read it from a
SavedModel.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.legacy import keras_private
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.variables import assign, copies, read
from tf_sparse_opt.tf_compat import tf_private


def scalar_value(variable: tf.Variable) -> Any:
    """Reads a scalar variable as a Python number, also while a function is being traced."""
    with tf.init_scope():
        return read(variable).numpy().item()


def _steps_counted(optimizer: SavedState) -> int:
    """Returns the optimizer's `iterations`, or 0 if that variable has no value yet.

    A variable that is created during a trace gets its value only after the trace.
    """
    counter = keras_private.step_counter(optimizer)
    if counter is None:
        return 0
    with tf.init_scope():
        known = tf.raw_ops.VarIsInitializedOp(resource=copies(counter)[0].handle)
        return scalar_value(counter) if known else 0


def _parts_of(variable: Any) -> list[tf.Variable]:
    """Returns the parts of a partitioned variable. Any other variable is its own only part."""
    return list(variable.variables) if tf_private.is_sharded(variable) else [variable]


def _common_value(values: Any) -> Any:
    """Returns the number that all elements of `values` equal, or None if there is none.

    A scalar slot may come from a file as an array: it is saved once for each part of a partitioned
    variable, and Addons saves NovoGrad's `vhat` once for each weight.
    """
    values = np.asarray(values)
    return values.flat[0] if values.size and (values == values.flat[0]).all() else None


def _child_name(index: int, slot_name: str) -> str:
    """Returns the name that a SavedModel gives a slot of the optimizer's variable `index`."""
    return f"slot_{index}_{slot_name}"


class SavedState(keras_private.Optimizer):
    """The part of the optimizers' base class that reads and writes files."""

    _parameters: dict[Hashable, Parameter]
    _state_specs: Callable[[tf.Variable], dict[str, StateSpec]]
    _overridden: Callable[[], frozenset[str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Files of earlier releases have this entry in their config. It cannot be dropped in
        # `from_config`, which Addons' mixins replace.
        kwargs.pop("steps_when_saved", None)
        super().__init__(*args, **kwargs)
        self._partitioned_slots: dict[tuple[Hashable, str], Any] = {}

    def get_slot(self, var: Any, slot_name: str) -> Any:
        if not tf_private.is_sharded(var):
            return super().get_slot(var, slot_name)
        # For a partitioned variable, Keras makes a new slot object on each call, which a checkpoint
        # would report as not restored.
        key = keras_private.variable_key(var), slot_name
        if key not in self._partitioned_slots:
            self._partitioned_slots[key] = super().get_slot(var, slot_name)
        return self._partitioned_slots[key]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        # Keras 2 would change the caller's dict.
        return super().from_config(dict(config), custom_objects)

    def _warn_of_fresh_slots(self, wanted: Sequence[tuple[tf.Variable, Iterable[str]]]) -> None:
        """Warns if a checkpoint has restored the step count but not all slots.

        Call it before the first slots are created. `wanted` has each variable with the names of the
        slots that it needs.
        """
        fresh = [
            (variable, name)
            for index, (variable, names) in enumerate(wanted)
            for name in names
            if not keras_private.knows_slot(self, variable, name)
            and not keras_private.is_child_waiting(self, _child_name(index, name))
        ]
        if fresh and (steps := _steps_counted(self)):
            warnings.warn(
                f"{type(self).__name__} resumes at step {steps}, but the slots "
                f"{sorted({name for _, name in fresh})} of variables "
                f"{sorted({variable.name for variable, _ in fresh})} were not restored, and start "
                "afresh. Was the checkpoint written with another optimizer or other arguments?",
                stacklevel=2,
            )

    # When TensorFlow loads a SavedModel, it gives each slot the shape and dtype of its variable,
    # and fails if the saved slot has others. So while a SavedModel is written, the optimizer claims
    # to have no slots, and lists them as ordinary child variables, named by `_child_name`.

    def get_slot_names(self) -> list[str]:
        return [] if keras_private.is_writing_saved_model() else super().get_slot_names()

    def _create_slots_for_sharded_variables(self, var_list: Sequence[tf.Variable]) -> None:
        if self.get_slot_names():
            super()._create_slots_for_sharded_variables(var_list)

    def _slots_as_children(self) -> dict[str, tf.Variable]:
        return {
            _child_name(parameter.index, name): slot
            for key, parameter in self._parameters.items()
            for name, slot in {**parameter.state, **keras_private.slots_of(self, key)}.items()
        }

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        slots = self._slots_as_children() if keras_private.is_writing_saved_model() else {}
        return {**super()._trackable_children(*args, **kwargs), **slots}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        slot = self._slots_as_children().get(name) if name.startswith("slot_") else None
        return super()._lookup_dependency(name, *args, **kwargs) if slot is None else slot

    def _restore_waiting_slots(self) -> None:
        """Restores the slots whose values were loaded from a SavedModel before they existed."""
        for name, slot in self._slots_as_children().items():
            keras_private.restore_child(self, name, slot)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets the optimizer's state. It also takes that of Addons' NovoGrad with `amsgrad`."""
        weights = list(weights)
        if len(weights) == len(self.weights):
            for i, variable in enumerate(self.weights):
                value = None if variable.shape.rank else _common_value(weights[i])
                weights[i] = weights[i] if value is None else value
        super().set_weights(weights)

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Any, **kwargs: Any
    ) -> Any:
        """Returns the variable into which TensorFlow is to read a slot of a checkpoint.

        Returns None if there is nothing to read now: the slot is not used, is to be created later,
        or has been converted and filled here.
        """
        position, parts = slot_variable_position, _parts_of(variable)
        specs = [self._state_specs(part).get(slot_name) for part in parts]
        shapes = [spec.shape for spec in specs if spec is not None]
        subject = f"slot '{slot_name}' of variable '{variable.name}'"
        may_be_custom = keras_private.SLOTS_HOOK in self._overridden()  # A slot of a subclass.
        if not (shapes or may_be_custom or keras_private.knows_slot(self, variable, slot_name)):
            warnings.warn(
                f"The checkpoint holds {subject}, which this {type(self).__name__} does not use. "
                "Was it written with another optimizer or other arguments?",
                stacklevel=2,
            )
            keras_private.defer_slot(self, variable, slot_name, position)
            return None
        if shapes:
            saved, shape = tuple(position.value_shape()), shapes[0]
            if tf_private.is_sharded(variable):
                shape = (sum(each[0] for each in shapes), *shape[1:])
            if saved != shape:
                is_number = slot_name in self._make_rule().slot_names("variable")
                value = _common_value(keras_private.saved_value(position)) if is_number else None
                if value is None:
                    raise ValueError(
                        f"{type(self).__name__} needs shape {shape} for {subject}, but the "
                        f"checkpoint has {saved}. To take only the weights from it, restore the "
                        "model without an optimizer."
                    )
                self._fill_slot(variable, slot_name, value, position)
                return None
            if tf_private.is_sharded(variable):
                return self._whole_slot(variable, slot_name)
        return super()._create_or_restore_slot_variable(position, slot_name, variable, **kwargs)

    def _whole_slot(self, variable: Any, name: str) -> Any:
        """Returns a slot, and creates it if need be. It is partitioned if its variable is."""
        with tf.init_scope():
            for part in _parts_of(variable):
                self.add_slot(part, name)
            self._create_slots_for_sharded_variables(_parts_of(variable))
            return self.get_slot(variable, name)

    def _fill_slot(self, variable: Any, name: str, value: float, position: Any) -> None:
        """Sets every element of a slot to `value`, and marks it as restored from `position`."""
        slot = self._whole_slot(variable, name)
        with tf.init_scope():
            for part in _parts_of(slot):
                assign(part, tf.fill(part.shape, tf.cast(value, part.dtype)))
        keras_private.mark_restored(slot, position)
