"""Tracing a model's inference so that it reads a server's weights in place of its own."""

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
    """A trace of a model's forward pass, with everything on which its answers depend.

    Args:
        model: The live model.
        signature: The model's inputs, as `keras_private.export_signature` returns them.
        weights: The served form of the model's variables, by their positions. A variable that has
            no served form is exported as it is, and no update can change it.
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
        #: The served weights that the trace really reads, by their positions in the model.
        self.weights = {
            place: weight
            for place, weight in weights.items()
            if any(id(variable.handle) in captured for variable in weight.variables().values())
        }
        served = {id(v) for w in weights.values() for v in (w.stand_in, *w.variables().values())}
        others = (v for v in self._traced.variables if isinstance(v, tf.Variable))
        #: What else the export must hold: vocabularies, and variables that the trace reads
        #: directly.
        self.resources = [
            *(each for each in resources_of(model) if id(each.resource_handle) in captured),
            *(variable for variable in others if id(variable) not in served),
        ]

    def __call__(self, *inputs: Any) -> Any:
        """Calls the model, with the stand-in of each served weight in place of its variable."""
        with keras_private.standing_in(self._stand_ins):
            return self._model(*inputs)

    def digest(self) -> bytes:
        """Returns a hash of everything that an update cannot change: all but the weights' values.

        The same model has the same digest in another process, whatever names Keras chose there.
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
    """Returns the resource handles through which a trace may read a variable or a vocabulary."""
    if isinstance(resource, tf.Variable):
        return [copy.handle for copy in copies(resource)]
    return [resource.resource_handle]
