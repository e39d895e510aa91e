"""The file of one save: see "Formats" in docs/checkpoints.md."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.files import npz
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import COMPUTE_DTYPES
from tf_sparse_opt.storage.variables import HOST
from tf_sparse_opt.tables.changes import Change, is_tracked
from tf_sparse_opt.tables.table import Table

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


def size_of(variables: Sequence[tf.Variable], changes: Sequence[Change]) -> int:
    """The bytes of the arrays."""
    ids = {id(change.ids): change.ids.nbytes for change in changes if change.ids is not None}
    pairs = zip(variables, changes, strict=True)
    return sum(ids.values()) + sum(math.prod(c.shape(v)) * v.dtype.size for v, c in pairs)


def write(
    path: str, manifest: dict[str, Any], variables: Sequence[tf.Variable], changes: Sequence[Change]
) -> None:
    names: dict[int, str] = {}
    with npz.writing(path) as file:
        for place, (variable, change) in enumerate(zip(variables, changes, strict=True)):
            if change.ids is not None and id(change.ids) not in names:
                names[id(change.ids)] = f"ids_{place}"
                file.add(f"ids_{place}", change.ids.shape, tf.int64, [change.ids])
            file.add(str(place), change.shape(variable), variable.dtype, change.values(variable))
        entries = [{"ids": names.get(id(c.ids)), "factor": c.factor} for c in changes]
        manifest = {"format": FORMAT_VERSION, **manifest, "changes": entries}
        file.add_bytes(_MANIFEST, json.dumps(manifest).encode())


class Save:
    """An open file, whose manifest is sound."""

    def __init__(self, path: str) -> None:
        self.file = npz.Reader(path)
        self.manifest = json.loads(self.file.read_bytes(_MANIFEST))
        if (version := self.manifest["format"]) > FORMAT_VERSION:
            raise ValueError(
                f"'{path}' has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade tf_sparse_opt."
            )
        self.changes = self.manifest["changes"]

    def check(self) -> None:
        ids = {change["ids"] for change in self.changes} - {None}
        self.file.check([*map(str, range(len(self.changes))), *sorted(ids)])


def load(chain: Sequence[Save], variables: Sequence[tf.Variable]) -> None:
    """Writes the state at the end of a full save and its increments, which have been checked."""
    for variable in variables:
        for pending in Table.of(variable).pending_steps():
            pending.set_owner(None)
    for place, variable in enumerate(variables):
        changes = [save.changes[place] for save in chain]
        first = max(i for i, change in enumerate(changes) if change["ids"] is None)
        for i in range(first, len(chain)):
            # Applied at once, so that each row is rounded once.
            factor = math.prod(change["factor"] for change in changes[i + 1 :])
            _load_rows(chain[i].file, str(place), changes[i]["ids"], factor, variable)


def _load_rows(
    file: npz.Reader, name: str, ids_name: str | None, factor: float, variable: tf.Variable
) -> None:
    if not is_tracked(variable):
        variable.assign(file.read(name).view(variable.dtype.as_numpy_dtype))
        return
    ids = None if ids_name is None else file.read(ids_name)
    with tf.device(HOST):
        for part, values in file.in_parts(name, variable.dtype):
            if factor != 1:
                values = tf.cast(values, COMPUTE_DTYPES[variable.dtype]) * factor
            own = np.arange(part.start, part.stop) if ids is None else ids[part]
            rows.write(variable, tf.constant(own, tf.int64), values)
