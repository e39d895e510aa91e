"""The description of a run: which variables it has, whose they are, and what they mean.

A description is plain data. The same one is made of a live model and recorded in a file.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

#: The role of the variable that holds an optimizer's learning rate.
RATE = "learning_rate"
#: The role of the variable that counts an optimizer's calls.
CALLS = "iteration"
#: The key in `Layer.encodings` of the encoders that are not told apart by their names.
UNNAMED = ""


class Name(NamedTuple):
    """The name of a layer or of a model."""

    text: str
    #: If Keras chose the name, what it has numbered, as "dense" in "dense_3". Otherwise empty.
    stem: str = ""
    #: Where a subclassed model or layer keeps a layer that Keras named, as in "tables/user".
    attribute: str = ""

    @classmethod
    def of(cls, text: str, stems: Collection[str]) -> Name:
        """Keras does not record who chose a name, so one of its form counts as Keras's."""
        stem = text if text in stems else without_number(text)
        return cls(text, stem if stem in stems else "")

    @property
    def number(self) -> int:
        """Keras numbers the layers of each class in the order in which they are created."""
        return int(self.text[len(self.stem) + 1 :] or 0) if self.stem else 0


def without_number(name: str) -> str:
    return re.sub(r"_[1-9][0-9]*$", "", name)


class Entry(NamedTuple):
    """One variable."""

    #: Its position among all variables of the run, and the name of its array in a save.
    place: int
    #: Its name for messages. It may have numbers that differ from one process to the next.
    path: str
    #: What it is for within its owner, such as "kernel" or "m".
    role: str
    shape: tuple[int, ...]
    dtype: str
    #: What becomes of it if saved state has no such variable. None if that state does not fit.
    if_absent: Literal["keep", "clear"] | None = None
    trainable: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer that has variables, or an encoder: a layer without any that turns values into ids.

    A layer's variables include those of the layers within it, unless a table or a model is among
    them.
    """

    #: The names of the layers around it, without the model's, and then its own.
    path: tuple[Name, ...]
    variables: tuple[Entry, ...] = ()
    #: What gives a table's rows or an encoder's ids their meaning, such as the kind of key.
    meaning: dict[str, Any] = field(default_factory=dict)
    is_table: bool = False
    #: The model's inputs that reach the layer. Empty in a subclassed model.
    inputs: tuple[Name, ...] = ()
    #: The vocabularies, bin boundaries and hashes of the encoders that feed it. In a subclassed
    #: model any encoder may, so all are listed, each under the name that its user gave it.
    encodings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def has_weights(self) -> bool:
        return any(entry.if_absent is None for entry in self.variables)


@dataclass(frozen=True, eq=False)
class Optimizer:
    """One optimizer, without those that it wraps."""

    #: As in "tso.adam" or "keras.optimizers.Adam". Empty if a file does not tell it.
    rule: str
    #: The variables that belong to no weight, such as the step count.
    counters: tuple[Entry, ...] = ()
    #: The state of each weight that it trains, by that weight's place.
    slots: dict[int, tuple[Entry, ...]] = field(default_factory=dict)
    #: The learning rate that the program gave it, if that is known and is a number.
    given_rate: float | None = None
    #: How many calls make one update. None if a file does not tell it.
    accumulation_steps: int | None = None


@dataclass(frozen=True, eq=False)
class Description:
    """A model with its optimizer."""

    name: Name
    #: In the order in which they run, which layers without weights do not change.
    layers: tuple[Layer, ...]
    #: Each wrapper comes before the optimizers within it. Empty if the model has no optimizer.
    optimizers: tuple[Optimizer, ...] = ()
    #: The variables outside the model that the optimizer trains.
    outside: tuple[Entry, ...] = ()

    def name_of(self, layer: Layer) -> str:
        """The layer's own name. It is its path for an encoder, or if another has that name."""
        texts = [name.text for name in layer.path] or [self.name.text]
        namesakes = [each for each in self.layers if each.path and each.path[-1].text == texts[-1]]
        return "/".join(texts) if len(namesakes) > 1 or not layer.variables else texts[-1]

    def entries(self) -> list[Entry]:
        """All variables, in the order of their places."""
        groups = [self.outside, *(layer.variables for layer in self.layers)]
        for optimizer in self.optimizers:
            groups += [optimizer.counters, *optimizer.slots.values()]
        return sorted(entry for group in groups for entry in group)

    def to_json(self) -> dict[str, Any]:
        """JSON writes each `Name` and `Entry` as a list of its fields."""
        return vars(self) | {
            "layers": list(map(vars, self.layers)),
            "optimizers": list(map(vars, self.optimizers)),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Description:
        def layer(fields: dict[str, Any]) -> Layer:
            path, inputs = (tuple(Name(*x) for x in fields[key]) for key in ("path", "inputs"))
            variables = _entries(fields["variables"])
            return replace(Layer(**fields), path=path, inputs=inputs, variables=variables)

        def optimizer(fields: dict[str, Any]) -> Optimizer:
            slots = {int(place): _entries(each) for place, each in fields["slots"].items()}
            return replace(Optimizer(**fields), counters=_entries(fields["counters"]), slots=slots)

        layers, optimizers = map(layer, data["layers"]), map(optimizer, data["optimizers"])
        return cls(Name(*data["name"]), tuple(layers), tuple(optimizers), _entries(data["outside"]))


def _entries(lists: list[list[Any]]) -> tuple[Entry, ...]:
    entries = (Entry(*fields) for fields in lists)
    return tuple(entry._replace(shape=tuple(entry.shape)) for entry in entries)
