"""The specs and the names of a served model's inputs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.state.description import Name

#: What Keras calls an input that has no name, in a new model and in one that was loaded.
_AUTOMATIC_NAMES = ("keras_tensor", "input_layer")


class Inputs:
    """`signature` holds specs, which stay as they are, or the symbolic inputs of a Keras model.

    A symbolic input is called by the name that its user gave it, or else by its keys in a dict, or
    else by the name that Keras gave it.
    """

    def __init__(self, signature: Sequence[Any]) -> None:
        #: For each input, its name. It is empty if only Keras has named the input.
        self.given_names: list[str] = []
        self._parts: list[tf.TensorSpec] = []
        self._needs_wrapper, self._taken_names, specs = False, set[str](), []
        for path, each in keras.tree.flatten_with_path(signature):
            name = getattr(each, "name", None) or ""
            given = "" if Name.of(name, _AUTOMATIC_NAMES).stem else name
            if isinstance(each, keras.KerasTensor):
                given = given or "_".join(key for key in path if isinstance(key, str))
                each = self._name_parts(_spec_of(each), given or name)
            self.given_names.append(given)
            specs.append(each)
        self.specs = list(keras.tree.pack_sequence_as(signature, specs))

    def as_signature(self, serve: Any) -> Any:
        """`serve`, as a function of named dense tensors, which is all that a signature takes."""
        if not self._needs_wrapper:
            return serve
        specs = keras.tree.flatten(self.specs)

        def serve_parts(*parts: Any) -> Any:
            inputs = tf.nest.pack_sequence_as(specs, parts, expand_composites=True)
            return serve(*keras.tree.pack_sequence_as(self.specs, inputs))

        return tf.function(serve_parts, input_signature=self._parts, autograph=False)

    def _name_parts(self, spec: tf.TypeSpec, name: str) -> tf.TypeSpec:
        """Names the dense parts of an input, and returns its spec."""
        suffixes = [""]
        if isinstance(spec, tf.SparseTensorSpec):
            suffixes = ["_indices", "_values", "_dense_shape"]
        elif isinstance(spec, tf.RaggedTensorSpec):
            inner = (f"_row_splits_{level}" for level in range(1, spec.ragged_rank))
            suffixes = ["_values", "_row_splits", *inner]
        parts = tf.nest.flatten(spec, expand_composites=True)
        for part, suffix in zip(parts, suffixes, strict=True):
            self._parts.append(tf.TensorSpec.from_spec(part, self._free_name(name + suffix)))
        if isinstance(spec, tf.TensorSpec):
            return self._parts[-1]
        self._needs_wrapper = True  # Its spec has no place for a name.
        return spec

    def _free_name(self, wanted: str) -> str:
        """A name that an op can have, and that TensorFlow tells from those of the other inputs."""
        name = stem = re.sub(r"[^\w.-]", "_", wanted, flags=re.ASCII).lstrip("_-") or "input"
        number = 0
        while (key := re.sub(r"\W", "_", name.lower())) in self._taken_names:
            name = f"{stem}_{(number := number + 1)}"
        self._taken_names.add(key)
        return name


def _spec_of(tensor: keras.KerasTensor) -> tf.TypeSpec:
    """The spec of a symbolic input, for batches of any size."""
    shape = [None, *tensor.shape[1:]]
    if tensor.ragged:
        last_unknown = max(axis for axis, size in enumerate(shape) if size is None)
        rank = tensor.ragged_rank or max(last_unknown, 1)
        shape = [None] * (rank + 1) + shape[rank + 1 :]
        return tf.RaggedTensorSpec(shape, tensor.dtype, rank, tensor.row_splits_dtype or tf.int64)
    return (tf.SparseTensorSpec if tensor.sparse else tf.TensorSpec)(shape, tensor.dtype)
