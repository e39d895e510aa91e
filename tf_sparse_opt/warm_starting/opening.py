"""Opening the source of a warm start: a run's folder, a `.keras` file or a live model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.checkpointing import catalog, chains, saves
from tf_sparse_opt.checkpointing.chains import Chain
from tf_sparse_opt.checkpointing.lineage import Lineage
from tf_sparse_opt.checkpointing.live_state import LiveState
from tf_sparse_opt.checkpointing.manager import CheckpointManager
from tf_sparse_opt.core.types import Array, Tensor
from tf_sparse_opt.optimizers.row_access import build_if_loaded
from tf_sparse_opt.state.description import Entry
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.shards import read_common
from tf_sparse_opt.warm_starting import keras_files
from tf_sparse_opt.warm_starting.source import Source


@contextlib.contextmanager
def opened(given: object, save: int | str | None, run: LiveState) -> Iterator[Source]:
    """Opens what the user gave as `source` to `warm_start`. `run.model` is the model to be loaded.

    Raises if there is no such source, or if it is damaged.
    """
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
            yield _LiveModel(given)
        elif path.endswith(".keras"):
            found: list[Source] = []
            file = keras_files.opened(path, run.model)
            run.workers.together("open the file", lambda: found.append(stack.enter_context(file)))
            yield found[0]
        else:
            _require_folder(path)
            folder = catalog.folder_of_saves(path)
            if (chain := stack.enter_context(chains.opened(folder, run.workers, save))) is None:
                raise FileNotFoundError(
                    f"There is no save in '{folder.path}' to start from. Give the folder that a "
                    "`CheckpointManager` or an `IncrementalCheckpoint` has saved to."
                )
            yield _Save(chain, run)


def _require_folder(path: str) -> None:
    """Raises, with the remedy, if the path names a file and not a run's folder."""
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


class _LiveModel(Source):
    """A model in this process, with its compiled optimizer, as the source of a warm start."""

    def __init__(self, model: keras.Model) -> None:
        if not model.built:
            raise ValueError(
                f"The source, model '{model.name}', is not built, so it has no weights."
            )
        Lineage.require_whole(model)
        run = LiveState(model, None, "warm_start")
        if run.optimizer is not None:
            build_if_loaded(run.optimizer, model.trainable_variables)
        self.description = run.describe()
        self._variables = run.variables()
        self.lineage = Lineage.of(model)
        self.live_entries = {id(self._variables[e.place]): e for e in self.description.entries()}

    def read(self, entry: Entry) -> Array:
        return tf.convert_to_tensor(self._variables[entry.place]).numpy()

    def rows(self, entry: Entry) -> Iterator[tuple[Array, Tensor]]:
        for _, ids in rows.in_chunks(entry.shape):
            yield ids.numpy(), rows.to_host(read_common(self._variables[entry.place], ids))


class _Save(Source):
    """One save in a run's folder, with the saves that it builds on, as a source."""

    chain: Chain

    def __init__(self, chain: Chain, run: LiveState) -> None:
        self.chain = chain
        self.description = run.saved(chain.saves[-1].manifest)
        self.save_format = chain.saves[-1].manifest["format"]

    def read(self, entry: Entry) -> Array:
        dtype = tf.as_dtype(entry.dtype)
        if not entry.shape:  # A scalar has no rows.
            return saves.read(self.chain.saves, entry.place, dtype)
        whole = np.empty(entry.shape, dtype.as_numpy_dtype)
        for ids, values in self.rows(entry):
            whole[ids] = values.numpy()
        return whole

    def rows(self, entry: Entry) -> Iterator[tuple[Array, Tensor]]:
        return saves.rows_of(self.chain.saves, entry.place, tf.as_dtype(entry.dtype))
