"""The order in which a model calls its layers, and which inputs and encoders feed each layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.state.description import Name, without_number


class Feed(NamedTuple):
    """The inputs and the encoders that a tensor comes from."""

    #: The model's inputs that the tensor depends on.
    inputs: frozenset[Name] = frozenset()
    #: The `encoding_of` each encoder that the tensor has passed since the last layer with weights.
    encodings: frozenset[str] = frozenset()


def _joined(feeds: Sequence[Feed]) -> Feed:
    inputs, encodings = [feed.inputs for feed in feeds], [feed.encodings for feed in feeds]
    return Feed(frozenset[Name]().union(*inputs), frozenset[str]().union(*encodings))


class Wiring:
    """Follows the graph of a functional or sequential model, also into nested ones.

    What happens within a subclassed model or layer is not known. Each layer in it counts as fed
    by all that feeds the whole.

    Args:
        model: A built model.
        encoding_of: `models.encoding_of`, or a cache of it.
    """

    def __init__(self, model: keras.Model, encoding_of: Callable[[keras.Layer], str]) -> None:
        self._encoding_of = encoding_of
        #: The feed of each layer, by the layer's `id`, in the order of their first calls.
        self.feeds = defaultdict[int, Feed](Feed)
        #: By the `id` of each layer: the encoders that share a subclassed model or layer with it.
        self.nearby_encoders = defaultdict[int, list[keras.Layer]](list)
        self._call(model, [Feed(frozenset([name])) for name in _input_names(model)])

    def _call(self, layer: keras.Layer, feeds: list[Feed]) -> list[Feed]:
        """Notes one call of a layer. Returns the feed of each output, or one for all."""
        feed = _joined(feeds)
        self.feeds[id(layer)] = _joined([self.feeds[id(layer)], feed])
        if (graph := keras_private.graph_of(layer)) is not None:
            return self._follow(graph, feeds)
        if encoding := self._encoding_of(layer):
            return [Feed(feed.inputs, feed.encodings | {encoding})]
        inner = keras_private.all_layers(layer)[1:]
        encoders = [each for each in inner if self._encoding_of(each)]
        for each in (layer, *inner):
            self.nearby_encoders[id(each)] += encoders
        for each in keras_private.sublayers(layer):
            self._call(each, [feed])
        passed = feed.encodings | set(map(self._encoding_of, encoders))
        return [Feed(feed.inputs) if layer.weights else Feed(feed.inputs, passed)]

    def _follow(self, graph: keras.Function, feeds: list[Feed]) -> list[Feed]:
        """Notes each call in a functional model, and returns the feeds of its outputs.

        It goes depth first from the outputs, so that a new `Dropout` does not reorder other layers.
        """
        known = _by_tensor(graph.inputs, feeds)
        waiting = list(reversed(graph.outputs))
        while waiting:
            if id(waiting[-1]) in known:
                waiting.pop()
                continue
            operation, arguments, results = keras_private.call_behind(waiting[-1])
            if missing := [tensor for tensor in arguments if id(tensor) not in known]:
                waiting += reversed(missing)
                continue
            given = [known[id(tensor)] for tensor in arguments]
            is_layer = isinstance(operation, keras.Layer)
            outputs = self._call(operation, given) if is_layer else [_joined(given)]
            known |= _by_tensor([*results], outputs)
            known.setdefault(id(waiting.pop()), _joined(outputs))
        return [known[id(tensor)] for tensor in graph.outputs]


def _by_tensor(tensors: list[keras.KerasTensor], feeds: list[Feed]) -> dict[int, Feed]:
    """Maps each tensor's `id` to its feed. If the counts differ, each gets all feeds joined."""
    feeds = feeds if len(feeds) == len(tensors) else [_joined(feeds)] * len(tensors)
    return dict(zip(map(id, tensors), feeds, strict=True))


def _input_names(model: keras.Model) -> list[Name]:
    """Names each input by its keys in a dict, else by the user's name, else by its position."""
    if (graph := keras_private.graph_of(model)) is None:
        return []
    names = [
        "/".join(key for key in path if isinstance(key, str))
        or keras_private.call_behind(tensor)[0].name
        for path, tensor in keras.tree.flatten_with_path(keras_private.inputs_of(graph))
    ]
    unnamed = [name for name in names if without_number(name) == "input_layer"]
    return [
        Name(f"{unnamed.index(name) + 1} of {len(unnamed)}", "input_layer")
        if name in unnamed
        else Name(name)
        for name in names
    ]
