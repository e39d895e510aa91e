"""What a model descends from: the saves that it has written or was restored from."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from tf_sparse_opt.checkpointing.catalog import Record
from tf_sparse_opt.checkpointing.chains import Chain
from tf_sparse_opt.checkpointing.rates import Rates
from tf_sparse_opt.checkpointing.writer import Writers
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import table_of
from tf_sparse_opt.optimizers.row_access import all_optimizers
from tf_sparse_opt.optimizers.rule_names import rule_of

_ATTRIBUTE = "_tso_lineage"


@dataclass
class Progress:
    """How far an unfinished `fit` has come. A save records this, so that the `fit` can resume."""

    #: The folder and the label of its `IncrementalCheckpoint`. A resuming `fit` must have the same.
    directory: str
    label: str | None
    #: The number of finished epochs, and of finished batches in the next epoch.
    epoch: int
    batch: int | None
    #: The values of `calls_of` that agree with this progress. Any other value shows that the model
    #: has been trained since, outside this `fit`.
    calls: range
    #: The optimizer's learning rates before the epoch began, followed by the rates that callbacks
    #: have set for the epoch. Empty between two epochs.
    rates: list[list[float]] = field(default_factory=list)
    #: The `initial_epoch` and the `epochs` of the `fit`.
    span: list[int] = field(default_factory=lambda: [0, 0])

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("label", "epoch", "batch", "rates", "span")}


class Lineage:
    """The record of which saves a model has written or was restored from.

    Each model has one, which all its managers and callbacks share. It is not saved with the model.
    """

    def __init__(self) -> None:
        #: The id of the model's run. None until the first save or restore.
        self.run_id: str | None = None
        self.is_restored = False
        #: Whether a restore or a warm start was interrupted after it had begun to write.
        self.is_half_restored = False
        #: The places of the variables that it may have written. Empty if that may be any variable.
        self.half_written: set[int] = set()
        #: The ids of the saves that the model has written, or has seen when it was restored.
        self.known: set[str] = set()
        #: The ids of the saves that a rollback to an earlier save has left behind.
        self.abandoned: set[str] = set()
        #: The ids of the saves that the latest `fit` started from. Those saves are not deleted.
        self.starts: list[str] = []
        self.progress: Progress | None = None
        self.rates = Rates()
        #: The rules of the saved optimizer, if the model took the weights before it was compiled.
        self.rules_not_taken: list[str] = []
        self.writers = Writers()

    @classmethod
    def of(cls, model: keras.Model) -> Lineage:
        """Returns the model's lineage, which the first call creates."""
        # Keras would try to track an attribute that is set in the usual way.
        return vars(model).setdefault(_ATTRIBUTE, cls())

    def descend_from(self, save: Record, later: Sequence[Record]) -> None:
        """Notes that the model has taken the state of a save.

        `later` are the newer saves in the same folder, newest first. They count as abandoned.
        """
        left = {record.id for record in later}
        self.abandoned = {*(save.abandoned or ()), *left}
        self.known |= {save.id, *(id for _, id in save.parents), *left}
        newest = later[0] if later else save  # A save of format 1 has no `run_id`.
        self.run_id, self.starts = newest.run_id, list(save.starts or ())

    def descend_from_model(self, other: Lineage) -> None:
        """Notes that the model has taken the state of a live model, whose lineage is `other`."""
        self.known |= other.known
        self.run_id, self.abandoned, self.starts = other.run_id, {*other.abandoned}, other.starts

    def resume(self, chain: Chain, optimizer: keras.Optimizer | None) -> None:
        """Takes over the unfinished `fit` of a save that was just loaded, unless by a rollback."""
        fit = None if chain.is_rollback else chain.record.fit
        calls = calls_of(optimizer)
        now = range(calls, calls + 1)
        self.progress = Progress(chain.directory, calls=now, **fit) if fit else None

    def has_run_of(self, newest: Record) -> bool:
        """Whether a folder's newest save is of this model's run, and is known to the model."""
        return newest.id in self.known and newest.run_id in (None, self.run_id)

    def most_kept(self, folder: Folder, newest: Record | None, least: int) -> int | None:
        """Returns the largest `max_to_keep` that the run has had in a folder. None keeps all.

        That is the largest of `least`, the value in the folder's `newest` save, and the values of
        the model's managers for the folder.
        """
        limits = {least, *self.writers.of(folder).limits, newest.max_to_keep if newest else least}
        return max(limits, key=lambda limit: limit or math.inf)

    def begin_fit(
        self, folder: Folder, label: str | None, start: Record | None, optimizer: keras.Optimizer
    ) -> None:
        """Notes that a `fit` begins, which saves to `folder` and starts from the save `start`."""
        self.writers.of_last_fit = self.writers.of(folder)
        # A series of calls with one label can be undone as a whole, so its first start stays too.
        has_same_label = start is not None and label is not None and start.label == label
        first = self.starts[:1] if has_same_label or self.unfinished_fit(optimizer) else []
        self.starts = [*first, start.id] if start else first
        not_taken, self.rules_not_taken = self.rules_not_taken, []
        if not_taken == list(map(rule_of, all_optimizers(optimizer))):
            warnings.warn(
                "The model got its weights before it was compiled, so its optimizer starts afresh. "
                "To keep the saved state, call `compile` before `restore` or `warm_start`.",
                stacklevel=3,
            )
        self.rates.settle(optimizer)

    def note_progress(self, progress: Progress | None) -> None:
        """Notes how far the model's `fit` has come. None says that the `fit` has ended."""
        self.progress = progress

    def unfinished_fit(self, optimizer: keras.Optimizer | None) -> Progress | None:
        """Returns the progress of an unfinished `fit`, unless the model has been trained since."""
        is_current = self.progress is not None and calls_of(optimizer) in self.progress.calls
        return self.progress if is_current else None

    @staticmethod
    def is_fresh(model: keras.Model) -> bool:
        """Whether the model has taken no step, and no part of it has been restored.

        A new `compile` drops the optimizer, so the weights are asked too. They remember the steps
        of this package's optimizers, and a keyed table remembers the steps of any optimizer.
        """
        return not (
            any(lineage.is_restored for lineage in _lineages_in(model))
            or calls_of(getattr(model, "optimizer", None))
            or any(table_of(weight).was_trained() for weight in model.weights)
        )

    @staticmethod
    def require_whole(model: keras.Model) -> None:
        """Raises if a restore or a warm start of any part of the model was interrupted."""
        if any(lineage.is_half_restored for lineage in _lineages_in(model)):
            raise RuntimeError(
                "`restore` or `warm_start` was interrupted, so the model is half old and half new. "
                "Call it again first."
            )


def _lineages_in(model: keras.Model) -> list[Lineage]:
    """Returns the lineages of a model and of its nested models, which can be restored alone."""
    found = (vars(layer).get(_ATTRIBUTE) for layer in keras_private.all_layers(model))
    return list(filter(None, found))


def calls_of(optimizer: keras.Optimizer | None) -> int:
    """Returns how often an optimizer was applied, also if only to accumulate. It is 0 for None."""
    parts = () if optimizer is None else all_optimizers(optimizer)
    return max((int(keras_private.call_counter(part).numpy()) for part in parts), default=0)
