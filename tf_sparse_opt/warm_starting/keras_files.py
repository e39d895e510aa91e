"""A `.keras` file as the source of a warm start.

The file names its arrays only by position. To learn what they are, the model is rebuilt from its
config as a *skeleton*, which has no values, and is described like a live model. Shapes, dtypes and
values all come from the file.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST, Array, Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import variables_of
from tf_sparse_opt.keras3.weight_files import Store
from tf_sparse_opt.optimizers import describing
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.layout import Layout
from tf_sparse_opt.optimizers.row_access import all_optimizers, inner_optimizers
from tf_sparse_opt.optimizers.split_optimizer import SplitOptimizer
from tf_sparse_opt.state import models
from tf_sparse_opt.state.description import Description, Entry, Layer, Name, Optimizer
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tf_compat.hollow_variables import hollow
from tf_sparse_opt.warm_starting import keras_archive, keras_groups, skeletons
from tf_sparse_opt.warm_starting.keras_archive import Archive, Group
from tf_sparse_opt.warm_starting.source import Source


@contextlib.contextmanager
def opened(path: str, model: keras.Model) -> Iterator[Source]:
    """Opens a `.keras` file as a source. Raises `ValueError` if the file is damaged.

    `model` is the model to be loaded. It supplies the user's own classes, and is not changed.
    """
    with keras_archive.opened(path) as archive:
        source = skeletons.in_isolation(lambda: _KerasFile(archive, model), model)
        if source.why_no_optimizer:
            warnings.warn(
                f"The optimizer's state in '{path}' cannot be used, so only weights are taken: "
                f"{source.why_no_optimizer}. To keep that state, start from the model that was "
                "saved, or from a `CheckpointManager`'s folder.",
                stacklevel=4,
            )
        yield source


class _KerasFile(Source):
    """The source for an open archive. Create it within `skeletons.in_isolation`."""

    def __init__(self, archive: Archive, target: keras.Model) -> None:
        self._archive = archive
        #: The file's array for each entry of the description, by the entry's place.
        self._arrays: dict[int, h5py.Dataset] = {}
        #: The place of each variable of the skeleton, by the variable's Python `id`.
        self._places: dict[int, int] = {}
        #: Why the saved optimizer state cannot be used. Empty if it can, or if there is none.
        self.why_no_optimizer = ""
        model = skeletons.model_of(archive, target)
        self.description = self._describe_model(model)
        try:
            self.description = replace(self.description, optimizers=self._optimizers(model))
        except Exception as error:  # The user's own classes run here, and may raise anything.
            self.why_no_optimizer = str(error).partition("\n")[0].rstrip(".")

    def read(self, entry: Entry, chunk: slice | tuple[()] = ()) -> Array:
        values = np.asarray(self._arrays[entry.place][chunk])
        return values.view(tf.as_dtype(entry.dtype).as_numpy_dtype)

    def rows(self, entry: Entry) -> Iterator[tuple[Array, Tensor]]:
        for chunk in rows.chunks(entry.shape):
            with tf.device(HOST):
                values = tf.convert_to_tensor(self.read(entry, chunk))
            yield np.arange(chunk.start, chunk.stop, dtype=np.int64), values

    def _describe_model(self, model: keras.Model) -> Description:
        """Describes the saved layers by means of the skeleton `model`, and notes their arrays."""
        groups = self._archive.groups
        layers, variables = keras_groups.of_layers(model, groups), variables_of(model)
        self._places = {id(variable): place for place, variable in enumerate(variables)}
        records = {}
        for path, layer in layers.items():
            group = groups.get(path, Group(None, {}))
            layer.name, records[id(layer)] = group.name or layer.name, Store(group.arrays).layout()
            _load_assets(layer, group, os.path.join(self._archive.assets, path))
            keys = _keys_of_variables(layer, group)
            self._arrays |= {self._places[x]: group.arrays[key] for x, key in keys.items()}
        skeleton, described = models.describe(model), []
        paths = {id(layer): names for layer, names in models.paths_of(model)}
        saved = {paths[key]: record for key, record in records.items() if key in paths}
        for each in skeleton.layers:
            # The file may lack some variables. Keras does not save a seed generator, for one.
            in_file = (entry for entry in each.variables if entry.place in self._arrays)
            found = [_as_saved(entry, self._arrays[entry.place]) for entry in in_file]
            if found or (not each.variables and each.path in saved):
                layer = replace(each, variables=tuple(found))
                described.append(_as_recorded(layer, saved.get(each.path)))
        real = {k: layer for k, layer in layers.items() if not isinstance(layer, skeletons.StandIn)}
        known = {path: paths.get(id(layer), ()) for path, layer in real.items()}
        return replace(skeleton, layers=(*described, *self._unknown_layers(known)))

    def _unknown_layers(self, known: dict[str, tuple[Name, ...]]) -> Iterator[Layer]:
        """Yields the saved layers whose arrays match no variables of the skeleton.

        They fit no layer, but the report lists them. `known` has the names of the skeleton's real
        layers, by the paths of their groups.
        """
        groups, taken = self._archive.groups, {array.name for array in self._arrays.values()}
        entries = defaultdict[str, list[Entry]](list)
        for path, group in groups.items():
            arrays = [x for key, x in group.arrays.items() if key.isdigit() or path not in known]
            if "optimizer" in path.split("/") or any(x.name in taken for x in arrays):
                continue
            while path not in known and keras_groups.parent_of(path, groups) not in known:
                path = keras_groups.parent_of(path, groups)
            for array in arrays:
                entry = Entry(-1 - len(self._arrays), array.name[1:], array.name, (), "")
                self._arrays[entry.place] = array
                entries[path].append(_as_saved(entry, array))
        for path, variables in entries.items():
            name = keras_groups.saved_name(path, groups[path])
            names = known.get(path, (*known[keras_groups.parent_of(path, known)], name))
            yield Layer(names, tuple(variables))

    def _optimizers(self, model: keras.Model) -> tuple[Optimizer, ...]:
        """Describes the saved optimizers, and notes their arrays. Returns () if none has state.

        Raises if the saved state is not what the skeleton's optimizer would have saved.
        """
        if not (self._archive.config.get("compile_config") or {}).get("optimizer"):
            return ()
        optimizer = skeletons.optimizer_of(self._archive)
        stores = _saved_arrays(optimizer, self._archive.groups)
        if not any(_holds_state(part, store) for part, store in stores.items()):
            return ()
        weights = model.trainable_variables
        for weight in weights:
            if (array := self._arrays.get(self._places[id(weight)])) is None:
                raise ValueError(f"the file has no variable '{weight.path}'")
            if array.shape != tuple(weight.shape):
                keras_private.replace_value(weight, hollow(array.shape, weight.dtype))
        optimizer.build(weights)
        for part, store in stores.items():
            variables = keras_private.own_variables(part)
            arrays = _state_of(part, store)
            for variable, array in zip(variables, arrays, strict=True):
                self._arrays[self._places.setdefault(id(variable), len(self._places))] = array
        return describing.describe(optimizer, self._places)


def _as_saved(entry: Entry, array: h5py.Dataset) -> Entry:
    """Returns the entry with the shape and the dtype of its array in the file."""
    dtype = "bfloat16" if array.dtype.kind == "V" else array.dtype.name  # HDF5 lacks bfloat16.
    return entry._replace(shape=array.shape, dtype=dtype)


def _as_recorded(layer: Layer, record: dict[str, Any] | None) -> Layer:
    """Returns a layer's description with the arguments that a keyed layer recorded in the file.

    The skeleton of a subclassed model is built by the current code, which may pass other arguments.
    `record` is None for any other layer.
    """
    if record is None:
        return layer
    role = record["counters"]
    entries = (e._replace(role=role) if e.if_absent == "clear" else e for e in layer.variables)
    return replace(layer, variables=tuple(entries), meaning=record["meaning"])


def _load_assets(layer: keras.Layer, group: Group, folder: str) -> None:
    """Loads a skeleton layer's assets, such as its vocabulary, from `folder` if it has any."""
    if hasattr(layer, "load_assets") and os.path.isdir(folder):
        if not keras_private.layer_variables(layer):  # A vocabulary may need its TF-IDF weights.
            layer.load_own_variables({key: array[()] for key, array in group.arrays.items()})
        layer.load_assets(folder)


def _keys_of_variables(layer: keras.Layer, group: Group) -> dict[int, str]:
    """Returns the name in `group` of each saved variable of a layer, by the variable's `id`.

    The result is empty if the group has other arrays than the layer would save.
    """
    own, written = keras_private.layer_variables(layer), dict[str, Any]()
    if getattr(layer, "lora_enabled", False):  # Saving would compute the whole merged kernel.
        written = {str(i): v for i, v in enumerate(v for v in own if "lora_" not in v.name)}
    elif own:
        layer.save_own_variables(written)
    keys = {id(value): key for key, value in written.items() if any(value is v for v in own)}
    numbers = [{key for key in each if key.isdigit()} for each in (written, group.arrays)]
    return keys if numbers[0] == numbers[1] and set(keys.values()) <= group.arrays.keys() else {}


def _saved_arrays(
    optimizer: keras.Optimizer, groups: dict[str, Group]
) -> dict[keras.Optimizer, dict[str, h5py.Dataset]]:
    """Returns the arrays that the optimizer and each optimizer within it saved, by their names."""
    stores = {}
    for path, part in keras_groups.walk(optimizer, "optimizer", groups).items():
        stores[part] = arrays = groups[path].arrays if path in groups else {}
        if isinstance(part, SplitOptimizer):
            for prefix, each in (("own_", part), ("tables_", part.tables), ("dense_", part.dense)):
                keys = (key for key in arrays if key.startswith(prefix))
                stores[each] = {key.removeprefix(prefix): arrays[key] for key in keys}
    return {part: stores[part] for part in all_optimizers(optimizer)}


def _holds_state(part: keras.Optimizer, store: dict[str, h5py.Dataset]) -> bool:
    """Returns whether `store` has the arrays of an optimizer that was built or had stepped.

    `part` is its skeleton, not yet built, so any array beyond its variables is a slot. Array "0" is
    the call count. A wrapper never counts.
    """
    if "0" not in store or inner_optimizers(part):
        return False
    return str(len(keras_private.own_variables(part))) in store or bool(store["0"][()])


def _state_of(part: keras.Optimizer, store: dict[str, h5py.Dataset]) -> list[h5py.Dataset]:
    """Returns the saved array for each variable of a built optimizer. Raises unless all fit."""
    variables = keras_private.own_variables(part)
    arrays = [store[str(i)] for i in range(sum(map(str.isdigit, store)))]
    if inner_optimizers(part):  # Keras's wrappers repeat the variables of those within them.
        arrays = arrays[: len(variables)]
    fits = [array.shape for array in arrays] == [tuple(variable.shape) for variable in variables]
    if isinstance(part, SparseOptimizer):
        saved, own = Layout.of(store), part._layout()
        fits &= not saved.stock and list(saved.roles) == list(own.roles)
        if any(owner is not None for owner in saved.owners):  # Format 1 does not record them.
            fits &= list(saved.owners) == list(own.owners)
    if not fits:
        raise ValueError(f"that of '{part.name}' does not fit the model's trainable variables")
    return arrays
