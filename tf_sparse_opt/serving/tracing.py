"""A model's inference on a server's weights, and all else that its answers depend on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.resources import resources_of
from tf_sparse_opt.keras3.variables import variables_of
from tf_sparse_opt.serving import digest
from tf_sparse_opt.serving.inputs import Inputs
from tf_sparse_opt.serving.weights import Plain
from tf_sparse_opt.storage.variables import copies


class Inference:
    """A trace of a model.

    `signature` is what `export_signature` gives. `weights` has the served form of each of the
    model's variables, by its position. One without a form is exported as a vocabulary is.
    """

    def __init__(
        self, model: keras.Model, signature: Sequence[Any], weights: Mapping[int, Plain]
    ) -> None:
        self._model, self.inputs = model, Inputs(signature)
        variables = variables_of(model)
        self._stand_ins = [(variables[place], weight.stand_in) for place, weight in weights.items()]
        function = tf.function(self.__call__, input_signature=self.inputs.specs, autograph=False)
        self._traced = function.get_concrete_function()
        captured = set(map(id, self._traced.captured_inputs))
        #: The weights that it reads, by their position.
        self.weights = {
            place: weight
            for place, weight in weights.items()
            if any(id(variable.handle) in captured for variable in weight.variables().values())
        }
        served = {id(v) for w in weights.values() for v in (w.stand_in, *w.variables().values())}
        others = (v for v in self._traced.variables if isinstance(v, tf.Variable))
        #: Vocabularies, and the variables that it reads with no stand-in.
        self.resources = [
            *(each for each in resources_of(model) if id(each.resource_handle) in captured),
            *(variable for variable in others if id(variable) not in served),
        ]

    def __call__(self, *inputs: Any) -> Any:
        with keras_private.standing_in(self._stand_ins):
            return self._model(*inputs)

    def digest(self) -> bytes:
        """It differs if anything but the weights has changed, which no update could carry.

        It is equal for the same model in another process, whatever names Keras chose there.
        """
        places = {
            id(variable.handle): (place, number, str(variable.shape))
            for place, weight in self.weights.items()
            for number, variable in enumerate(weight.variables().values())
        }
        resources = {id(handle): each for each in self.resources for handle in _handles(each)}
        outputs = tf.nest.map_structure(
            lambda x: x if x is None else tf.type_spec_from_value(x),
            self._traced.graph.structured_outputs,
        )
        return digest.of_facts(
            self.inputs.given_names,
            digest.of_structure([self.inputs.specs, outputs]),
            digest.of_function(self._traced),
            [
                (place, type(w).__name__, digest.of_structure(w.specs()))
                for place, w in self.weights.items()
            ],
            [
                places.get(id(tensor)) or digest.of_capture(tensor, resources.get(id(tensor)))
                for tensor in self._traced.captured_inputs
            ],
        )


def _handles(resource: Any) -> list[Any]:
    if isinstance(resource, tf.Variable):
        return [copy.handle for copy in copies(resource)]
    return [resource.resource_handle]
