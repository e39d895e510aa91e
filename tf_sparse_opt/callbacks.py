"""Callbacks for Keras 3's `fit`."""

from __future__ import annotations

import math
from typing import Any

import keras

from tf_sparse_opt.checkpointing import manager as managers
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_built_model
from tf_sparse_opt.layers.softmax_head import check_integer

__all__ = ["IncrementalCheckpoint"]


class IncrementalCheckpoint(keras.callbacks.Callback):
    """Saves the run during `fit` and at its end, and resumes it when `fit` starts.

    A `fit` that was cut short goes on at the start of the epoch that it had reached. After one that
    ended, the next counts its own epochs. A model that was itself the last to be saved or restored,
    outside an unfinished `fit`, goes on as it is, with any changes that you have made since.

    Args:
        directory: The run's own folder. See `CheckpointManager`.
        save_freq: `"epoch"`, or a number of batches.
        max_to_keep: How many full saves to keep, each with its increments. None keeps all.

    Example:

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((), dtype="int64"), tso.layers.Embedding(10_000, 1)])
    >>> model.compile(tso.Adagrad(), "mse")
    >>> checkpoint = tso.callbacks.IncrementalCheckpoint(tempfile.mkdtemp(), save_freq=1000)
    >>> _ = model.fit(np.arange(64), np.ones(64), callbacks=[checkpoint], verbose=0)
    """

    def __init__(
        self, directory: Any, save_freq: int | str = "epoch", max_to_keep: int | None = 2
    ) -> None:
        super().__init__()
        self._directory = managers.folder_of_saves(directory).path
        self._max_to_keep = managers.check_kept(max_to_keep)
        if isinstance(save_freq, str) and save_freq != "epoch":
            raise ValueError(f'`save_freq` must be "epoch" or a number. Received: {save_freq!r}')
        self._batches_apart = (
            None if save_freq == "epoch" else check_integer("save_freq", save_freq, 1, 2**63 - 1)
        )

    def on_train_begin(self, logs: Any = None) -> None:
        require_built_model(self.model, "IncrementalCheckpoint")
        manager = vars(self.model).get(managers.LAST_MANAGER)
        if manager is None or manager._folder.path != self._directory:
            manager = managers.CheckpointManager(self.model, self._directory)
        manager._max_to_keep = self._max_to_keep
        if manager._in_fit or manager._is_half_restored or not manager._is_current():
            manager.restore()
        self._manager, self._unsaved, manager._in_fit = manager, 0, True
        reached, epochs = manager._progress, self.params["epochs"]
        if reached and (reached["epoch"] < epochs or reached["epochs"] == epochs):
            keras_private.start_fit_at(self.model, reached["epoch"])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        keras_private.start_fit_at(self.model, None)
        self._reach(epoch)
        self._in_epoch = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Whether `batch` is an execution's first or last depends on the release of Keras.
        self._unsaved += self.model.steps_per_execution
        self._in_epoch += self.model.steps_per_execution
        # `on_epoch_end` saves the last batch, so that a whole epoch is not run twice.
        is_last = self._in_epoch >= (self.params.get("steps") or math.inf)
        if self._unsaved >= (self._batches_apart or math.inf) and not is_last:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._reach(epoch + 1)
        if self._unsaved >= (self._batches_apart or 0):
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        keras_private.start_fit_at(self.model, None)
        self._manager._progress = None
        self._save()
        self._manager._in_fit = False

    def _reach(self, epoch: int) -> None:
        self._manager._progress = {"epoch": int(epoch), "epochs": int(self.params["epochs"])}

    def _save(self) -> None:
        self._manager.save()
        self._unsaved = 0
