"""Writing one model's saves to one folder: in full, or as an increment to the saves so far."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.checkpointing import catalog, retention, saves
from tf_sparse_opt.checkpointing.catalog import Record
from tf_sparse_opt.checkpointing.chains import ONE_FOLDER
from tf_sparse_opt.checkpointing.run import Run
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.files.folder import Folder, size_of
from tf_sparse_opt.state.description import Description
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.tables.changes import Change, Changes, not_finite_message

#: The most increments after one full save, since each is a file to open.
MOST_INCREMENTS = 100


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


class Writer:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        #: The saves so far, and what has changed since. Without a chain, the next save is full.
        self._chain: list[_Link] = []
        self._changes: Changes | None = None
        #: The numbers of the saves that a restore has found to be damaged.
        self.damaged: set[int] = set()
        #: The `max_to_keep` of each manager that the model has had for the folder.
        self.limits: set[int | None] = set()

    def forget(self) -> None:
        """The next save is full."""
        self._chain, self._changes = [], None

    def is_last(self, numbers: list[int], workers: Workers) -> bool:
        """Whether the newest of the folder's saves is the one that this writer builds on."""
        last = self._chain[-1] if self._chain and numbers else None
        return last is not None and last == self._link(numbers[-1], last.id, workers)

    def go_on_from(self, save: Record, run: Run) -> None:
        """The run's variables are those of a save, in the same places, and have its values."""
        self._changes = Changes(_kept_by(run.workers, run.variables()))
        links = (*save.parents, (save.number, save.id))
        self._chain = [self._link(number, id, run.workers) for number, id in links]

    def write(self, run: Run, description: Description, record: Record) -> None:
        """Writes a save with that record, to which it adds the parents, and deletes old ones."""
        variables, workers = run.variables(), run.workers
        found: list[Change] = []
        weighed = workers.together("save", lambda: self._weigh(variables, description, run, found))
        if not_finite := [name for name, _ in weighed if name]:
            raise ValueError(not_finite_message(not_finite[0], "saved"))
        chain = self._chain if _is_cheaper(len(self._chain), [size for _, size in weighed]) else []
        by_id = dict(zip(map(id, _kept_by(workers, variables)), found, strict=True))
        changes = [by_id.get(id(variable)) if chain else Change() for variable in variables]
        record = record._replace(parents=[[link.number, link.id] for link in chain])
        self._write(record, description, variables, changes, workers)
        self._chain = []
        assert self._changes is not None
        self._changes.forget()
        self._chain = [*chain, self._link(record.number, record.id, workers)]
        workers.together("save", lambda: None if workers.index else self._tidy(record))

    def _weigh(
        self, variables: list[Any], description: Description, run: Run, found: list[Change]
    ) -> tuple[str, _Bytes | None]:
        """Adds this worker's changes to `found`.

        Returns the name of a variable that is not finite, if there is one; and the sizes, or None
        if this worker cannot build on the saves so far.
        """
        own, sizes = _kept_by(run.workers, variables), None
        full = [Change()] * len(own)
        if self._changes is None or not self._changes.follows(own):
            self.forget()  # Frees the old checksums first.
            self._changes = Changes(own)
            found += full
        else:
            found += self._changes.find()
            if all(link == self._link(link.number, link.id, run.workers) for link in self._chain):
                saved = [link.size for link in self._chain]
                increment, whole = saves.size_of(own, found), saves.size_of(own, full)
                sizes = _Bytes(increment, whole, sum(saved[:1]), sum(saved[1:]))
        for variable in self._changes.not_finite():
            return description.entries()[list(map(id, variables)).index(id(variable))].path, sizes
        return "", sizes

    def _write(
        self,
        record: Record,
        description: Description,
        variables: list[Any],
        changes: list[Change | None],
        workers: Workers,
    ) -> None:
        """The main file comes last, and only that makes the save count."""
        spanning = list(map(spans_workers, variables))
        paths = [
            saves.shard_path(self._folder, record.number, record.id, worker)
            for worker in range(workers.count if any(spanning) else 0)
        ]

        def write(path: str, manifest: dict[str, Any], of_shards: bool) -> None:
            pairs = zip(changes, spanning, strict=True)
            saves.write(
                path, manifest, variables, [c if s == of_shards else None for c, s in pairs]
            )

        def write_shards() -> None:
            with self._folder.attaching(path := paths[workers.index]):
                write(path, {"id": record.id, "worker": workers.index}, True)

        def write_main() -> None:
            if missing := [path for path in paths if not tf.io.gfile.exists(path)]:
                raise RuntimeError(f"The chief does not find '{missing[0]}'. {ONE_FOLDER}")
            manifest = record._asdict() | {"run": description.to_json()}
            with self._folder.creating(self._folder.entry(record.number)) as path:
                write(path, manifest | ({"workers": len(paths)} if paths else {}), False)

        if paths:
            workers.together("save", write_shards)
        workers.together("save", lambda: None if workers.index else write_main())

    def _tidy(self, newest: Record) -> None:
        folder = self._folder
        if not newest.parents and newest.max_to_keep is not None:
            older = (number for number in folder.numbers() if number < newest.number)
            records = {number: catalog.record_of(folder, number) for number in older}
            for number in retention.expired(records | {newest.number: newest}, self.damaged):
                tf.io.gfile.remove(folder.entry(number))
        saved = functools.cache(lambda: set(folder.numbers()) - {newest.number})
        folder.drop_attachments(lambda number, id: id == newest.id or number in saved())

    def _link(self, number: int, id: str, workers: Workers) -> _Link:
        paths = [] if workers.index else [self._folder.entry(number)]
        if workers.are_several:
            paths.append(saves.shard_path(self._folder, number, id, workers.index))
        return _Link(number, id, sum(map(size_of, paths)))


def _kept_by(workers: Workers, variables: list[Any]) -> list[Any]:
    """Those of which this worker saves something."""
    return [v for v in variables if workers.index == 0 or spans_workers(v)]


def _is_cheaper(links: int, by_worker: Sequence[_Bytes | None]) -> bool:
    """Whether the next save is to be an increment."""
    if None in by_worker or not 0 < links <= MOST_INCREMENTS:
        return False
    total = _Bytes(*map(sum, zip(*filter(None, by_worker), strict=True)))
    return 2 * total.increment <= total.full and total.increment + total.increments <= total.base
