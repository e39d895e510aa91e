"""The file of an update: an `.npz` whose arrays are the arguments of the server's `update`."""

from __future__ import annotations

import secrets
import uuid
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_opt.files import npz
from tf_sparse_opt.serving.weights import Plain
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


def entry_name(place: int, name: str) -> str:
    return f"{name}_{place}"


def size_of(weights: Mapping[int, Plain], changes: Mapping[int, Change]) -> int:
    specs = list(HEADER.values())
    for place, weight in weights.items():
        specs += weight.specs(changes[place]).values()
    return sum(_OVERHEAD + spec.shape.num_elements() * spec.dtype.size for spec in specs)


def write(
    path: str,
    version: Version,
    parent: Version,
    weights: Mapping[int, Plain],
    changes: Mapping[int, Change],
) -> None:
    header = list(version.export.bytes), version.number, version.id, parent.number, parent.id
    with npz.writing(path) as file:
        for (name, spec), value in zip(HEADER.items(), header, strict=True):
            file.add(name, spec.shape, spec.dtype, [np.array(value, spec.dtype.as_numpy_dtype)])
        for place, weight in weights.items():
            for name, spec in weight.specs(changes[place]).items():
                chunks = weight.chunks(name, changes[place])
                file.add(entry_name(place, name), spec.shape, spec.dtype, chunks)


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
