"""The functions of an export, `serve`, `update` and `last_update`, built from stock ops.

A request normally takes no lock. Before it starts, it reads the number of the last update that has
ended, and afterwards the number of the last update that has begun. If the two differ, it may have
read a mix of old and new weights. It then runs again, this time under the lock that an update holds
while it writes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.serving.tracing import Inference
from tf_sparse_opt.serving.updates import HEADER, Version, entry_name, specs_of
from tf_sparse_opt.serving.weights import Plain, has_shape
from tf_sparse_opt.storage.variables import read
from tf_sparse_opt.tf_compat import tf_views

#: The path of the checkpoint within a SavedModel, and the suffix of a variable's name in it.
_CHECKPOINT, _VALUE = "variables/variables", "/.ATTRIBUTES/VARIABLE_VALUE"
_BEHIND = "Apply the updates after that in order, or load the newest export if one is gone."
_REPLACED = "is not the one that was applied. Load the newest export."


class _Mutex(tf.saved_model.experimental.TrackableResource):
    """A lock that is saved with the export, and that a graph can take."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def _create_resource(self) -> Tensor:
        return tf.raw_ops.MutexV2(shared_name=self._name)

    def holding(self, action: Callable[[], Any]) -> Any:
        """Runs the ops of `action` under the lock, and returns their result.

        The lock is also released if one of them fails.
        """
        lock = tf.raw_ops.MutexLock(mutex=self.resource_handle)
        result = _after([lock], action)
        with tf.control_dependencies(_tensors(result)):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        return _after([released], lambda: _identity(result))


class _RestoreCheck(tf.lookup.experimental.MutableHashTable):
    """Makes the loading of an export fail if its checkpoint was not restored.

    TensorFlow Serving skips the restore for an export whose variables are being copied or deleted.
    This hash table has one entry in the checkpoint, and its initializer asserts that the entry is
    there. A variable would not do, since a loader within a strategy's scope cannot read one.
    """

    def __init__(self) -> None:
        super().__init__(tf.int64, tf.int64, 0)
        self.insert(tf.constant(0, tf.int64), tf.constant(0, tf.int64))

    def _initialize(self) -> Tensor:
        message = "This export was loaded without its variables. Load it again once it is whole."
        tf.raw_ops.Assert(condition=self.size() > 0, data=[message])
        return tf.constant(1)


def save(inference: Inference, version: Version, path: str, update_signature: bool) -> None:
    """Writes an export to `path`. `fill` must have been called on each of `inference.weights`.

    With `update_signature`, `update` and `last_update` become serving signatures too.
    """
    root = tf.__internal__.tracking.AutoTrackable()
    root.weights = {
        entry_name(place, name): variable
        for place, weight in inference.weights.items()
        for name, variable in weight.variables().items()
    }
    # `begun` is the number of the last update that has begun to write. `number` and `id` are the
    # version of the last update that has ended.
    root.begun = tf_views.unmirrored(np.int64(version.number), "begun", trainable=False)
    root.number = tf_views.unmirrored(np.int64(version.number), "number", trainable=False)
    root.id = tf_views.unmirrored(np.int64(version.id), "id", trainable=False)
    root.resources, root.check = inference.resources, _RestoreCheck()
    root.mutex = _Mutex(f"tso_update_{version.export.hex}")
    answer = tf.function(inference.__call__, autograph=False)

    def serve(*inputs: Any) -> Any:
        ended = root.number.read_value()
        outputs = _after([ended], lambda: answer(*inputs))
        begun = _after(_tensors(outputs), root.begun.read_value)
        return tf.cond(
            tf.equal(begun, ended),
            lambda: outputs,
            lambda: root.mutex.holding(lambda: answer(*inputs)),
        )

    specs, zero = specs_of(inference.weights), tf.constant(0, tf.int64)

    def update(*arrays: Tensor) -> Tensor:
        entries = dict(zip(specs, arrays, strict=True))
        return root.mutex.holding(lambda: _apply(root, inference, version, entries))

    def last_update(unused: Tensor = zero) -> Tensor:
        """Returns the number of the last update that was applied, or else that of the export.

        It has an input because TensorFlow Serving's REST API cannot call a signature without one.
        """
        return read(root.number)

    # `update` gets one named argument for each array, and an `input_signature`, without which a
    # server would trace it again for each new number of rows. The specs have no shapes: TensorFlow
    # Serving does not check them, and yet would optimize the graph as if they held.
    arguments = (inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in specs)
    vars(update)["__signature__"] = inspect.Signature(list(arguments))
    root.update = _function(update, [tf.TensorSpec(None, x.dtype, n) for n, x in specs.items()])
    root.last_update = _function(last_update, [tf.TensorSpec(None, tf.int64, "unused")])
    root.serve = _function(serve, inference.inputs.specs)
    serving_default = inference.inputs.as_signature(root.serve)
    signatures = {"serve": serving_default, "serving_default": serving_default}
    if update_signature:
        signatures |= {"update": root.update, "last_update": root.last_update}
    tf.saved_model.save(root, path, signatures)


def stored_arrays(export: str, place: int, weight: Plain) -> dict[str, Tensor]:
    """Reads the values of one weight's `arrays` from the checkpoint of an export."""
    names = [f"weights/{entry_name(place, name)}{_VALUE}" for name in weight.arrays]
    values = tf.raw_ops.RestoreV2(
        prefix=tf.io.gfile.join(export, _CHECKPOINT),
        tensor_names=names,
        shape_and_slices=[""] * len(names),
        dtypes=[variable.dtype for variable in weight.arrays.values()],
    )
    return dict(zip(weight.arrays, values, strict=True))


def takes_updates(export: str) -> bool:
    """Returns whether a folder is a SavedModel that a `Publisher` of any release has written."""
    try:
        checkpoint = tf.train.load_checkpoint(tf.io.gfile.join(export, _CHECKPOINT))
    except (tf.errors.NotFoundError, tf.errors.DataLossError):
        return False
    return checkpoint.has_tensor(f"begun{_VALUE}")


def _apply(root: Any, inference: Inference, first: Version, entries: dict[str, Tensor]) -> Tensor:
    """Builds the ops that check a whole update and only then write it. Returns its number.

    `root` is the saved object, `first` the version of the export, and `entries` the update's
    arrays.
    """
    parts = [
        (weight, {name: entries[entry_name(place, name)] for name in weight.specs()})
        for place, weight in inference.weights.items()
    ]
    misfit = ["The arrays of this update do not fit the model."]
    has_header = tf.reduce_all([has_shape(entries[n], spec.shape) for n, spec in HEADER.items()])
    with tf.control_dependencies([last := tf.raw_ops.Assert(condition=has_header, data=misfit)]):
        export, number, id, parent, parent_id = (
            tf.reshape(entries[name], spec.shape) for name, spec in HEADER.items()
        )
    held = read(root.number)
    is_for_export = tf.reduce_all(tf.equal(export, np.frombuffer(first.export.bytes, np.uint8)))
    is_next = tf.equal(parent, held)
    # The id is already the new one if an earlier call was cut short just before its end.
    has_parent_id = tf.reduce_any(tf.equal([parent_id, id], read(root.id)))
    fits = tf.reduce_all([number > held, *(weight.fits(own) for weight, own in parts)])
    for holds, message in (
        (is_for_export, ["This update is for another export. Load the newest export."]),
        (is_next, ["Update", number, "follows", parent, "but the model is at", held, _BEHIND]),
        (has_parent_id, ["The folder's update", held, _REPLACED]),
        (fits, misfit),
    ):
        with tf.control_dependencies([last]):
            last = tf.raw_ops.Assert(condition=holds, data=message)
    last = _after([last], lambda: root.begun.assign(number, read_value=False))
    writes = _after([last], lambda: [op for weight, own in parts for op in weight.update(own)])
    last = _after([last, *writes], lambda: root.id.assign(id, read_value=False))
    last = _after([last], lambda: root.number.assign(number, read_value=False))
    return _after([last], lambda: tf.identity(number))


def _function(function: Callable[..., Any], signature: list[Any]) -> Any:
    return tf.function(function, input_signature=signature, autograph=False)


def _after(earlier: list[Any], action: Callable[[], Any]) -> Any:
    """Calls `action`, whose ops will run only after all ops and tensors in `earlier`."""
    with tf.control_dependencies(earlier):
        return action()


def _tensors(structure: Any) -> list[Tensor]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


def _identity(structure: Any) -> Any:
    return tf.nest.map_structure(
        lambda x: x if x is None else tf.identity(x), structure, expand_composites=True
    )
