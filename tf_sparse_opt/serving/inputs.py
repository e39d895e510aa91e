"""The specs and the names of a served model's inputs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.state.description import Name

#: The names that Keras gives to unnamed inputs, in a new model and in one that was loaded.
_AUTOMATIC_NAMES = ("keras_tensor", "input_layer")


class Inputs:
    """The inputs of a served model, as specs that a serving signature can use.

    `signature` is a nest of specs, which are kept as they are, or of the symbolic inputs of a Keras
    model. A symbolic input becomes a spec with the name that its user gave it, or else its keys in
    a dict, or else the name that Keras gave it.
    """

    def __init__(self, signature: Sequence[Any]) -> None:
        #: For each input, the name that comes from the user. It is empty if only Keras named it.
        self.given_names: list[str] = []
        #: The named specs of the dense tensors of which the symbolic inputs consist.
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
        """Returns the function `serve` in a form that can be a serving signature.

        A signature takes only named dense tensors. So for ragged or sparse inputs, `serve` is
        wrapped in a function that puts them together from their dense parts.
        """
        if not self._needs_wrapper:
            return serve
        specs = keras.tree.flatten(self.specs)

        def serve_parts(*parts: Any) -> Any:
            inputs = tf.nest.pack_sequence_as(specs, parts, expand_composites=True)
            return serve(*keras.tree.pack_sequence_as(self.specs, inputs))

        return tf.function(serve_parts, input_signature=self._parts, autograph=False)

    def _name_parts(self, spec: tf.TypeSpec, name: str) -> tf.TypeSpec:
        """Adds the dense parts of one input to `_parts`, and returns the spec to trace with."""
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
        self._needs_wrapper = True  # A ragged or sparse spec cannot hold a name.
        return spec

    def _free_name(self, wanted: str) -> str:
        """Returns a valid op name, close to `wanted`, that no earlier input has.

        TensorFlow ignores case and punctuation when it compares the names of a signature's inputs.
        """
        name = stem = re.sub(r"[^\w.-]", "_", wanted, flags=re.ASCII).lstrip("_-") or "input"
        number = 0
        while (key := re.sub(r"\W", "_", name.lower())) in self._taken_names:
            name = f"{stem}_{(number := number + 1)}"
        self._taken_names.add(key)
        return name


def _spec_of(tensor: keras.KerasTensor) -> tf.TypeSpec:
    """Returns the spec of a symbolic input, for batches of any size."""
    shape = [None, *tensor.shape[1:]]
    if tensor.ragged:
        last_unknown = max(axis for axis, size in enumerate(shape) if size is None)
        rank = tensor.ragged_rank or max(last_unknown, 1)
        shape = [None] * (rank + 1) + shape[rank + 1 :]
        return tf.RaggedTensorSpec(shape, tensor.dtype, rank, tensor.row_splits_dtype or tf.int64)
    return (tf.SparseTensorSpec if tensor.sparse else tf.TensorSpec)(shape, tensor.dtype)
