"""`CheckpointManager`: saving a run to a folder, and restoring it."""

from __future__ import annotations

import json
import time
import uuid
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.checkpointing import catalog, chains, rates, saves
from tf_sparse_opt.checkpointing.catalog import Record, SaveInfo
from tf_sparse_opt.checkpointing.lineage import Lineage
from tf_sparse_opt.checkpointing.live_state import LiveState
from tf_sparse_opt.core.arguments import check_flag, check_kept
from tf_sparse_opt.keras3.tasks import require_trainer
from tf_sparse_opt.keras3.variables import require_model
from tf_sparse_opt.optimizers.row_access import all_optimizers
from tf_sparse_opt.state.description import Description
from tf_sparse_opt.tables import key_editing


class CheckpointManager:
    """Saves a whole run: once in full, and then only what has changed.

    - A kill, a full disk or Ctrl-C during a save leaves the earlier saves as they are. A file gets
      its name once it is whole and on the disk, and only then are old ones deleted.
    - `restore` checks every file before it writes anything. If the newest save is damaged, it warns
      and takes the newest sound one. If there is none, it raises.
    - Only one model writes to a folder. Another model can take the run over by calling `restore`.
      Once that model has saved, the first model's `save` raises.
    - Other files in the folder, such as an unzipped save, are neither counted nor deleted.
    - On a cluster every worker makes each call, with one folder that all of them reach.

    Args:
        model: A built Keras 3 model.
        directory: The run's own folder, anywhere that `tf.io.gfile` reaches.
        max_to_keep: How many full saves to keep, each with its increments. None keeps all. Pinned
            saves stay too, and so does the save that the latest `fit` with `IncrementalCheckpoint`
            started from. If several `fit` calls in a row have one label, the save that the first
            of them started from also stays.
        optimizer: The optimizer whose state is saved. By default the model's compiled one, if any.

    Attributes:
        model, directory: As given; a local directory is made absolute.

    Example:

    >>> import tempfile
    >>> table = tso.layers.Embedding(10_000, 8)
    >>> model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
    >>> model.compile(tso.Adagrad(), "mse")
    >>> manager = tso.CheckpointManager(model, tempfile.mkdtemp())
    >>> manager.restore(), manager.save(label="untrained")
    (None, 1)
    >>> _ = model.fit(np.arange(64), np.ones(64), verbose=0)
    >>> manager.save(), manager.restore("untrained")
    (2, 1)
    >>> [(save.number, save.label, save.step) for save in manager.saves()]
    [(1, 'untrained', 0), (2, None, 2)]
    """

    def __init__(
        self, model: keras.Model, directory: Any, max_to_keep: int | None = 2, optimizer: Any = None
    ) -> None:
        require_model(model, "CheckpointManager")
        if optimizer is not None and not isinstance(optimizer, keras.optimizers.Optimizer):
            raise TypeError(f"`optimizer` must be a Keras 3 optimizer. Received: {optimizer!r}")
        self._folder = catalog.folder_of_saves(directory)
        self.model, self.directory = model, self._folder.path
        self._optimizer, self._max_to_keep = optimizer, check_kept(max_to_keep)
        self._lineage = Lineage.of(model)
        self._lineage.rates.meet(optimizer or getattr(model, "optimizer", None))
        self._writer = self._lineage.writers.of(self._folder)
        self._writer.limits.add(self._max_to_keep)

    def saves(self) -> list[SaveInfo]:
        """Lists the folder's saves, oldest first.

        Each has a `number`, a `label`, `metadata`, `pinned`, the optimizer's `step`, and the `time`
        in seconds, as `time.time` gives it. In a save from an unfinished `fit`, `epoch` is the
        number of finished epochs, and `batch` the number of finished batches in the next epoch. In
        any other save, both are None.
        """
        records = catalog.newest_first(self._folder, self._folder.numbers())
        return [record.info() for record in records][::-1]

    def save(
        self, label: str | None = None, metadata: Mapping[str, Any] | None = None, pin: bool = False
    ) -> int:
        """Saves the run as it is now, and returns the save's number.

        A save is an increment, unless one of these makes it full:

        - It is the first save, the number of workers has changed, or the model was changed,
          resized, converted or compiled anew.
        - More than half of the bytes have changed. That happens if every row takes each step, if a
          decay feeds the momentum (`l2`, `NovoGrad`), with column gradients, and at the end of a
          `fit` with `use_ema` or with weight decay on a 16-bit table.
        - The increments since the last full save would be larger than that save, or more than 100.

        Args:
            label: A name by which `restore` finds the save, such as the day of its data.
            metadata: Anything of your own that JSON can hold. `saves` gives it back.
            pin: Whether the save is never to be deleted.

        Raises:
            ValueError: If a weight or a slot is not finite. The last good save stays the newest.
            RuntimeError: If the folder's newest save is one that this model has neither written
                nor found in `restore`, or if this is a cluster's `evaluator` or `ps` task.
        """
        label, metadata, pin = check_label(label), _as_json(metadata), check_flag("pin", pin)
        require_trainer(self.model, "save")
        run, lineage = LiveState(self.model, self._optimizer, "save"), self._lineage
        lineage.require_whole(self.model)
        run.build()
        number, id = self._next_save(run)
        lineage.run_id = lineage.run_id or id
        lineage.known.add(id)  # Before the write, since Ctrl-C may come just after it.
        lineage.rates.meet(run.optimizer)
        progress = lineage.unfinished_fit(run.optimizer)
        unscaled = getattr(run.optimizer, "inner_optimizer", run.optimizer)
        record = Record(
            number,
            id,
            [],
            lineage.run_id,
            label,
            metadata,
            pin,
            step=None if run.optimizer is None else int(unscaled.iterations.numpy()),
            time_ns=time.time_ns(),
            fit=None if progress is None else progress.to_json(),
            abandoned=sorted(lineage.abandoned),
            starts=lineage.starts,
            max_to_keep=self._max_to_keep,
        )
        self._writer.write(run, self._describe(run), record)
        lineage.rates.settle(run.optimizer)
        lineage.writers.last_used = self._writer
        return number

    def _next_save(self, run: LiveState) -> tuple[int, str]:
        """Returns a number and an id for the next save, which the chief chooses for all workers.

        Raises if another model wrote the folder's newest save, and this model has not been restored
        from the folder since.
        """

        def look() -> tuple[int, str, Record | None]:
            numbers = self._folder.numbers()
            unseen = [] if self._writer.is_last(numbers, run.workers) else numbers
            newest = next(catalog.newest_first(self._folder, unseen), None)
            return self._folder.next_number(max(numbers, default=0)), uuid.uuid4().hex, newest

        number, id, newest = run.workers.together("list the saves", look)[0]
        if newest and (newest := Record(*newest)).id not in self._lineage.known:
            raise RuntimeError(
                f"'{self.directory}' holds save {newest.number}, which another manager has written "
                "for another model, so nothing was saved. To go on with that run, call `restore()` "
                "first. Otherwise give this run a folder of its own."
            )
        return number, id

    def _describe(self, run: LiveState) -> Description:
        """Returns the description to save, with the learning rates that the program has given."""
        description, given_to = run.describe(), self._lineage.rates.given_to
        parts = zip(description.optimizers, all_optimizers(run.optimizer), strict=False)
        optimizers = tuple(replace(each, given_rate=given_to(part)) for each, part in parts)
        return replace(description, optimizers=optimizers)

    def restore(self, number: int | str | None = None) -> int | None:
        """Restores a save, and returns its number. Returns None if the folder has no save.

        Layers are matched by the names that you gave them. Layers that Keras named are matched by
        their inputs, by the attributes that hold them, and then by their position. A name such as
        `"dense_2"` counts as Keras's. A model that is not compiled gets the weights alone. How the
        layers are connected is not checked, so keep the order of a `Concatenate`'s inputs.

        These may have changed since the save:

        - Layers without weights.
        - A keyed layer's `min_count`, `evict` and `max_idle_steps`. The counts of keys that have no
          row yet may start again.
        - The learning rate or its schedule. If the program has changed the rate, the new one is
          used. Otherwise the saved rate is restored, with any change that callbacks had made to it.
        - The optimizer's arguments that need no slots, such as the betas. They are not saved.

        A change to any of these raises, and needs `warm_start`:

        - The layers with weights, and their shapes.
        - A table's kind of key or mask, a vocabulary, bin boundaries and hashing. They are checked
          but not saved, so give them again.
        - The optimizer's rule, its wrappers, and its slots. Unfreezing a layer adds slots.

        Args:
            number: A save's number, or a label, which stands for the newest save that has it. By
                default the newest save that is sound; it warns of newer ones that are damaged.

        Raises:
            ValueError: If the save is damaged, or does not fit. No value has changed then.
        """
        run, writer = LiveState(self.model, self._optimizer, "restore"), self._writer
        self._lineage.rates.meet(run.optimizer)
        with chains.opened(self._folder, run.workers, number, writer.damaged, run.targets) as chain:
            if chain is None:
                return None
            last = chain.saves[-1]
            if misfit := run.misfit(last.manifest):
                raise ValueError(
                    f"Nothing was restored, since '{last.reader.path}' does not fit: {misfit}. To "
                    f"take all that does fit, call `tso.warm_start(model, {self.directory!r})`."
                )
            writer.drop_chain()
            run.workers.together("restore", lambda: self._load(run, chain))
        self._lineage.writers.last_used = writer
        return chain.record.number

    def _load(self, run: LiveState, chain: chains.Chain) -> None:
        """Writes a save that has been checked, and that fits, into this worker's variables."""
        lineage, last, optimizer = self._lineage, chain.saves[-1], run.optimizer
        saved = run.saved(last.manifest)
        targets = run.targets(last.manifest)
        variables = run.variables()
        has_state = optimizer is not None and bool(saved.optimizers)
        if optimizer is not None and not has_state:
            message = f"'{last.reader.path}' holds no optimizer, so only the model is restored."
            warnings.warn(message, stacklevel=5)
        rates_before = rates.current(optimizer)

        lineage.is_half_restored, lineage.half_written = True, set()
        with key_editing.restoring(targets.values(), with_state=has_state):
            saves.load(chain.saves, targets)
        restored = set(map(id, targets.values()))
        for entry in run.describe().entries():
            if entry.if_absent == "clear" and id(variables[entry.place]) not in restored:
                variables[entry.place].assign(np.zeros(entry.shape, entry.dtype))
        run.after_restore()
        lineage.descend_from(chain.record, chain.later)
        lineage.resume(chain, optimizer)
        lineage.rules_not_taken = [] if optimizer else [part.rule for part in saved.optimizers]
        if has_state:
            lineage.rates.after_restore(optimizer, saved.optimizers, rates_before)
        lineage.is_restored, lineage.is_half_restored = True, False

        # An increment names variables by their places. So it can build on this save only if the
        # variables have the same order, and the same shares, as they have in the save.
        in_saved_order = [id(targets.get(place)) for place in range(len(last.changes))]
        if in_saved_order == list(map(id, variables)) and last.has_layout(targets, run.workers):
            self._writer.build_on(chain.record, run)


def check_label(label: Any) -> str | None:
    if label is not None and not isinstance(label, str):
        raise TypeError(f"`label` must be a string, such as '2027-01-02'. Received: {label!r}")
    return label


def _as_json(metadata: Any) -> dict[str, Any]:
    """Returns `metadata` as JSON would give it back, with arrays and tensors as lists."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) or tf.is_tensor(value):
            return np.asarray(value).tolist()
        raise TypeError(f"`metadata` may hold only what JSON can. Received: {value!r}")

    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"`metadata` must be a dict. Received: metadata={metadata!r}")
    return json.loads(json.dumps(dict(metadata or {}), default=plain))
