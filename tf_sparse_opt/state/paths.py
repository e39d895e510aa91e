"""Describing state from nothing but the paths of its variables.

Nothing more is known of the slots of stock optimizers, or of any variable in a save of format 1.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import keras

from tf_sparse_opt.keras3.resources import lookup_layers
from tf_sparse_opt.state import models
from tf_sparse_opt.state.description import CALLS, RATE, Description, Entry, Layer, Name, Optimizer

#: The only key in `Layer.encodings` for format 1, which does not say what a vocabulary feeds.
_ANY_VOCABULARY = "/"


def optimizer_of(rule: str, variables: Sequence[Entry], weights: Sequence[Entry]) -> Optimizer:
    """Describes an optimizer that trains `weights`, by the names of its own `variables`.

    Keras names a slot by the path of its weight, with underscores for slashes, and then its role.
    A variable that is not named after a weight counts as a counter.
    """
    by_prefix = defaultdict[str, list[int]](list)
    for weight in weights:
        by_prefix[weight.path.replace("/", "_")].append(weight.place)
    counters, slots, seen = [], defaultdict[int, tuple[Entry, ...]](tuple), Counter[str]()
    names = [entry.path.rpartition("/")[2] for entry in variables]
    for entry, name in zip(variables, names, strict=True):
        ends = [i for i, letter in enumerate(name) if letter == "_" and name[:i] in by_prefix]
        if ends:  # Weights that share a path get their slots in turn.
            owners = by_prefix[name[: ends[-1]]]
            slots[owners[seen[name] % len(owners)]] += (entry._replace(role=name[ends[-1] + 1 :]),)
            seen[name] += 1
        elif name == "accumulator" and names.count(name) == len(weights):
            # In files from Keras 3.8, Adagrad and Ftrl have one name for this slot of all weights.
            slots[weights[seen[name]].place] += (entry._replace(role=name),)
            seen[name] += 1
        elif entry.shape:
            counters.append(entry._replace(role="variable"))
        else:
            role = models.role_in(name)
            counters.append(entry._replace(role=role, if_absent="keep" if role == RATE else None))
    return Optimizer(rule, tuple(counters), dict(slots))


def of_format_1(run: dict[str, Any], model: keras.Model) -> Description:
    """Describes a save of format 1 by its manifest's `run`. Compare it with `as_in_format_1`."""
    optimizer = run["optimizer"] or {"variables": [], "trains": [], "rules": ""}
    entries = [
        Entry(place, each["path"], "", tuple(each["shape"]), each["dtype"], trainable=True)
        for place, each in enumerate([*run["model"], *optimizer["variables"]])
    ]
    count, outside = len(run["model"]), optimizer["trains"].count(None)
    others = itertools.count(count)
    trains = [next(others) if place is None else place for place in optimizer["trains"]]
    vocabularies = list(map(models.vocabulary, run["vocabularies"]))
    layers = [
        replace(layer, encodings={_ANY_VOCABULARY: vocabularies})
        for layer in _layers(entries[:count], _stems(model))
    ]
    rules = re.findall(r"[^(), ]+", optimizer["rules"])
    return Description(
        Name("", "model"),
        (*layers, *_lookups(vocabularies)),
        _optimizers(rules, entries[count + outside :], [entries[place] for place in trains]),
        tuple(entries[count : count + outside]),
    )


def as_in_format_1(own: Description, model: keras.Model) -> Description:
    """Reduces the description of a live model to what a save of format 1 would have recorded."""
    owners = {entry.place: layer for layer in own.layers for entry in layer.variables}
    entries, layers = own.entries(), []
    for layer in _layers(entries[: len(owners)], _stems(model)):
        owner = owners[layer.variables[0].place]
        fed_by = {x for each in owner.encodings.values() for x in each if "vocabulary" in x}
        encodings = {_ANY_VOCABULARY: sorted(fed_by)}
        layers.append(replace(layer, is_table=owner.is_table, encodings=encodings))
    trained = [entries[place] for part in own.optimizers[:1] for place in part.slots]
    rules, state = [part.rule for part in own.optimizers], entries[len(owners) + len(own.outside) :]
    return Description(
        Name("", "model"),
        (*layers, *_lookups(list(map(models.encoding_of, lookup_layers(model))))),
        _optimizers(rules, state, trained),
        own.outside,
    )


def _stems(model: keras.Model) -> set[str]:
    """Returns the names that Keras gives to unnamed layers of its own classes and the model's."""
    kinds = [type(layer) for layer, _ in models.paths_of(model)]
    kinds += [kind for kind in vars(keras.layers).values() if isinstance(kind, type)]
    return {*map(models.stem_of, kinds), "seed_generator"} - {"layer"}


def _layers(entries: Sequence[Entry], stems: Collection[str]) -> list[Layer]:
    """Groups variables into layers by their paths. A role that comes again starts a new layer.

    A layer gets only the last name of its path, since loading a model can change the others.
    """
    groups: list[tuple[str, list[Entry]]] = []
    for entry in entries:
        owner, role = entry.path.rpartition("/")[0], models.role_in(entry.path)
        known = [each.role for each in groups[-1][1]] if groups and groups[-1][0] == owner else []
        if not known or (role in known and role != "variable"):
            groups.append((owner, []))
        entry = entry._replace(role=role)
        if role == "seed_generator_state":
            entry = entry._replace(if_absent="keep")
        elif role == "counters" and "buckets" in known:
            entry = entry._replace(if_absent="clear")
        groups[-1][1].append(entry)
    return [
        Layer((Name.of(owner.rpartition("/")[2], stems),), tuple(variables))
        for owner, variables in groups
    ]


def _lookups(vocabularies: Sequence[str]) -> list[Layer]:
    """Returns a numbered lookup layer for each vocabulary, since format 1 does not name them."""
    return [
        Layer((Name(f"lookup_{number}", "lookup"),), meaning=models.as_meaning(each))
        for number, each in enumerate(vocabularies, 1)
    ]


def _optimizers(
    rules: Sequence[str], state: Sequence[Entry], trained: Sequence[Entry]
) -> tuple[Optimizer, ...]:
    """Divides `state` among the optimizers. The variables of each begin with its step count."""
    starts = [i for i, entry in enumerate(state) if models.role_in(entry.path) == CALLS]
    bounds = zip(rules, starts, [*starts[1:], len(state)], strict=False)
    parts = [optimizer_of(rule, state[start:end], trained) for rule, start, end in bounds]
    if parts:  # The outermost optimizer lists every trained weight, even one without slots.
        slots = {weight.place: parts[0].slots.get(weight.place, ()) for weight in trained}
        parts[0] = replace(parts[0], slots=slots)
    return tuple(parts)
