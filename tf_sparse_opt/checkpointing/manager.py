"""`CheckpointManager`: which kind of save to write, which to restore, and which to delete."""

from __future__ import annotations

import contextlib
import functools
import uuid
import warnings
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_sparse_opt.checkpointing import chains, saves
from tf_sparse_opt.checkpointing.run import Run, workers_of_model
from tf_sparse_opt.core.arguments import check_integer
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.files.npz import DamageError
from tf_sparse_opt.keras3.variables import require_model
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.storage.workers import Workers
from tf_sparse_opt.tables.changes import Change, Changes

#: The most increments after one full save, since each is a file to open.
MOST_INCREMENTS = 100
#: The attribute of a model that holds the manager which last saved or restored it.
LAST_MANAGER = "_tso_checkpoint_manager"
_ONE_FOLDER = "All workers need the same folder, on a file system or in a store that they share."


class _Link(NamedTuple):
    """A save in the chain that leads to the model's last saved state."""

    number: int
    id: str
    #: The bytes of its files that this worker has written.
    size: int


class _Bytes(NamedTuple):
    """Those of the next save as an increment and in full, and of the chain's saves so far."""

    increment: int
    full: int
    base: int
    increments: int


class CheckpointManager:
    """Saves a whole run: once in full, and then only what has changed.

    A save is atomic and durable, and `restore` checks every file before it writes anything. On a
    cluster every worker makes each call, with one folder that all of them reach.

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
        self._check_folder()
        number, variables, workers = self._newest + 1, run.variables(), run.workers
        found: list[Change] = []
        bytes_by_worker = workers.together("save", lambda: self._weigh(variables, workers, found))
        chain = self._chain if _is_cheaper(len(self._chain), bytes_by_worker) else []
        by_id = dict(zip(map(id, _kept_by(workers, variables)), found, strict=True))
        changes = [by_id.get(id(variable)) if chain else Change() for variable in variables]
        self._attempt = workers.together("save", lambda: uuid.uuid4().hex)[0]
        manifest = {
            "id": self._attempt,
            "parents": [[link.number, link.id] for link in chain],
            "run": description,
            "epoch": self._progress,
        }
        self._write(number, manifest, variables, changes, workers)
        self._newest, self._chain = number, []
        assert self._changes is not None
        self._changes.forget()
        self._chain = [*chain, self._link(number, self._attempt, workers)]
        vars(self._model)[LAST_MANAGER] = self
        workers.together("save", lambda: None if workers.index else self._tidy(number, not chain))
        return number

    def _weigh(self, variables: list[Any], workers: Workers, found: list[Change]) -> _Bytes | None:
        """Adds this worker's changes to `found`. None if it cannot build on the saves so far."""
        own = _kept_by(workers, variables)
        full = [Change()] * len(own)
        if self._changes is None or not self._changes.follows(own):
            self._chain, self._changes = [], None  # Frees the old checksums first.
            self._changes = Changes(own)
            found += full
            return None
        found += self._changes.find()
        if any(link != self._link(link.number, link.id, workers) for link in self._chain):
            return None
        sizes = [link.size for link in self._chain]
        increment = saves.size_of(own, found)
        return _Bytes(increment, saves.size_of(own, full), sum(sizes[:1]), sum(sizes[1:]))

    def _write(
        self,
        number: int,
        manifest: dict[str, Any],
        variables: list[Any],
        changes: list[Change | None],
        workers: Workers,
    ) -> None:
        """The main file comes last, and only that makes the save count."""
        spanning = list(map(spans_workers, variables))
        paths = [
            saves.shard_path(self._folder, number, self._attempt, worker)
            for worker in range(workers.count if any(spanning) else 0)
        ]

        def write(path: str, manifest: dict[str, Any], of_shards: bool) -> None:
            pairs = zip(changes, spanning, strict=True)
            saves.write(
                path, manifest, variables, [c if s == of_shards else None for c, s in pairs]
            )

        def write_shards() -> None:
            with self._folder.attaching(path := paths[workers.index]):
                write(path, {"id": self._attempt, "worker": workers.index}, True)

        def write_main() -> None:
            if missing := [path for path in paths if not tf.io.gfile.exists(path)]:
                raise RuntimeError(f"The chief does not find '{missing[0]}'. {_ONE_FOLDER}")
            with self._folder.creating(self._folder.entry(number)) as path:
                write(path, manifest | ({"workers": len(paths)} if paths else {}), False)

        if paths:
            workers.together("save", write_shards)
        workers.together("save", lambda: None if workers.index else write_main())

    def _tidy(self, newest: int, is_full: bool) -> None:
        if is_full and self._max_to_keep is not None:
            chains.delete_old(self._folder, self._max_to_keep, self._damaged)
        older = set(self._folder.numbers()) - {newest}
        self._folder.drop_attachments(lambda number, id: number in older or id == self._attempt)

    def _link(self, number: int, id: str, workers: Workers) -> _Link:
        paths = [saves.shard_path(self._folder, number, id, workers.index)]
        paths += [] if workers.index else [self._folder.entry(number)]
        sizes = (tf.io.gfile.stat(path).length for path in paths if tf.io.gfile.exists(path))
        return _Link(number, id, sum(sizes))

    def _is_current(self) -> bool:
        """Whether nobody else has saved since it last looked. The chief's view holds."""

        def look() -> tuple[int, bool]:
            newest = self._folder.newest()
            manifest = chains.manifest_of(self._folder, newest) if newest > self._newest else {}
            return newest, manifest.get("id") == self._attempt

        newest, is_own = workers_of_model(self._model).together("list the saves", look)[0]
        if is_own:  # That attempt was interrupted just as it had succeeded.
            self._newest = newest
        return newest <= self._newest

    def _check_folder(self) -> None:
        if not self._is_current():
            raise RuntimeError(
                f"'{self._folder.path}' holds save {self._folder.newest()}, which another manager "
                "has written, so nothing was saved. To go on with that run, call `restore()` "
                "first. Otherwise give this run a folder of its own."
            )

    def restore(self, number: int | None = None) -> int | None:
        """Restores a save, and returns its number; None if the folder has none.

        Args:
            number: By default the newest that is sound. It warns of those that are damaged.

        Raises:
            ValueError: If the save is damaged or of another model. Nothing has changed then.
        """
        run = Run(self._model, self._optimizer, "restore")
        numbers, *others = run.workers.together("restore", self._folder.numbers)
        if any(other != numbers for other in others):
            raise ValueError(
                f"The workers find different saves in '{self._folder.path}'. {_ONE_FOLDER}"
            )
        if number is not None and check_integer("number", number, 1, 2**63 - 1) not in numbers:
            raise ValueError(f"'{self._folder.path}' has no save {number}. It has {numbers}.")
        checker, faults = chains.Checker(self._folder, run.workers), list[str]()
        for candidate in reversed(numbers) if number is None else [int(number)]:
            with contextlib.ExitStack() as files:
                chain, variables, found = self._open(run, checker, candidate, files)
                if found:
                    faults += found
                    continue
                if faults:
                    causes = "; ".join(dict.fromkeys(faults))
                    message = f"Restoring save {candidate}, and no newer one: {causes}."
                    warnings.warn(message, stacklevel=2)
                self._chain, self._changes, self._is_half_restored = [], None, True
                run.workers.together(
                    "restore", functools.partial(self._load, run, chain, variables)
                )
            self._newest, self._is_half_restored = numbers[-1], False
            return candidate
        if faults:
            raise DamageError(f"Nothing was restored: {'; '.join(dict.fromkeys(faults))}.")
        vars(self._model)[LAST_MANAGER] = self
        return None

    def _open(
        self, run: Run, checker: chains.Checker, number: int, files: contextlib.ExitStack
    ) -> tuple[dict[int, saves.Save], list[Any], list[str]]:
        """A save after its parents, and its variables; or the damage that any worker finds."""
        chain: dict[int, saves.Save] = {}

        def check() -> tuple[str, list[int]]:
            try:
                chain.update(checker.chain(number, files, run.weights()))
            except DamageError as fault:
                return str(fault), checker.damaged()
            return "", []

        verdicts = run.workers.together("restore", check)
        self._damaged.update(*(damaged for _, damaged in verdicts))
        if faults := [fault for fault, _ in verdicts if fault]:
            return chain, [], faults
        where = f"'{self._folder.entry(number)}'"
        return chain, run.match(chain[number].manifest["run"], where), []

    def _load(self, run: Run, chain: dict[int, saves.Save], variables: list[Any]) -> None:
        last = chain[max(chain)]
        saves.load(list(chain.values()), variables)
        run.after_restore()
        self._in_fit, self._progress = False, last.manifest["epoch"]
        if len(variables) == len(last.changes) and last.has_layout(variables, run.workers):
            self._changes = Changes(_kept_by(run.workers, variables))
            self._chain = [self._link(n, s.manifest["id"], run.workers) for n, s in chain.items()]
        vars(self._model)[LAST_MANAGER] = self


def _kept_by(workers: Workers, variables: list[Any]) -> list[Any]:
    """Those of which this worker saves something."""
    return [v for v in variables if workers.index == 0 or spans_workers(v)]


def _is_cheaper(links: int, by_worker: list[_Bytes | None]) -> bool:
    """Whether the next save is to be an increment."""
    if None in by_worker or not 0 < links <= MOST_INCREMENTS:
        return False
    total = _Bytes(*map(sum, zip(*filter(None, by_worker), strict=True)))
    return 2 * total.increment <= total.full and total.increment + total.increments <= total.base


def folder_of_saves(directory: Any) -> Folder:
    return Folder(directory, "save-")


def check_kept(max_to_keep: Any) -> int | None:
    return None if max_to_keep is None else check_integer("max_to_keep", max_to_keep, 1, 2**63 - 1)
