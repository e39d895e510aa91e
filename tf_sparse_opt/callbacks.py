"""Callbacks for Keras 3's `fit`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras

from tf_sparse_opt.checkpointing import manager as managers
from tf_sparse_opt.core.arguments import check_integer
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_built_model

__all__ = ["IncrementalCheckpoint"]

#: The attribute of a model that holds the manager of its last `fit`.
_OF_LAST_FIT = "_tso_checkpoint_manager_of_fit"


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
        known = (vars(self.model).get(name) for name in (managers.LAST_MANAGER, _OF_LAST_FIT))
        manager = next((m for m in known if m and m._folder.path == self._directory), None)
        manager = manager or managers.CheckpointManager(self.model, self._directory)
        self.model.__dict__[_OF_LAST_FIT] = manager
        manager._max_to_keep = self._max_to_keep
        if manager._in_fit or manager._is_half_restored or not manager._is_current():
            manager.restore()
        # A `History` that the user has put before this callback has its `epoch` already.
        self._history_is_early = hasattr(getattr(self.model, "history", None), "epoch")
        self._manager, self._unsaved, manager._in_fit = manager, 0, True
        if (reached := manager._progress) is not None and reached < self.params["epochs"]:
            keras_private.start_fit_at(self.model, reached)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        keras_private.start_fit_at(self.model, None)
        self._manager._progress = int(epoch)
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
        def end() -> None:
            self._manager._progress = int(epoch) + 1
            is_last = self.model.stop_training or epoch + 1 == self.params["epochs"]
            if self._unsaved >= (self._batches_apart or 0) and not is_last:
                self._save()

        self._after_the_others("on_epoch_end", end)

    def on_train_end(self, logs: Any = None) -> None:
        def end() -> None:
            self._manager._progress = None
            self._save()
            self._manager._in_fit = False

        keras_private.start_fit_at(self.model, None)
        self._after_the_others("on_train_end", end)

    def _after_the_others(self, hook: str, action: Callable[[], None]) -> None:
        """Later callbacks may change the run, as `EarlyStopping` does. `History` comes last."""
        history = getattr(self.model, "history", None)
        if history is None or history.params is not self.params or self._history_is_early:
            action()
            return
        own = getattr(history, hook)

        def once(*args: Any, **kwargs: Any) -> None:
            vars(history).pop(hook, None)
            own(*args, **kwargs)
            action()

        vars(history)[hook] = once

    def _save(self) -> None:
        self._manager.save()
        self._unsaved = 0
