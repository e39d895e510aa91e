"""Writing one model's saves to one folder: in full, or as an increment to the saves so far."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.checkpointing import catalog, retention, saves
from tf_sparse_opt.checkpointing.catalog import Record
from tf_sparse_opt.checkpointing.chains import ONE_FOLDER
from tf_sparse_opt.checkpointing.live_state import LiveState
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.files.folder import Folder, size_of
from tf_sparse_opt.state.description import Description
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.tables.changes import Change, Changes, not_finite_message

#: The most increments after one full save, since a restore must open each of them.
MOST_INCREMENTS = 100


class _Link(NamedTuple):
    """A save in the chain that leads to the model's last saved state."""

    number: int
    id: str
    #: The bytes of this worker's files of the save. A size that changes later shows damage.
    size: int


class _Bytes(NamedTuple):
    """The sizes that decide whether the next save is an increment."""

    #: The next save as an increment, and as a full save.
    increment: int
    full: int
    #: The full save at the start of the chain, and all increments since.
    base: int
    increments: int


class Writer:
    """Writes one model's saves to one folder. It keeps a checksum of each row to find changes."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        #: The last full save and the increments since. If this is empty, the next save is full.
        self._chain: list[_Link] = []
        #: Finds the rows that have changed since the last save of the chain.
        self._changes: Changes | None = None
        #: The numbers of the saves that a restore has found to be damaged.
        self.damaged: set[int] = set()
        #: The `max_to_keep` of each manager that has used this writer.
        self.limits: set[int | None] = set()

    def drop_chain(self) -> None:
        """Frees the checksums, and makes the next save a full one."""
        self._chain, self._changes = [], None

    def is_last(self, numbers: list[int], workers: Workers) -> bool:
        """Whether the chain ends with the newest save in `numbers`, judged by number and size."""
        last = self._chain[-1] if self._chain and numbers else None
        return last is not None and last == self._link(numbers[-1], last.id, workers)

    def build_on(self, save: Record, run: LiveState) -> None:
        """Lets the next save be an increment of `save`, which has just been restored.

        Each variable must have the same place in `run` as in `save`.
        """
        self._changes = Changes(_saved_here(run.workers, run.variables()))
        links = (*save.parents, (save.number, save.id))
        self._chain = [self._link(number, id, run.workers) for number, id in links]

    def write(self, run: LiveState, description: Description, record: Record) -> None:
        """Writes a save and deletes expired ones. It fills in the `parents` of the record."""
        variables, workers = run.variables(), run.workers
        found: list[Change] = []
        reports = workers.together("save", lambda: self._find_changes(run, description, found))
        if not_finite := [name for name, _ in reports if name]:
            raise ValueError(not_finite_message(not_finite[0], "saved"))
        chain = self._chain if _is_cheaper(len(self._chain), [size for _, size in reports]) else []
        by_id = dict(zip(map(id, _saved_here(workers, variables)), found, strict=True))
        changes = [by_id.get(id(variable)) if chain else Change() for variable in variables]
        record = record._replace(parents=[[link.number, link.id] for link in chain])
        self._write(record, description, variables, changes, workers)
        self._chain = []  # If the next lines are interrupted, the next save must be full.
        assert self._changes is not None
        self._changes.forget()
        self._chain = [*chain, self._link(record.number, record.id, workers)]
        workers.together("save", lambda: None if workers.index else self._delete_old(record))

    def _find_changes(
        self, run: LiveState, description: Description, found: list[Change]
    ) -> tuple[str, _Bytes | None]:
        """Appends to `found` the change of each variable that this worker saves.

        Returns:
            What the other workers need to know. First, the name of a variable that is not finite,
            or an empty string. Second, the sizes, or None if this worker cannot write an increment.
        """
        variables = run.variables()
        own, sizes = _saved_here(run.workers, variables), None
        full = [Change()] * len(own)
        if self._changes is None or not self._changes.follows(own):
            self.drop_chain()  # Frees the old checksums first.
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
        variables: list[tf.Variable],
        changes: list[Change | None],
        workers: Workers,
    ) -> None:
        """Writes the shard files and then the main file. Only the main file makes a save count."""
        spanning = list(map(spans_workers, variables))
        paths = [
            saves.shard_path(self._folder, record.number, record.id, worker)
            for worker in range(workers.count if any(spanning) else 0)
        ]

        def write_shards() -> None:
            path = paths[workers.index]
            held = [c if spans else None for c, spans in zip(changes, spanning, strict=True)]
            with self._folder.attaching(path):
                saves.write(path, {"id": record.id, "worker": workers.index}, variables, held)

        def write_main() -> None:
            if missing := [path for path in paths if not tf.io.gfile.exists(path)]:
                raise RuntimeError(f"The chief does not find '{missing[0]}'. {ONE_FOLDER}")
            manifest = record._asdict() | {"run": description.to_json()}
            manifest |= {"workers": len(paths)} if paths else {}
            held = [None if spans else c for c, spans in zip(changes, spanning, strict=True)]
            with self._folder.creating(self._folder.entry(record.number)) as path:
                saves.write(path, manifest, variables, held)

        if paths:
            workers.together("save", write_shards)
        workers.together("save", lambda: None if workers.index else write_main())

    def _delete_old(self, newest: Record) -> None:
        """Deletes expired saves after a full save, and the shard files that belong to no save."""
        folder = self._folder
        if not newest.parents and newest.max_to_keep is not None:
            older = (number for number in folder.numbers() if number < newest.number)
            records = {number: catalog.record_of(folder, number) for number in older}
            for number in retention.expired(records | {newest.number: newest}, self.damaged):
                tf.io.gfile.remove(folder.entry(number))
        saved = functools.cache(lambda: set(folder.numbers()) - {newest.number})
        folder.drop_attachments(lambda number, id: id == newest.id or number in saved())

    def _link(self, number: int, id: str, workers: Workers) -> _Link:
        """Returns the link for a save, with the size that its files have now."""
        paths = [] if workers.index else [self._folder.entry(number)]
        if workers.are_several:
            paths.append(saves.shard_path(self._folder, number, id, workers.index))
        return _Link(number, id, sum(map(size_of, paths)))


class Writers:
    """The writers of one model, one for each folder, which all its managers share.

    A writer's checksums take much memory, so it is freed with its last manager. Two are kept beyond
    that, so that a new manager or callback for their folder can go on with increments.
    """

    def __init__(self) -> None:
        self._by_path = weakref.WeakValueDictionary[str, Writer]()
        #: The writer of the last save or restore, and the writer of the last `fit`.
        self.last_used: Writer | None = None
        self.of_last_fit: Writer | None = None

    def of(self, folder: Folder) -> Writer:
        return self._by_path.setdefault(folder.path, Writer(folder))


def _saved_here(workers: Workers, variables: list[tf.Variable]) -> list[tf.Variable]:
    """Returns the variables that this worker saves: its shares, and on the chief all others."""
    return [v for v in variables if workers.index == 0 or spans_workers(v)]


def _is_cheaper(links: int, by_worker: Sequence[_Bytes | None]) -> bool:
    """Whether to write an increment to a chain of `links` saves, in place of a full save."""
    if None in by_worker or not 0 < links <= MOST_INCREMENTS:
        return False
    total = _Bytes(*map(sum, zip(*filter(None, by_worker), strict=True)))
    return 2 * total.increment <= total.full and total.increment + total.increments <= total.base
