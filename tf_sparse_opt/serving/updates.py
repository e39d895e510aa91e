"""The file of an update: an `.npz` whose arrays are the arguments of the server's `update`."""

from __future__ import annotations

import math
import secrets
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_opt.files import npz
from tf_sparse_opt.serving.weights import FACTOR, Plain
from tf_sparse_opt.tables.changes import Change

#: The entries of an update that say whose it is, which version it makes, and which it follows.
HEADER = {
    "export": tf.TensorSpec([16], tf.uint8),
    **{name: tf.TensorSpec([], tf.int64) for name in ("number", "id", "parent", "parent_id")},
}
#: An upper bound on the bytes that an array takes in a file or a request beside its values.
_OVERHEAD = 400


class Version(NamedTuple):
    """The state of a server once it has loaded an export, or applied an update to it."""

    export: uuid.UUID
    number: int
    #: It tells apart two versions with one number, as in a folder that was restored from a backup.
    id: int

    @classmethod
    def new(cls, export: uuid.UUID, number: int) -> Version:
        return cls(export, number, secrets.randbits(53))  # Every JSON library keeps 53 bits.


class Part(NamedTuple):
    """What an update sends of one weight. The factor of `change` is that since the export."""

    #: The weight's position among the model's variables.
    place: int
    weight: Plain
    source: tf.Variable
    change: Change

    def shapes(self) -> dict[str, list[int]]:
        count = self.change.shape(self.source)[:1]
        specs = self.weight.specs().items()
        return {name: [count[0] if n is None else n for n in spec.shape] for name, spec in specs}


def entry_name(place: int, name: str) -> str:
    return f"{name}_{place}"


def size_of(parts: Sequence[Part]) -> int:
    """An upper bound on the bytes of the update."""
    return len(HEADER) * _OVERHEAD + sum(
        _OVERHEAD + math.prod(shape) * part.weight.specs()[name].dtype.size
        for part in parts
        for name, shape in part.shapes().items()
    )


def write(path: str, version: Version, parent: Version, parts: Sequence[Part]) -> None:
    header: dict[str, Any] = {"export": np.frombuffer(version.export.bytes, np.uint8)}
    numbers = version.number, version.id, parent.number, parent.id
    header |= dict(zip(list(HEADER)[1:], map(np.int64, numbers), strict=True))
    with npz.writing(path) as file:
        for name, spec in HEADER.items():
            file.add(name, spec.shape, spec.dtype, [header[name]])
        for part in parts:
            specs = part.weight.specs()
            for name, shape in part.shapes().items():
                file.add(entry_name(part.place, name), shape, specs[name].dtype, _rows(part, name))


def _rows(part: Part, name: str) -> Any:
    ids, factor = part.change
    if name == "ids":
        return [np.arange(part.weight.shape[0], dtype=np.int64) if ids is None else ids]
    if name == FACTOR:
        return [np.float64(factor)]
    return part.weight.encoded(name, part.source, part.change, factor)


def versions_of(file: npz.Reader) -> tuple[Version, Version]:
    """The version that an update makes, and the one that it follows."""
    export, number, id, parent, parent_id = map(file.read, HEADER)
    export = uuid.UUID(bytes=export.tobytes())
    return Version(export, int(number), int(id)), Version(export, int(parent), int(parent_id))


def specs_of(weights: Mapping[int, Plain]) -> dict[str, tf.TensorSpec]:
    """All entries of an update for the weights, which are given by their places."""
    return HEADER | {
        entry_name(place, name): spec
        for place, weight in weights.items()
        for name, spec in weight.specs().items()
    }
