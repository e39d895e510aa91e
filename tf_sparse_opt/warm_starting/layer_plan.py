"""Deciding which layers a warm start loads, and from which saved variables; then loading them.

Throughout, `own` describes a part of the model that is loaded, and `saved` a part of the source.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.checkpointing.live_state import LiveState
from tf_sparse_opt.core import keys as key_layout
from tf_sparse_opt.core.keys import FIRST, KeyWeights
from tf_sparse_opt.core.types import HOST, Array
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.state import fitting, matching, models
from tf_sparse_opt.state.description import Description, Entry, Layer
from tf_sparse_opt.state.wiring import Wiring
from tf_sparse_opt.tables import key_editing
from tf_sparse_opt.tables.keys.key_map import KeyMap
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.warm_starting import copying
from tf_sparse_opt.warm_starting.copying import RowMap, with_rows_of
from tf_sparse_opt.warm_starting.source import Source
from tf_sparse_opt.warm_starting.vocabularies import Vocabularies


class Pair(NamedTuple):
    """One variable of the model, and the source's variable from which it is loaded."""

    saved: Entry
    own: Entry
    #: Which rows are taken, if the variable is a table of another size. Otherwise None.
    row_map: RowMap | None = None
    #: Whether a live source has the very same variable as the model, so that nothing is written.
    is_shared: bool = False


@dataclass
class LayerLoad:
    """How one layer of the model is loaded from the source's layer `saved`."""

    saved: Layer
    pairs: list[Pair]
    #: New values for the variables that are not copied, by their places: a key map that was rebuilt
    #: for another capacity, or zeros.
    values: dict[int, Array | tf.Variable] = field(default_factory=dict)
    #: For a table of another size, the report's words on how much of the source it takes.
    remark: str = ""


class LayerPlan:
    """What a warm start will do with each layer. Nothing changes until `write` is called."""

    def __init__(self, run: LiveState, source: Source, rename: Mapping[str, str]) -> None:
        self._run, self._source, self._variables = run, source, run.variables()
        self.saved, self.own = source.description, run.describe(source.save_format)
        self._vocabularies = Vocabularies(run.model)
        #: The layer that owns each `tf.Variable` of the model, by the variable's Python `id`.
        self._owners = {
            id(keras_private.tf_variable(variable)): layer
            for layer in reversed(keras_private.all_layers(run.model))
            for variable in keras_private.layer_variables(layer)
        }
        #: For each layer of the model that is loaded, how.
        self.loads: dict[Layer, LayerLoad] = {}
        #: For each layer of the model that has weights and is not loaded, the reason.
        self.fresh: dict[Layer, str] = {}
        #: The tables that are not loaded only because it is uncertain which saved layer they are.
        self.in_doubt: list[Layer] = []
        self._renamed = _renamed(self.saved, self.own, rename)
        #: For each layer of the model that has a match, the saved layer, whether or not it fits.
        self.matches = matching.match(self.saved, self.own, rename) | self._shared_layers()
        #: The tables that were matched with one of several saved tables by their position alone.
        self.by_position = set(filter(self._is_by_position, self.matches))
        if source.save_format == 1:
            # This format records no inputs, and positions are unsafe in a model that has changed.
            self.matches = {k: old for k, old in self.matches.items() if k not in self.by_position}
        left = [x for x in self.saved.layers if x.has_weights and x not in self.matches.values()]
        for layer in self.own.layers:
            if layer in self.matches:
                outcome = self._load_or_reason(self.matches[layer], layer)
            else:
                outcome = matching.why_unmatched(layer, self.own, self.saved, left)
                if layer.is_table and matching.candidates(layer, left):
                    self.in_doubt.append(layer)
            if isinstance(outcome, LayerLoad):
                self.loads[layer] = outcome
            elif layer.has_weights:
                self.fresh[layer] = outcome
        used = {load.saved for load in self.loads.values()}
        #: The source's layers that have weights and are not loaded into any layer.
        self.unused = [x for x in self.saved.layers if x.has_weights and x not in used]
        #: The variables of all loaded layers, each with the source's variable that it takes.
        self.pairs = [pair for load in self.loads.values() for pair in load.pairs]

    def _is_by_position(self, own: Layer) -> bool:
        """Returns whether only its position tells a matched table from other saved ones.

        That is so if Keras named it and several saved tables have its width, unless its match is
        the only one that also has its number of rows.
        """
        if not own.is_table or own in self._renamed or self._is_shared(own):
            return False
        shape = own.variables[0].shape
        alike = [x.variables[0].shape for x in matching.candidates(own, self.saved.layers)]
        is_only_of_its_shape = (
            alike.count(shape) == 1 and self.matches[own].variables[0].shape == shape
        )
        return sum(each[1:] == shape[1:] for each in alike) > 1 and not is_only_of_its_shape

    def write(self) -> None:
        """Writes the weights. `OptimizerPlan.write` must follow, to bring their state in line."""
        written = (self._variables[pair.own.place] for pair in self.pairs if not pair.is_shared)
        with key_editing.restoring(written, with_state=True):
            for pair in self.pairs:
                variable = self._variables[pair.own.place]
                table = Table.of(variable)
                for pending in table.pending_steps():
                    pending.set_deferring_optimizer(None)
                if not pair.is_shared:
                    copying.copy(self._source, pair.saved, variable, pair.row_map)
                if pair.row_map and table.keys:  # A row without a key must be zero.
                    copying.fill(variable, 0, pair.row_map.count)
            with tf.device(HOST):
                for load in self.loads.values():
                    for place, value in load.values.items():
                        self._variables[place].assign(value)
            self._run.after_restore()

    def _in_source(self, own: Entry) -> Entry | None:
        """Returns the source's entry for a variable that a live source shares with the model."""
        return self._source.live_entries.get(id(self._variables[own.place]))

    def _is_shared(self, layer: Layer) -> bool:
        """Returns whether a layer has variables, and a live source shares all of them."""
        return bool(layer.variables) and all(map(self._in_source, layer.variables))

    def _shared_layers(self) -> dict[Layer, Layer]:
        """Returns a match for each layer that a live source shares, whatever the names say."""
        owners = {entry: layer for layer in self.saved.layers for entry in layer.variables}
        firsts = {x: self._in_source(x.variables[0]) for x in self.own.layers if self._is_shared(x)}
        return {layer: owners[entry] for layer, entry in firsts.items() if entry in owners}

    def _load_or_reason(self, saved: Layer, own: Layer) -> LayerLoad | str:
        """Returns how to load the layer `own` from its match, or else why that does not fit."""
        shared = [Pair(x, e, is_shared=True) for e in own.variables if (x := self._in_source(e))]
        if self._is_shared(own):
            return LayerLoad(saved, shared)
        table = next((entry for entry in own.variables if self._is_table(entry)), None)
        key_map = Table.of(self._variables[table.place]).keys if table else None
        # A table may have another size, so the saved layer is compared as if it had been resized.
        resizable = {e.role: e for e in own.variables if e is table or self._grows(e, key_map)}
        resized = tuple(
            with_rows_of(resizable[e.role], e) if e.role in resizable else e
            for e in saved.variables
        )
        expected = replace(self._vocabularies.with_grown(saved, own), variables=resized)
        if own in self._renamed and self._has_unknown_encoders(saved, own):
            expected = replace(expected, encodings={})
        # LoRA's factors add nothing while the second is zero, so a layer can start without them.
        lora = [] if any(map(_is_lora, saved.variables)) else list(filter(_is_lora, own.variables))
        needed = tuple(entry for entry in own.variables if entry not in lora)
        if reason := fitting.misfit(expected, replace(own, variables=needed)):
            return reason
        as_saved = {entry.place: entry for entry in saved.variables}
        fitted = fitting.paired(resized, own.variables)
        pairs = {new: Pair(as_saved[old.place], new) for old, new in fitted}
        load = LayerLoad(saved, [])
        cleared = [e for e in own.variables if e.if_absent == "clear" and e not in pairs]
        cleared += [entry for entry in lora if entry.role.endswith("_b")]
        load.values = {entry.place: np.zeros(entry.shape, entry.dtype) for entry in cleared}
        if table and (size := pairs[table].saved.shape[0]) != table.shape[0]:
            row_map = RowMap(min(size, table.shape[0]))
            load.remark = f"it has {table.shape[0]} rows, and the source {size}"
            if key_map:
                try:
                    row_map = self._fit_keys(key_map, own, load)
                except key_editing.NoRoomError:
                    return "it has `evict=None`, and the source has more keys than its capacity"
            pairs[table] = pairs[table]._replace(row_map=row_map)
        pairs |= {pair.own: pair for pair in shared}
        load.pairs = [pair for pair in pairs.values() if pair.own.place not in load.values]
        return load

    def _is_table(self, entry: Entry) -> bool:
        """Returns whether a variable is the table of an `Embedding` or of this package's layers."""
        variable = self._variables[entry.place]
        layer = self._owners.get(id(variable))
        if isinstance(layer, keras.layers.Embedding):
            return keras_private.tf_variable(keras_private.embedding_table(layer)) is variable
        return Table.of(variable).state.owned_by_layer

    def _grows(self, entry: Entry, key_map: KeyMap | None) -> bool:
        """Returns whether a variable belongs to the key map, and must fit the map's capacity.

        The map's counters also grow with the capacity, but they are cleared if they do not fit.
        """
        weights = key_map.weights if key_map else None
        sized = (weights.keys, weights.stamps, weights.buckets) if weights else ()
        return any(self._variables[entry.place] is variable for variable in sized)

    def _fit_keys(self, key_map: KeyMap, own: Layer, load: LayerLoad) -> RowMap:
        """Rebuilds the source's key map at the model's capacity, and puts it into `load.values`.

        Returns the rows of the keys that are kept. Raises `NoRoomError` if there are too many keys
        and the layer evicts none.
        """
        entries = {id(self._variables[entry.place]): entry for entry in own.variables}
        ours = KeyWeights._make(entries[id(variable)] for variable in key_map.weights)
        by_role = {entry.role: entry for entry in load.saved.variables}
        theirs = KeyWeights._make(by_role.get(entry.role) for entry in ours)
        shape = key_layout.shapes(theirs.keys.shape[0] - FIRST, key_map.policy.min_count).counters
        read, counters = self._source.read, np.zeros(ours.counters.shape, np.int32)
        if theirs.counters and theirs.counters.shape == shape:
            counters = read(theirs.counters)
        with tf.device(HOST):
            vectors = (tf.constant(read(x)) for x in (theirs.header, theirs.keys, theirs.stamps))
            old = KeyWeights._make([*vectors, None, counters])
            new, kept = key_editing.resized(
                key_map.name, old, key_map.policy, key_map.weights.capacity
            )
        load.values = {entry.place: value for entry, value in zip(ours, new, strict=True)}
        keys = len(key_editing.live_rows(old, key_map.policy))
        load.remark = f"it has another capacity, and keeps {len(kept) - FIRST} of {keys} keys"
        return RowMap(len(kept), kept.numpy())

    def _has_unknown_encoders(self, saved: Layer, own: Layer) -> bool:
        """Returns whether it is unknown which encoder, such as a lookup layer, feeds either layer.

        That is the case within a subclassed model, which has no graph of layers.
        """
        layer = id(self._owners.get(id(self._variables[own.variables[0].place])))
        is_unknown = self._wiring.nearby_encoders[layer] or not self._wiring.feeds[layer].inputs
        return bool(is_unknown) or (saved.is_table and not saved.inputs)

    @functools.cached_property
    def _wiring(self) -> Wiring:
        return Wiring(self._run.model, functools.cache(models.encoding_of))


def _is_lora(entry: Entry) -> bool:
    return entry.role.rpartition("/")[2].startswith("lora_")


def _renamed(saved: Description, own: Description, rename: Mapping[str, str]) -> set[Layer]:
    """Returns the model's layers with weights that `rename` names. Raises for a repeated layer."""
    for description, names, whose in ((saved, rename.values(), "source"), (own, rename, "model")):
        named = Counter(x for n in names for x in matching.named(description, n, f"The {whose}"))
        if twice := [layer for layer, count in named.items() if count > 1]:
            raise ValueError(
                f"`rename` names layer '{description.name_of(twice[0])}' of the {whose} twice. "
                f"Name each layer once. Received: rename={dict(rename)}"
            )
    return {layer for layer in named if layer.has_weights}
