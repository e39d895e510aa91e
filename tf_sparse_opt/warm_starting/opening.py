"""Opening what a warm start is given: a run's folder, a `.keras` file or a live model."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.checkpointing import catalog, chains, saves
from tf_sparse_opt.checkpointing.chains import Chain
from tf_sparse_opt.checkpointing.lineage import Lineage
from tf_sparse_opt.checkpointing.manager import CheckpointManager
from tf_sparse_opt.checkpointing.run import Run
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.optimizers.row_access import build_if_loaded
from tf_sparse_opt.state.description import Description, Entry
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.shards import read_common
from tf_sparse_opt.tables.changes import SMALL
from tf_sparse_opt.warm_starting import keras_files
from tf_sparse_opt.warm_starting.source import Source


@dataclass(frozen=True)
class Opened:
    source: Source
    #: The save, if the source is a run's folder.
    chain: Chain | None = None
    #: If the source is a live model: the entry of each of its TensorFlow variables, by its `id`.
    live: dict[int, Entry] = field(default_factory=dict)
    lineage: Lineage | None = None

    @property
    def save_format(self) -> int | None:
        return None if self.chain is None else self.chain.saves[-1].manifest["format"]


@contextlib.contextmanager
def opened(given: Any, save: int | str | None, run: Run) -> Iterator[Opened]:
    """Raises if there is no such source, or if it is damaged. `run` is the one to be started."""
    given = given.directory if isinstance(given, CheckpointManager) else given
    if not isinstance(given, str | os.PathLike | keras.Model):
        raise TypeError(
            "`source` must be the folder of a run, a `.keras` file or a Keras 3 model. "
            f"Received: source={given!r}"
        )
    path = None if isinstance(given, keras.Model) else os.fsdecode(given)
    if save is not None and (path is None or path.endswith(".keras")):
        raise ValueError(
            f"`save` chooses among the saves in a run's folder, and `source` is no such folder. "
            f"Leave `save` out. Received: save={save!r}"
        )
    with contextlib.ExitStack() as stack:
        if path is None:
            yield _of_model(given)
        elif path.endswith(".keras"):
            found: list[Source] = []
            file = keras_files.opened(path, run.model)
            run.workers.together("open the file", lambda: found.append(stack.enter_context(file)))
            yield Opened(found[0])
        else:
            _require_folder(path)
            folder = catalog.folder_of_saves(path)
            if (chain := stack.enter_context(chains.opened(folder, run.workers, save))) is None:
                raise FileNotFoundError(
                    f"There is no save in '{folder.path}' to start from. Give the folder that a "
                    "`CheckpointManager` or an `IncrementalCheckpoint` has saved to."
                )
            yield Opened(_Save(chain, run.saved(chain.saves[-1].manifest)), chain)


def _require_folder(path: str) -> None:
    if path.endswith(".h5"):
        raise ValueError(
            f"'{path}' does not tell which layer each of its arrays belongs to. Create the model "
            "that it was saved from, load the file into that, and give that model as `source`."
        )
    if tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path):
        raise ValueError(
            f"'{path}' is a file, and no `.keras` file. For one save of a run, give the run's "
            "folder, and the save's number as `save`."
        )


def _of_model(model: Any) -> Opened:
    if not model.built:
        raise ValueError(f"The source, model '{model.name}', is not built, so it has no weights.")
    Lineage.require_whole(model)
    run = Run(model, None, "warm_start")
    if run.optimizer is not None:
        build_if_loaded(run.optimizer, model.trainable_variables)
    source = _LiveModel(run.describe(), run.variables())
    live = {id(source.variables[entry.place]): entry for entry in source.description.entries()}
    return Opened(source, live=live, lineage=Lineage.of(model))


@dataclass
class _LiveModel:
    description: Description
    variables: list[tf.Variable]

    def read(self, entry: Entry) -> Any:
        return tf.convert_to_tensor(self.variables[entry.place]).numpy()

    def rows(self, entry: Entry) -> Iterator[tuple[Any, Tensor]]:
        for _, ids in rows.in_parts(entry.shape):
            yield ids.numpy(), rows.to_host(read_common(self.variables[entry.place], ids))


@dataclass
class _Save:
    chain: Chain
    description: Description

    def read(self, entry: Entry) -> Any:
        dtype, is_in_main_file = tf.as_dtype(entry.dtype), self.chain.saves[-1].changes[entry.place]
        if is_in_main_file and math.prod(entry.shape) < SMALL:
            return saves.read(self.chain.saves, entry.place, dtype)
        whole = np.empty(entry.shape, dtype.as_numpy_dtype)
        for ids, values in self.rows(entry):
            whole[ids] = values.numpy()
        return whole

    def rows(self, entry: Entry) -> Iterator[tuple[Any, Tensor]]:
        return saves.rows_of(self.chain.saves, entry.place, tf.as_dtype(entry.dtype))
