"""The file of an update: an `.npz` whose arrays are the arguments of the server's `update`.

The functions here take served weights by their *place*, which is a weight's position among the
model's variables.
"""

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

#: The arrays with which every update begins: the UUID of its export, the number and id of the
#: version that it leads to, and the number and id of the version that it follows.
HEADER = {
    "export": tf.TensorSpec([16], tf.uint8),
    **{name: tf.TensorSpec([], tf.int64) for name in ("number", "id", "parent", "parent_id")},
}
#: An upper bound on the bytes that an array adds to a file or a request, apart from its values.
_OVERHEAD = 400


class Version(NamedTuple):
    """Identifies the weights that a server has after loading an export or applying an update."""

    export: uuid.UUID
    #: The number of the export or update in the published folder.
    number: int
    #: A random value that tells apart two versions with the same number, which can occur in a
    #: folder that was restored from a backup.
    id: int

    @classmethod
    def new(cls, export: uuid.UUID, number: int) -> Version:
        return cls(export, number, secrets.randbits(53))  # Every JSON library keeps 53 bits.


def entry_name(place: int, name: str) -> str:
    """Returns the name under which updates and exports hold one array of a weight."""
    return f"{name}_{place}"


def size_of(weights: Mapping[int, Plain], changes: Mapping[int, Change]) -> int:
    """Returns an upper bound on the bytes of the update that sends these changes."""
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
    """Writes the update that takes a server from the version `parent` to `version`.

    `changes` has, for each weight, the rows to send and the factor since the export.
    """
    header = list(version.export.bytes), version.number, version.id, parent.number, parent.id
    with npz.writing(path) as file:
        for (name, spec), value in zip(HEADER.items(), header, strict=True):
            file.add(name, spec.shape, spec.dtype, [np.array(value, spec.dtype.as_numpy_dtype)])
        for place, weight in weights.items():
            for name, spec in weight.specs(changes[place]).items():
                chunks = weight.chunks(name, changes[place])
                file.add(entry_name(place, name), spec.shape, spec.dtype, chunks)


def versions_of(file: npz.Reader) -> tuple[Version, Version]:
    """Returns the version that an update leads to, and the version that it follows."""
    export, number, id, parent, parent_id = map(file.read, HEADER)
    export = uuid.UUID(bytes=export.tobytes())
    return Version(export, int(number), int(id)), Version(export, int(parent), int(parent_id))


def specs_of(weights: Mapping[int, Plain]) -> dict[str, tf.TensorSpec]:
    """Returns the specs of the header and of all other arrays of an update, by name."""
    return HEADER | {
        entry_name(place, name): spec
        for place, weight in weights.items()
        for name, spec in weight.specs().items()
    }
