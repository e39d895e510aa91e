"""The description of a run: which variables it has, who owns them, and what they mean.

A description is plain data. A live model and a saved file give the same kind of description, so
that the two can be compared. In it, a variable is known by its *place* among all variables of the
run, and by its *role* within its layer or optimizer. An *encoder* is a layer that turns raw values
into ids, such as `StringLookup` or `Hashing`.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

#: The role of the variable that holds an optimizer's learning rate.
RATE = "learning_rate"
#: The role of the variable that counts how often an optimizer has been applied.
CALLS = "iteration"
#: The key in `Layer.encodings` under which encoders are listed without regard to their names.
UNNAMED = ""


class Name(NamedTuple):
    """The name of a layer or of a model."""

    text: str
    #: If Keras chose the name, the name without its number, as "dense" for "dense_3". Empty if the
    #: user chose it.
    stem: str = ""
    #: For a layer that Keras named: the attribute in which a subclassed model or layer holds it,
    #: with any keys, as in "tables/user". Otherwise empty.
    attribute: str = ""

    @classmethod
    def of(cls, text: str, stems: Collection[str]) -> Name:
        """Returns the name `text`, taken to be Keras's if it is one of `stems`, numbered or not.

        Keras does not record who chose a name, so only the form can tell.
        """
        stem = text if text in stems else without_number(text)
        return cls(text, stem if stem in stems else "")

    @property
    def number(self) -> int:
        """The number in a name that Keras chose, or 0. A layer created later has a higher one."""
        return int(self.text[len(self.stem) + 1 :] or 0) if self.stem else 0


def without_number(name: str) -> str:
    """Removes a suffix such as "_3", which Keras adds to make a name unique."""
    return re.sub(r"_[1-9][0-9]*$", "", name)


class Entry(NamedTuple):
    """The description of one variable."""

    #: The variable's position among all variables of the run. A save names its array by this.
    place: int
    #: The variable's name for messages. The numbers in it may differ from one process to the next.
    path: str
    #: What the variable is for within its layer or optimizer, such as "kernel" or "m".
    role: str
    shape: tuple[int, ...]
    dtype: str
    #: What a restore does if the saved state has no variable that fits this one. "keep" leaves the
    #: value as it is, "clear" sets it to zero, and None means that the saved state does not fit.
    if_absent: Literal["keep", "clear"] | None = None
    trainable: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    """The description of a layer that has variables, or of an encoder.

    A layer's variables include those of the layers within it. But if a table or a model is among
    the inner layers, or the layer is itself a model, each inner layer has its own description.
    """

    #: The names of the enclosing layers from the outside in, and then the layer's own name. The
    #: outermost model is left out, so its path is empty.
    path: tuple[Name, ...]
    variables: tuple[Entry, ...] = ()
    #: What gives a table's rows or an encoder's ids their meaning, such as the kind of key.
    meaning: dict[str, Any] = field(default_factory=dict)
    is_table: bool = False
    #: The model's inputs that reach the layer. Empty in a subclassed model.
    inputs: tuple[Name, ...] = ()
    #: The `models.encoding_of` each encoder that feeds the layer, under `UNNAMED`. In a subclassed
    #: model any encoder may feed a table, so all are listed, each under the name that its user gave
    #: it, if any.
    encodings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def has_weights(self) -> bool:
        """Whether the layer has a variable that saved state must hold. A seed is not one."""
        return any(entry.if_absent is None for entry in self.variables)


@dataclass(frozen=True, eq=False)
class Optimizer:
    """The description of one optimizer, without the state of any optimizer that it wraps."""

    #: The name of the rule, such as "tso.adam" or "keras.optimizers.Adam". Empty if it is unknown.
    rule: str
    #: The variables that belong to no weight, such as the step count.
    counters: tuple[Entry, ...] = ()
    #: The slots of each weight that the optimizer trains, by that weight's place.
    slots: dict[int, tuple[Entry, ...]] = field(default_factory=dict)
    #: The learning rate that the program gave, before callbacks changed it. None for a schedule, or
    #: if it is unknown.
    given_rate: float | None = None
    #: The optimizer's `gradient_accumulation_steps`, or 1 without accumulation. None if unknown.
    accumulation_steps: int | None = None


@dataclass(frozen=True, eq=False)
class Description:
    """The description of a model and its optimizer."""

    name: Name
    #: In the order in which the model calls them. A new layer without weights does not change that.
    layers: tuple[Layer, ...]
    #: Each wrapper comes before the optimizers within it. Empty if the model has no optimizer.
    optimizers: tuple[Optimizer, ...] = ()
    #: The variables outside the model that the optimizer trains.
    outside: tuple[Entry, ...] = ()

    def name_of(self, layer: Layer) -> str:
        """Returns a layer's name for messages: its whole path for an encoder or a repeated name."""
        texts = [name.text for name in layer.path] or [self.name.text]
        namesakes = [each for each in self.layers if each.path and each.path[-1].text == texts[-1]]
        return "/".join(texts) if len(namesakes) > 1 or not layer.variables else texts[-1]

    def entries(self) -> list[Entry]:
        """Returns all variables, in the order of their places."""
        groups = [self.outside, *(layer.variables for layer in self.layers)]
        for optimizer in self.optimizers:
            groups += [optimizer.counters, *optimizer.slots.values()]
        return sorted(entry for group in groups for entry in group)

    def to_json(self) -> dict[str, Any]:
        """Returns data for `json.dumps`, which writes a `Name` or an `Entry` as a list."""
        return asdict(self)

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
