"""`CheckpointManager`: which kind of save to write, which to restore, and which to delete."""

from __future__ import annotations

import contextlib
import uuid
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_sparse_opt.checkpointing import saves
from tf_sparse_opt.checkpointing.run import Run
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.files.npz import DamageError
from tf_sparse_opt.keras3.variables import require_model
from tf_sparse_opt.layers.softmax_head import check_integer
from tf_sparse_opt.tables.changes import Change, Changes

#: The most increments after one full save, since each is a file to open.
MOST_INCREMENTS = 100
#: The attribute of a model that holds the manager which last saved or restored it.
LAST_MANAGER = "_tso_checkpoint_manager"


class _Link(NamedTuple):
    """A save in the chain that leads to the model's last saved state."""

    number: int
    id: str
    #: The bytes of its file.
    size: int


class CheckpointManager:
    """Saves a whole run: once in full, and then only what has changed.

    A save is atomic and durable, and `restore` checks every file before it writes anything.

    Args:
        model: A built Keras 3 model.
        directory: The run's own folder, anywhere that `tf.io.gfile` reaches.
        max_to_keep: How many full saves to keep, each with its increments. None keeps all.
        optimizer: By default the compiled one, if any.

    Example:

    >>> import tempfile
    >>> table = tso.layers.Embedding(10_000, 8)
    >>> model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
    >>> model.compile(tso.Adagrad(), "mse")
    >>> manager = tso.CheckpointManager(model, tempfile.mkdtemp())
    >>> manager.restore(), manager.save()
    (None, 1)
    >>> _ = model.fit(np.arange(64), np.ones(64), verbose=0)
    >>> manager.save(), manager.restore(1)
    (2, 1)
    """

    def __init__(
        self, model: Any, directory: Any, max_to_keep: int | None = 2, optimizer: Any = None
    ) -> None:
        require_model(model, "CheckpointManager")
        if optimizer is not None and not isinstance(optimizer, keras.optimizers.Optimizer):
            raise TypeError(f"`optimizer` must be a Keras 3 optimizer. Received: {optimizer!r}")
        self._model, self._optimizer = model, optimizer
        self._folder, self._max_to_keep = folder_of_saves(directory), check_kept(max_to_keep)
        #: The saves so far, and what has changed since. Without a chain, the next save is full.
        self._chain: list[_Link] = []
        self._changes: Changes | None = None
        #: The newest number in the folder as it knows it, and the id of its last attempt to save.
        self._newest, self._attempt = 0, ""
        self._damaged: set[int] = set()
        self._is_half_restored = False
        #: For `IncrementalCheckpoint`: the epoch that `fit` has reached, and if it is unfinished.
        self._progress: int | None = None
        self._in_fit = False

    def save(self) -> int:
        """Saves the run as it is now, and returns the save's number.

        Raises:
            RuntimeError: If the folder has a save that this manager has neither written nor found
                in `restore`.
        """
        run = Run(self._model, self._optimizer, "save")
        description = run.describe()
        if self._is_half_restored:
            raise RuntimeError("`restore` was interrupted. Call it again before you save.")
        if not self._model.distribute_strategy.extended.should_checkpoint:
            self._newest += 1
            return self._newest
        self._check_folder()
        number, variables = self._newest + 1, run.variables()
        chain, changes = self._plan(variables)
        self._attempt = uuid.uuid4().hex
        manifest = {
            "id": self._attempt,
            "parents": [[link.number, link.id] for link in chain],
            "run": description,
            "epoch": self._progress,
        }
        with self._folder.creating(self._folder.entry(number)) as path:
            saves.write(path, manifest, variables, changes)
        self._newest, self._chain = number, []
        assert self._changes is not None
        self._changes.forget()
        self._chain = [*chain, self._link(number, self._attempt)]
        vars(self._model)[LAST_MANAGER] = self
        if not chain:
            self._delete_old()
        return number

    def _plan(self, variables: list[Any]) -> tuple[list[_Link], list[Change]]:
        """The saves that the next one builds on, and what it holds."""
        full = [Change()] * len(variables)
        if self._changes is None or not self._changes.follows(variables):
            self._chain, self._changes = [], None  # Frees the old checksums first.
            self._changes = Changes(variables)
            return [], full
        chain, changes = self._chain, self._changes.find()
        size = saves.size_of(variables, changes)
        is_cheaper = (
            0 < len(chain) <= MOST_INCREMENTS
            and 2 * size <= saves.size_of(variables, full)
            and size + sum(link.size for link in chain[1:]) <= chain[0].size
        )
        is_intact = is_cheaper and all(link == self._link(*link[:2]) for link in chain)
        return (chain, changes) if is_intact else ([], full)

    def _link(self, number: int, id: str) -> _Link:
        path = self._folder.entry(number)
        return _Link(number, id, tf.io.gfile.stat(path).length if tf.io.gfile.exists(path) else 0)

    def _is_current(self) -> bool:
        """Whether nobody else has saved since it last looked."""
        newest = self._folder.newest()
        if newest > self._newest and self._manifest(newest).get("id") == self._attempt:
            self._newest = newest  # That attempt was interrupted just as it had succeeded.
        return newest <= self._newest

    def _check_folder(self) -> None:
        if not self._is_current():
            raise RuntimeError(
                f"'{self._folder.path}' holds save {self._folder.newest()}, which another manager "
                "has written, so nothing was saved. To go on with that run, call `restore()` "
                "first. Otherwise give this run a folder of its own."
            )

    def _manifest(self, number: int) -> dict[str, Any]:
        """Empty if it is damaged."""
        with contextlib.suppress(DamageError), contextlib.ExitStack() as files:
            return self._open(number, files).manifest
        return {}

    def _delete_old(self) -> None:
        if self._max_to_keep is None:
            return
        # The newest go first, so that an increment never outlasts a parent.
        manifests = {number: self._manifest(number) for number in reversed(self._folder.numbers())}
        fulls = [
            n for n, m in manifests.items() if m.get("parents") == [] and n not in self._damaged
        ]
        if len(fulls) >= self._max_to_keep:
            for number, manifest in manifests.items():
                base = manifest["parents"][0][0] if manifest.get("parents") else number
                if base < fulls[self._max_to_keep - 1]:
                    tf.io.gfile.remove(self._folder.entry(number))

    def restore(self, number: int | None = None) -> int | None:
        """Restores a save, and returns its number; None if the folder has none.

        Args:
            number: By default the newest that is sound. It warns of those that are damaged.

        Raises:
            ValueError: If the save is damaged or of another model. Nothing has changed then.
        """
        run, numbers = Run(self._model, self._optimizer, "restore"), self._folder.numbers()
        if number is not None and check_integer("number", number, 1, 2**63 - 1) not in numbers:
            raise ValueError(f"'{self._folder.path}' has no save {number}. It has {numbers}.")
        verdicts: dict[int, DamageError | None] = {}
        faults: list[str] = []
        for candidate in reversed(numbers) if number is None else [int(number)]:
            with contextlib.ExitStack() as files:
                try:
                    chain = dict(self._checked_chain(candidate, files, verdicts))
                except DamageError as fault:
                    faults.append(str(fault))
                    continue
                self._load(run, chain, faults)
            self._newest = numbers[-1]
            return candidate
        if faults:
            raise DamageError(f"Nothing was restored: {'; '.join(dict.fromkeys(faults))}.")
        vars(self._model)[LAST_MANAGER] = self
        return None

    def _open(self, number: int, files: contextlib.ExitStack) -> saves.Save:
        save = saves.Save(self._folder.entry(number))
        files.callback(save.file.close)
        return save

    def _checked_chain(
        self, number: int, files: contextlib.ExitStack, verdicts: dict[int, DamageError | None]
    ) -> Iterator[tuple[int, saves.Save]]:
        """A save after its parents. `verdicts` keeps each file from being checked twice."""
        last = self._open(number, files)
        for own, id in [*last.manifest["parents"], (number, last.manifest["id"])]:
            save = last if own == number else self._open(own, files)
            if save.manifest["id"] != id:
                raise DamageError(
                    f"'{save.file.path}' is not the file that save {number} builds on"
                )
            if own not in verdicts:
                verdicts[own] = None
                try:
                    save.check()
                except DamageError as fault:
                    verdicts[own] = fault
                    self._damaged.add(own)
            if (verdict := verdicts[own]) is not None:
                raise verdict
            yield own, save

    def _load(self, run: Run, chain: dict[int, saves.Save], faults: list[str]) -> None:
        number, manifest = max(chain), chain[max(chain)].manifest
        variables = run.match(manifest["run"], f"'{self._folder.entry(number)}'")
        if faults:
            causes = "; ".join(dict.fromkeys(faults))
            warnings.warn(f"Restoring save {number}, and no newer one: {causes}.", stacklevel=3)
        self._chain, self._changes, self._is_half_restored = [], None, True
        saves.load(list(chain.values()), variables)
        run.after_restore()
        self._is_half_restored, self._in_fit, self._progress = False, False, manifest["epoch"]
        if len(variables) == len(manifest["changes"]):
            self._changes = Changes(variables)
            self._chain = [self._link(n, save.manifest["id"]) for n, save in chain.items()]
        vars(self._model)[LAST_MANAGER] = self


def folder_of_saves(directory: Any) -> Folder:
    return Folder(directory, "save-")


def check_kept(max_to_keep: Any) -> int | None:
    return None if max_to_keep is None else check_integer("max_to_keep", max_to_keep, 1, 2**63 - 1)
