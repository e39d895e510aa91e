"""The description of a live model's layers."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.resources import checksum
from tf_sparse_opt.keras3.variables import is_table_of_layer, name_of, variables_of
from tf_sparse_opt.state.description import UNNAMED, Description, Entry, Layer, Name, without_number
from tf_sparse_opt.state.wiring import Wiring


def describe(model: Any) -> Description:
    """The model without its optimizer. The places are those in `variables_of(model)`."""
    places = {id(variable): place for place, variable in enumerate(variables_of(model))}
    paths, layers = paths_of(model), {}
    depths = {id(layer): len(path) for layer, path in paths}
    encodings = {id(layer): encoding_of(layer) for layer, _ in paths}
    wiring = Wiring(model, lambda layer: encodings[id(layer)])
    for layer, path in paths:
        is_whole = not isinstance(layer, keras.Model) and not any(
            isinstance(each, keras.Model) or is_table(each)
            for each in keras_private.all_layers(layer)[1:]
        )
        entries = tuple(_entries(layer, places, depths if is_whole else {}))
        if not entries and not encodings[id(layer)]:
            continue
        feed, fed_by = wiring.feeds[id(layer)], dict[str, set[str]]()
        if entries:
            fed_by[UNNAMED] = set(feed.encodings)
        for encoder in wiring.nearby_encoders[id(layer)] if is_table(layer) else ():
            name = name_given_to(encoder)
            fed_by.setdefault(UNNAMED if name.stem else name.text, set()).add(
                encodings[id(encoder)]
            )
        layers[id(layer)] = Layer(
            path,
            entries,
            meaning_of(layer) | as_meaning(encodings[id(layer)]),
            is_table(layer),
            tuple(sorted(feed.inputs)),
            {name: sorted(each) for name, each in fed_by.items()},
        )
    in_order = (layers[key] for key in wiring.feeds if key in layers)
    return Description(name_given_to(model), tuple(in_order))


def paths_of(model: Any) -> list[tuple[Any, tuple[Name, ...]]]:
    """The model and each layer within it, with the shortest path to that."""
    found, waiting = {}, deque[tuple[Any, tuple[Name, ...]]]([(model, ())])
    while waiting:
        layer, path = waiting.popleft()
        if id(layer) in found:
            continue
        found[id(layer)], sublayers = (layer, path), keras_private.sublayers(layer)
        is_subclassed = sublayers and keras_private.graph_of(layer) is None
        attributes = keras_private.attributes_of_sublayers(layer) if is_subclassed else {}
        for inner in sublayers:
            name = name_given_to(inner)
            attribute = attributes.get(id(inner), "") if name.stem else ""
            waiting.append((inner, (*path, name._replace(attribute=attribute))))
    return list(found.values())


def name_given_to(layer: Any) -> Name:
    return Name.of(layer.name, [stem_of(type(layer))])


def stem_of(kind: type) -> str:
    """What Keras calls a layer of that class that was given no name."""
    return keras_private.to_snake_case(kind.__name__)


def is_table(layer: Any) -> bool:
    own = keras_private.layer_variables(layer)
    return isinstance(layer, keras.layers.Embedding) or any(map(is_table_of_layer, own))


def meaning_of(layer: Any) -> dict[str, Any]:
    """The arguments of a table's layer that say what its rows stand for."""
    names = ("key_dtype", "mask_key", "mask_zero") if is_table(layer) else ()
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def as_meaning(encoding: str) -> dict[str, Any]:
    """An encoder's `Layer.meaning`. The first word of an encoding says what kind it is."""
    kind, _, details = encoding.partition(" ")
    return {kind: details} if encoding else {}


def vocabulary(entries_checksum: int) -> str:
    return f"vocabulary {entries_checksum:016x}"


def encoding_of(layer: Any) -> str:
    """How a layer turns values into ids, in a few words. Empty if it is no encoder."""
    if hasattr(layer, "lookup_table"):
        return vocabulary(checksum(layer.lookup_table))
    if isinstance(layer, keras.layers.Discretization):
        boundaries = np.asarray(() if layer.bin_boundaries is None else layer.bin_boundaries, "f4")
        return f"binning by boundaries {zlib.crc32(boundaries.tobytes()):08x}"
    if isinstance(layer, keras.layers.Hashing):
        salt = None if layer.salt is None else list(layer.salt)
        return f"hashing into {layer.num_bins} bins, salt {salt}, mask {layer.mask_value!r}"
    if isinstance(layer, keras.layers.HashedCrossing):
        return f"crossing into {layer.num_bins} bins"
    return ""


def entry_of(variable: Any, place: int, role: str | None = None) -> Entry:
    dtype, path = tf.as_dtype(variable.dtype), name_of(variable)
    if dtype == tf.string:
        raise TypeError(f"Variable '{path}' holds strings, which cannot be saved.")
    shape = tuple(map(int, variable.shape))
    return Entry(place, path, role or role_in(path), shape, dtype.name, None, variable.trainable)


def role_in(path: str) -> str:
    """A variable's name, without the number that Keras gives to one that has none."""
    name = path.rpartition("/")[2]
    return "variable" if without_number(name) == "variable" else name


def _entries(layer: Any, places: dict[int, int], depths: dict[int, int]) -> Iterator[Entry]:
    """The variables of a layer, and of those within it that `depths` does not put higher up.

    It takes them out of `places`, so that a shared one has one owner.
    """
    encoded: Mapping[int, str] = getattr(layer, "_encoded_weights", dict)()
    weights = keras_private.layer_variables(layer)
    for variable in (*weights, *keras_private.seeds_of(layer)):
        if id(variable) not in places:
            continue
        entry = entry_of(variable, places.pop(id(variable)), encoded.get(id(variable)))
        if id(variable) in encoded:
            entry = entry._replace(if_absent="clear")
        yield entry if any(variable is v for v in weights) else entry._replace(if_absent="keep")
    for inner in keras_private.sublayers(layer) if depths else ():
        if depths[id(inner)] > depths[id(layer)]:
            name = name_given_to(inner)
            for entry in _entries(inner, places, depths):
                yield entry._replace(role=f"{name.stem or name.text}/{entry.role}")
