"""What a model descends from: the saves that it has written or was restored from."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tf_sparse_opt.checkpointing.catalog import Record
from tf_sparse_opt.checkpointing.chains import Chain
from tf_sparse_opt.checkpointing.rates import Rates
from tf_sparse_opt.checkpointing.writer import Writer
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import table_of
from tf_sparse_opt.optimizers.row_access import all_optimizers

_ATTRIBUTE = "_tso_lineage"


@dataclass
class Progress:
    """How far a `fit` has come that is under way or was cut short."""

    #: The folder and the label of its callback. Only a `fit` with the same ones resumes it.
    directory: str
    label: str | None
    #: The epochs that it has finished, and the batches of the next.
    epoch: int
    batch: int | None
    #: The optimizer's step counts at which this still holds. Any other shows later training.
    calls: range
    #: The learning rates before the epoch began, and then as callbacks have set them for it.
    rates: list[list[float]] = field(default_factory=list)
    #: Its `initial_epoch` and its `epochs`.
    span: list[int] = field(default_factory=lambda: [0, 0])

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("label", "epoch", "batch", "rates", "span")}


class Lineage:
    """Each model has one, which all its managers and callbacks share. No file holds it."""

    def __init__(self) -> None:
        self.run_id: str | None = None
        self.is_restored = False
        #: Whether a restore or a warm start has begun to write, and has not ended.
        self.is_half_restored = False
        #: The places of the variables that this concerns. It is empty if that may be any of them.
        self.half_written: set[int] = set()
        #: The ids of the saves that it may go on from, and of those that a rollback left behind.
        self.known: set[str] = set()
        self.abandoned: set[str] = set()
        #: The ids of the saves that the latest `fit` started from.
        self.starts: list[str] = []
        self.progress: Progress | None = None
        self.rates = Rates()
        #: The rules of the saved optimizer, if the model took the weights before it was compiled.
        self.rules_not_taken: list[str] = []
        self._writers = weakref.WeakValueDictionary[str, Writer]()
        #: These outlast their managers: that of the last save or restore, and of the last `fit`.
        self.last_writer: Writer | None = None
        self.writer_of_fit: Writer | None = None

    @classmethod
    def of(cls, model: Any) -> Lineage:
        # Keras would try to track an attribute that is set in the usual way.
        return vars(model).get(_ATTRIBUTE) or vars(model).setdefault(_ATTRIBUTE, cls())

    def writer(self, folder: Folder) -> Writer:
        """A writer holds a checksum of every row, so one that nobody uses is freed."""
        return self._writers.setdefault(folder.path, Writer(folder))

    def descend_from(self, save: Record, later: Sequence[Record]) -> None:
        """The model has taken the state of a save, which abandons the later ones in its folder."""
        left = {record.id for record in later}
        self.abandoned = {*(save.abandoned or ()), *left}
        self.known |= {save.id, *(id for _, id in save.parents), *left}
        newest = later[0] if later else save  # A save of format 1 does not tell its run.
        self.run_id, self.starts = newest.run_id, list(save.starts or ())

    def resume(self, chain: Chain, optimizer: Any) -> None:
        """The model is as a save has it, so it may finish that save's `fit`, but for a rollback."""
        fit, calls = None if chain.is_rollback else chain.record.fit, calls_of(optimizer)
        now = range(calls, calls + 1)
        self.progress = Progress(chain.directory, calls=now, **fit) if fit else None

    def descend_from_model(self, other: Lineage) -> None:
        """The model has taken the state of a live one."""
        self.known |= other.known
        self.run_id, self.abandoned, self.starts = other.run_id, {*other.abandoned}, other.starts

    def has_run_of(self, newest: Record) -> bool:
        """Whether a folder with that newest save has this model's run, as the model last saw it."""
        return newest.id in self.known and newest.run_id in (None, self.run_id)

    def unfinished_fit(self, optimizer: Any) -> Progress | None:
        is_current = self.progress is not None and calls_of(optimizer) in self.progress.calls
        return self.progress if is_current else None

    @staticmethod
    def is_fresh(model: Any) -> bool:
        """Whether it has taken no step and was never restored.

        A new `compile` drops the optimizer, so the weights are asked too. They know of the steps
        of this package's optimizers, and keyed tables know of those of any.
        """
        return not (
            any(lineage.is_restored for lineage in _of_models_in(model))
            or calls_of(getattr(model, "optimizer", None))
            or any(table_of(weight).was_trained() for weight in model.weights)
        )

    @staticmethod
    def require_whole(model: Any) -> None:
        if any(lineage.is_half_restored for lineage in _of_models_in(model)):
            raise RuntimeError(
                "`restore` or `warm_start` was interrupted, so the model is half old and half new. "
                "Call it again first."
            )


def _of_models_in(model: Any) -> list[Lineage]:
    """Those of a model and of its towers, each of which can be restored by itself."""
    found = (vars(layer).get(_ATTRIBUTE) for layer in keras_private.all_layers(model))
    return list(filter(None, found))


def calls_of(optimizer: Any) -> int:
    """How often the optimizer has been applied. It is 0 if there is none."""
    parts = () if optimizer is None else all_optimizers(optimizer)
    return max((int(keras_private.call_counter(part).numpy()) for part in parts), default=0)
