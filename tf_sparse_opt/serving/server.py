"""The root of a published SavedModel: `serve` and `update`, in stock ops.

A request takes no lock. It counts the updates that have ended before it, and those that have begun
by its own end. If the two differ, it may have seen parts of two models, so it runs again, this time
under the lock that an update holds while it writes.
"""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.serving.tracing import Inference
from tf_sparse_opt.storage.variables import read
from tf_sparse_opt.tf_compat import tf_views

#: The entries of an update that say whose it is, which number it has, and which it follows.
HEADER = {
    "export": tf.TensorSpec([16], tf.uint8),
    "number": tf.TensorSpec([], tf.int64),
    "parent": tf.TensorSpec([], tf.int64),
}


def entry_name(place: int, name: str) -> str:
    return f"{name}_{place}"


class _Mutex(tf.saved_model.experimental.TrackableResource):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def _create_resource(self) -> Tensor:
        return tf.raw_ops.MutexV2(shared_name=self._name)

    def holding(self, action: Callable[[], Any]) -> Any:
        """What `action` gives. The lock is also released if that fails."""
        lock = tf.raw_ops.MutexLock(mutex=self.resource_handle)
        result = _after([lock], action)
        with tf.control_dependencies(_tensors(result)):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        return _after([released], lambda: _identity(result))


def save(inference: Inference, export: uuid.UUID, number: int, path: str, public: bool) -> None:
    """The weights must be filled. With `public`, `update` is a signature too."""
    root = tf.__internal__.tracking.AutoTrackable()
    root.weights = [v for weight in inference.weights.values() for v in weight.variables()]
    root.resources, root.mutex = inference.resources, _Mutex(f"tso_update_{export.hex}")
    # The number of the last update that has begun, and that of the last which has ended.
    root.begun, root.number = (
        tf_views.unmirrored(tf.constant(number, tf.int64), name, trainable=False)
        for name in ("begun", "number")
    )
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

    specs = HEADER | {
        entry_name(place, name): spec
        for place, weight in inference.weights.items()
        for name, spec in weight.specs().items()
    }

    def own(entries: dict[str, Tensor]) -> list[tuple[Any, dict[str, Tensor]]]:
        weights = inference.weights.items()
        return [(w, {n: entries[entry_name(i, n)] for n in w.specs()}) for i, w in weights]

    def apply(entries: dict[str, Tensor]) -> Tensor:
        given, held = entries["number"], read(root.number)
        is_own = tf.reduce_all(tf.equal(entries["export"], np.frombuffer(export.bytes, np.uint8)))
        fits = tf.reduce_all([given > held, *(w.fits(each) for w, each in own(entries))])
        is_next = tf.equal(entries["parent"], held)
        last = tf.Assert(is_own, ["This update is for another export. Load that one."])
        for holds, message in (
            (is_next, ["Update", given, "follows", entries["parent"], "but the model is at", held]),
            (fits, ["The arrays of this update do not fit the model."]),
        ):
            with tf.control_dependencies([last]):
                last = tf.raw_ops.Assert(condition=holds, data=message)
        last = _after([last], lambda: root.begun.assign(given, read_value=False))
        writes = _after([last], lambda: [op for w, each in own(entries) for op in w.update(each)])
        last = _after([last, *writes], lambda: root.number.assign(given, read_value=False))
        return _after([last], lambda: tf.identity(given))

    def update(*entries: Tensor) -> Tensor:
        return root.mutex.holding(lambda: apply(dict(zip(specs, entries, strict=True))))

    # Without an `input_signature`, a server would trace it again for each new number of rows.
    arguments = (inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in specs)
    vars(update)["__signature__"] = inspect.Signature(list(arguments))
    named = [tf.TensorSpec.from_spec(spec, name) for name, spec in specs.items()]
    root.update = tf.function(update, input_signature=named, autograph=False)
    root.serve = tf.function(serve, input_signature=inference.signature, autograph=False)
    signatures = {"serve": root.serve, "serving_default": root.serve}
    tf.saved_model.save(root, path, signatures | ({"update": root.update} if public else {}))


def _after(earlier: list[Any], action: Callable[[], Any]) -> Any:
    with tf.control_dependencies(earlier):
        return action()


def _tensors(structure: Any) -> list[Tensor]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


def _identity(structure: Any) -> Any:
    return tf.nest.map_structure(
        lambda x: x if x is None else tf.identity(x), structure, expand_composites=True
    )
