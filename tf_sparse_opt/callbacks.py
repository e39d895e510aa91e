"""Callbacks for Keras 3's `fit`."""

from __future__ import annotations

import math
from typing import Any

import keras

from tf_sparse_opt.checkpointing import catalog, rates
from tf_sparse_opt.checkpointing.lineage import Lineage, Progress, calls_of
from tf_sparse_opt.checkpointing.live_state import workers_of_model
from tf_sparse_opt.checkpointing.manager import CheckpointManager, check_label
from tf_sparse_opt.core.arguments import check_integer, check_kept
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.fit_ends import FitEnds
from tf_sparse_opt.keras3.variables import require_built_model
from tf_sparse_opt.optimizers.row_access import single_optimizers

__all__ = ["IncrementalCheckpoint"]

_DEFAULT_KEPT = 2


class IncrementalCheckpoint(keras.callbacks.Callback):
    """Saves the run during `fit` and at its end, and resumes it in a new process.

    If the folder has saves and the model is fresh, `fit` first restores the newest save, and prints
    a line that says so. A model that is not fresh keeps its state. The folder must then be empty or
    have that model's own run, which means that the model wrote the newest save or has been restored
    from the folder since. Otherwise `fit` raises.

    A model is fresh until it takes a step, loads an optimizer's steps from a file, or gets state
    from `restore` or `warm_start`. Edits and loaded weights leave it fresh. Keras keeps no record
    of an optimizer that `compile` has replaced. So a model that only stock optimizers have trained,
    without this callback or a keyed table, counts as fresh again after a new `compile`.

    If a `fit` was cut short, the next `fit` with the same label begins at the start of the epoch
    that was reached. If a `fit` ended normally, the next one runs all of its epochs.

    The callback may stand anywhere in the list, and its saves hold what the other callbacks have
    changed. But if you list a `History`, put it after any callback of your own that writes weights
    in `on_train_end`.

    Args:
        directory: A `CheckpointManager` of the model, or the run's own folder.
        save_freq: `"epoch"` saves after each epoch, and a number after that many batches.
        max_to_keep: If `directory` is a folder: how many full saves to keep, each with its
            increments. None keeps all. With the default, a run that has had a higher limit so far
            keeps that limit.
        label: The label of every save of this `fit`, such as the day of its data.
        initial_batch: How many batches you have skipped at the start of the first epoch. They are
            counted in the `batch` of its saves.

    Example:

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((), dtype="int64"), tso.layers.Embedding(10_000, 1)])
    >>> model.compile(tso.Adagrad(), "mse")
    >>> manager = tso.CheckpointManager(model, tempfile.mkdtemp())
    >>> checkpoint = tso.callbacks.IncrementalCheckpoint(manager, save_freq=3, label="monday")
    >>> _ = model.fit(np.arange(128), np.ones(128), callbacks=[checkpoint], verbose=0)
    >>> [(save.label, save.step, save.batch) for save in manager.saves()]
    [('monday', 3, 3), ('monday', 4, None)]
    """

    def __init__(
        self,
        directory: Any,
        save_freq: int | str = "epoch",
        max_to_keep: int | None = _DEFAULT_KEPT,
        *,
        label: str | None = None,
        initial_batch: int = 0,
    ) -> None:
        super().__init__()
        self._given = directory if isinstance(directory, CheckpointManager) else None
        self._folder = catalog.folder_of_saves(self._given.directory if self._given else directory)
        if self._given and max_to_keep != _DEFAULT_KEPT:
            raise ValueError("The manager has its own `max_to_keep`. Give the number to that.")
        self._max_to_keep = check_kept(max_to_keep)
        if isinstance(save_freq, str) and save_freq != "epoch":
            raise ValueError(f'`save_freq` must be "epoch" or a number. Received: {save_freq!r}')
        self._batches_apart = (
            None if save_freq == "epoch" else check_integer("save_freq", save_freq, 1, 2**63 - 1)
        )
        self._label = check_label(label)
        self._initial_batch = check_integer("initial_batch", initial_batch, 0, 2**63 - 1)

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        require_built_model(model, "IncrementalCheckpoint")
        if self._given and self._given.model is not model:
            raise ValueError(
                f"The manager is that of model '{self._given.model.name}', and this `fit` trains "
                f"another, '{model.name}'. Give the callback a manager of the model that it trains."
            )
        Lineage.require_whole(model)
        self._lineage = Lineage.of(model)
        self._join_the_run()
        start = catalog.newest(self._folder, workers_of_model(model), self._lineage.abandoned)
        self._lineage.begin_fit(self._folder, self._label, start, model.optimizer)
        #: The `initial_epoch` and the `epochs` of this `fit`, or of the one that it resumes.
        self._span: list[int] | None = None
        #: The learning rates before any callback has seen the start of the epoch.
        self._rates = rates.current(model.optimizer)
        if cut_short := self._lineage.unfinished_fit(model.optimizer):
            self._resume(cut_short)
        # The batches since the last save; whether an epoch has ended that is still to be saved;
        # and the batches that the program has skipped in this epoch.
        self._unsaved, self._is_due, self._skipped = 0, False, self._initial_batch
        self._ends = FitEnds(self)

    def _join_the_run(self) -> None:
        """Restores a fresh model from the folder, or checks that the folder has the model's run."""
        path = self._folder.path
        newest = catalog.newest(self._folder, workers_of_model(self.model))
        is_own = newest is not None and self._lineage.has_run_of(newest)
        is_fresh = Lineage.is_fresh(self.model)
        if newest and not is_own and not is_fresh:
            raise RuntimeError(
                f"'{path}' holds save {newest.number} of another run: this model has neither "
                "written it nor been restored from it. And the model is not fresh, since it has "
                "taken steps or loaded state, as by `load_model` or `BackupAndRestore`. To drop "
                "its state and go on with that run, call `restore()` on a `tso.CheckpointManager` "
                "before `fit`. To keep its state, give it a folder of its own."
            )
        kept = self._max_to_keep
        if kept == _DEFAULT_KEPT:
            kept = self._lineage.most_kept(self._folder, newest, _DEFAULT_KEPT)
        self._manager = self._given or CheckpointManager(self.model, path, kept)
        if is_fresh and not is_own and (number := self._manager.restore()) is not None:
            print(f"Restored save {number} of '{path}'.")

    def _resume(self, progress: Progress) -> None:
        """Starts at the epoch that an unfinished `fit` had reached, if this is the same `fit`."""
        is_same_fit = (progress.directory, progress.label) == (self._folder.path, self._label)
        # A program that counts its days by `initial_epoch` gives each day a different `epochs`.
        is_same_fit &= not progress.span[0] or progress.span[1] == self.params["epochs"]
        goes_on = is_same_fit and progress.epoch < self.params["epochs"]
        self._span = [progress.span[0], int(self.params["epochs"])] if goes_on else None
        keras_private.start_fit_at(self.model, progress.epoch if goes_on else None)
        # The epoch begins a second time. A scheduler that derives each rate from the last would
        # then act twice, so the rates go back to what they were before the epoch.
        if goes_on and self._rates in progress.rates:
            self._rates = progress.rates[0]
            rates.assign(self.model.optimizer, self._rates)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        keras_private.start_fit_at(self.model, None)
        optimizer, self._batches = self.model.optimizer, 0
        seen, calls = [self._rates, rates.current(optimizer)], calls_of(optimizer)
        self._span = self._span or [int(epoch), int(self.params["epochs"])]
        where = self._folder.path, self._label, int(epoch), self._skipped
        self._progress = Progress(*where, range(calls, calls + 1), seen, self._span)
        self._lineage.note_progress(self._progress)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        progress = self._progress
        if not self._batches:  # By now every callback has set its learning rate for the epoch.
            progress.rates.append(rates.current(self.model.optimizer))
            self._lineage.rates.settle(self.model.optimizer)
        if self._is_due:
            self._save()
        most = progress.calls.stop + self.model.steps_per_execution
        progress.calls = range(progress.calls.start, most)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With `steps_per_execution`, the meaning of `batch` depends on the release of Keras.
        self._unsaved += self.model.steps_per_execution
        self._batches += self.model.steps_per_execution
        self._progress.batch = self._skipped + self._batches
        # The save after the last batch waits for the end of the epoch. Otherwise a resumed `fit`
        # would repeat the whole epoch.
        is_last = self._batches >= (self.params.get("steps") or math.inf)
        if self._unsaved >= (self._batches_apart or math.inf) and not is_last:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._progress.epoch, self._progress.batch, self._progress.rates = int(epoch) + 1, 0, []
        # If the length of the epoch was unknown, its last batch may just have been saved as if more
        # followed. Then nothing is unsaved, but a save must still record that the epoch has ended.
        self._is_due = self._unsaved >= (self._batches_apart or 0) or not self._unsaved
        self._rates, self._skipped = rates.current(self.model.optimizer), 0
        self._ends.before_next_epoch(self._between_epochs)

    def _between_epochs(self) -> None:
        self._rates = rates.current(self.model.optimizer)
        # `SwapEMAWeights` swaps the weights back only when the next epoch begins. So with moving
        # averages, the save waits for `on_train_batch_begin`.
        may_be_swapped = any(part.use_ema for part in single_optimizers(self.model.optimizer))
        if self._is_due and not may_be_swapped:
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        keras_private.start_fit_at(self.model, None)
        self._lineage.note_progress(None)
        manager, calls = self._manager, calls_of(self.model.optimizer)

        def again() -> None:
            if calls_of(manager.model.optimizer) == calls:
                manager.save(self._label)

        self._ends.at_the_end(self._save, again)

    def _save(self) -> None:
        self._manager.save(self._label)
        self._unsaved, self._is_due = 0, False
