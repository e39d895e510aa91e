"""Describing the layers of a live model."""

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


def describe(model: keras.Model) -> Description:
    """Describes a model without its optimizer. A place is a position in `variables_of(model)`."""
    places = {id(variable): place for place, variable in enumerate(variables_of(model))}
    paths, layers = paths_of(model), {}
    depths = {id(layer): len(path) for layer, path in paths}
    encodings = {id(layer): encoding_of(layer) for layer, _ in paths}
    wiring = Wiring(model, lambda layer: encodings[id(layer)])
    for layer, path in paths:
        # Such a layer is described as one, together with the layers within it.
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
            key = UNNAMED if name.stem else name.text
            fed_by.setdefault(key, set()).add(encodings[id(encoder)])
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


def paths_of(model: keras.Model) -> list[tuple[keras.Layer, tuple[Name, ...]]]:
    """Returns the model and each layer within it, each with the shortest path that leads to it."""
    found, waiting = {}, deque[tuple[keras.Layer, tuple[Name, ...]]]([(model, ())])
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


def name_given_to(layer: keras.Layer) -> Name:
    """Returns the layer's name, which also says whether Keras or the user chose it."""
    return Name.of(layer.name, [stem_of(type(layer))])


def stem_of(kind: type) -> str:
    """Returns the name that Keras gives to the first unnamed layer of a class, such as "dense"."""
    return keras_private.to_snake_case(kind.__name__)


def is_table(layer: keras.Layer) -> bool:
    """Whether the layer itself owns a table. A table in a layer within it does not count."""
    own = keras_private.layer_variables(layer)
    return isinstance(layer, keras.layers.Embedding) or any(map(is_table_of_layer, own))


def meaning_of(layer: keras.Layer) -> dict[str, Any]:
    """Returns the arguments that say what a table's rows stand for. Empty for any other layer."""
    names = ("key_dtype", "mask_key", "mask_zero") if is_table(layer) else ()
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def as_meaning(encoding: str) -> dict[str, Any]:
    """Turns an `encoding_of` into the encoder's `Layer.meaning`, with its first word as the key."""
    kind, _, details = encoding.partition(" ")
    return {kind: details} if encoding else {}


def vocabulary(entries_checksum: int) -> str:
    """Returns the `encoding_of` a lookup layer whose vocabulary has that checksum."""
    return f"vocabulary {entries_checksum:016x}"


def encoding_of(layer: keras.Layer) -> str:
    """Returns a few words that say how a layer turns values into ids. Empty if it does not.

    Saves hold these words and compare them, so they must never change.
    """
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


def entry_of(variable: keras.Variable, place: int, role: str | None = None) -> Entry:
    """Describes a variable. By default its role is its name."""
    dtype, path = tf.as_dtype(variable.dtype), name_of(variable)
    if dtype == tf.string:
        raise TypeError(f"Variable '{path}' holds strings, which cannot be saved.")
    shape = tuple(map(int, variable.shape))
    return Entry(place, path, role or role_in(path), shape, dtype.name, None, variable.trainable)


def role_in(path: str) -> str:
    """Returns the last name in a variable's path. Keras's "variable_3" becomes "variable"."""
    name = path.rpartition("/")[2]
    return "variable" if without_number(name) == "variable" else name


def _entries(layer: keras.Layer, places: dict[int, int], depths: dict[int, int]) -> Iterator[Entry]:
    """Describes the variables of a layer, and of the layers within it.

    Args:
        layer: The layer.
        places: The place of each variable, by its `id`. Each variable that is described is removed
            from it, so that a shared variable gets only one owner.
        depths: The length of each layer's shortest path, by its `id`. An inner layer is skipped if
            the model also has it higher up. If this is empty, all inner layers are skipped.
    """
    # A keyed layer's counters have a role that names their encoding, and are cleared if it changes.
    encoded: Mapping[int, str] = getattr(layer, "encoded_weights", dict)()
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
