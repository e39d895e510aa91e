"""A model's inference on a server's weights, and all else that its answers depend on."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.resources import checksum, resources_of
from tf_sparse_opt.keras3.variables import variables_of
from tf_sparse_opt.serving.weights import Plain


class Inference:
    """`weights` has the served form of each of the model's variables, in their order."""

    def __init__(self, model: Any, signature: Sequence[Any], weights: Sequence[Plain]) -> None:
        self._model, self.signature = model, signature
        self._stand_ins = [
            (v, w.stand_in) for v, w in zip(variables_of(model), weights, strict=True)
        ]
        function = tf.function(self.__call__, input_signature=signature, autograph=False)
        self._traced = function.get_concrete_function()
        captured = set(map(id, self._traced.captured_inputs))
        #: The weights that it reads, by their position.
        self.weights = {
            place: weight
            for place, weight in enumerate(weights)
            if any(id(variable.handle) in captured for variable in weight.variables())
        }
        ours = {id(v) for weight in weights for v in (weight.stand_in, *weight.variables())}
        #: Vocabularies, and variables that Keras does not know of.
        self.resources = [
            *(each for each in resources_of(model) if id(each.resource_handle) in captured),
            *(variable for variable in self._traced.variables if id(variable) not in ours),
        ]

    def __call__(self, *inputs: Any) -> Any:
        with keras_private.standing_in(self._stand_ins):
            return self._model(*inputs)

    def digest(self) -> bytes:
        """It differs if anything but the weights has changed, which no update could carry."""
        graph = self._traced.graph.as_graph_def()
        nodes = [
            *graph.node,
            *(n for function in graph.library.function for n in function.node_def),
        ]
        facts = sorted(
            node.op.encode() + node.attr["value"].SerializeToString(deterministic=True)
            for node in nodes
        )
        tensors = [x for x in self._traced.captured_inputs if x.dtype != tf.resource]
        for resource in self.resources:
            if isinstance(resource, tf.Variable):
                tensors.append(tf.convert_to_tensor(resource))
            elif hasattr(resource, "export"):
                tensors.append(np.uint64(checksum(resource)))
        facts += [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors]
        return hashlib.sha256(b"".join([repr(self.signature).encode(), *facts])).digest()
