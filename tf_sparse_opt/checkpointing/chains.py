"""Finding the save to restore, and checking it for damage on every worker.

The *chain* of a save is a full save, followed by each increment up to that save.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.checkpointing import catalog
from tf_sparse_opt.checkpointing.catalog import Record
from tf_sparse_opt.checkpointing.saves import Save
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.arguments import check_integer
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.files.npz import DamageError

ONE_FOLDER = "All workers need the same folder, on a file system or in a store that they share."
#: Takes a save's manifest. Returns the live variable for each saved one, by its place in the save.
Targets = Callable[[dict[str, Any]], Mapping[int, tf.Variable]]


class Chain(NamedTuple):
    """A save and its parents, whose files are open and have been checked."""

    #: The full save, and then each increment up to the one that was asked for.
    saves: list[Save]
    record: Record
    #: The newer saves in the folder, newest first.
    later: list[Record]
    #: Whether the user asked for this save although there are newer ones.
    is_rollback: bool
    directory: str


@contextlib.contextmanager
def opened(
    folder: Folder,
    workers: Workers,
    wanted: int | str | None,
    damaged: set[int] | None = None,
    targets: Targets | None = None,
) -> Iterator[Chain | None]:
    """Opens a save with its parents. Gives None if the folder has no save.

    Args:
        folder: The run's folder.
        workers: The workers, all of which make this call.
        wanted: A save's number or label. None stands for the newest save that is not damaged.
        damaged: A set to which the numbers of the damaged saves are added.
        targets: If given, each worker opens only the shard files that its variables need.

    Raises:
        DamageError: If the wanted save is damaged, or if all saves are.
    """
    numbers, *others = workers.together("restore", folder.numbers)
    if any(other != numbers for other in others):
        raise ValueError(f"The workers find different saves in '{folder.path}'. {ONE_FOLDER}")
    if wanted is not None:
        wanted = _number_of(wanted, folder, numbers)
    checker = _Checker(folder, workers, targets)
    faults: list[str] = []
    for number in reversed(numbers) if wanted is None else [wanted]:
        with contextlib.ExitStack() as files:
            saves, found = checker.open_chain(number, files)
            if damaged is not None:
                damaged |= checker.damaged
            record = None if found else catalog.record_of(folder, number)
            if record is None:
                faults += found or [f"'{folder.entry(number)}' is gone"]
                continue
            if faults:
                causes = "; ".join(dict.fromkeys(faults))
                warnings.warn(f"Restoring save {number}, and no newer one: {causes}.", stacklevel=4)
            later = list(catalog.newest_first(folder, [n for n in numbers if n > number]))
            yield Chain(saves, record, later, wanted is not None and bool(later), folder.path)
            return
    if faults:
        raise DamageError(f"Nothing was restored: {'; '.join(dict.fromkeys(faults))}.")
    yield None


def _number_of(wanted: int | str, folder: Folder, numbers: list[int]) -> int:
    """Returns the number of the wanted save. A label stands for the newest save that has it."""
    if not isinstance(wanted, str):
        if check_integer("number", wanted, 1, 2**63 - 1) not in numbers:
            raise ValueError(f"'{folder.path}' has no save {wanted}. It has {numbers}.")
        return int(wanted)
    labels, unread = [], list[int]()
    for number in reversed(numbers):
        if (record := catalog.record_of(folder, number)) is None:
            unread.append(number)
        elif record.label != wanted:
            labels.append(record.label)
            unread = []
        elif unread:
            raise DamageError(
                f"Nothing was restored: '{folder.entry(unread[-1])}' is damaged, and may be the "
                f"newest save with the label {wanted!r}. The one before it is save {number}."
            )
        else:
            return number
    labels = [label for label in dict.fromkeys(reversed(labels)) if label is not None]
    raise ValueError(f"'{folder.path}' has no save with the label {wanted!r}. It has {labels}.")


class _Checker:
    """Opens chains and checks their files. A file that is in several chains is read only once."""

    def __init__(self, folder: Folder, workers: Workers, targets: Targets | None) -> None:
        self._folder, self._workers, self._targets = folder, workers, targets
        #: For each save that this worker has checked, its damage. None if it is sound.
        self._verdicts: dict[int, DamageError | None] = {}
        #: The numbers of the saves in which any worker has found damage.
        self.damaged: set[int] = set()

    def open_chain(self, number: int, files: contextlib.ExitStack) -> tuple[list[Save], list[str]]:
        """Returns a save's chain, which `files` closes, and each worker's report of damage."""
        chain: list[Save] = []

        def check() -> tuple[str, list[int]]:
            try:
                chain.extend(self._checked_saves(number, files))
            except DamageError as fault:
                return str(fault), [each for each, verdict in self._verdicts.items() if verdict]
            return "", []

        reports = self._workers.together("restore", check)
        self.damaged.update(*(numbers for _, numbers in reports))
        return chain, [fault for fault, _ in reports if fault]

    def _checked_saves(self, number: int, files: contextlib.ExitStack) -> Iterator[Save]:
        """Yields the saves of a chain, oldest first. Raises `DamageError` at a damaged one."""
        last = files.enter_context(contextlib.closing(Save(self._folder, number)))
        is_own_share = False
        if self._targets is not None and "workers" in last.manifest:
            is_own_share = last.has_layout(self._targets(last.manifest), self._workers)
        for own, id in [*last.manifest["parents"], (number, last.manifest["id"])]:
            save = last if own == number else Save(self._folder, own)
            files.callback(save.close)
            if save.manifest["id"] != id:
                raise DamageError(
                    f"'{save.reader.path}' is not the file that save {number} builds on"
                )
            try:
                save.open_shards(self._workers.index if is_own_share else None)
                if own not in self._verdicts:
                    save.check()
            except DamageError as fault:
                self._verdicts[own] = fault
            if (verdict := self._verdicts.setdefault(own, None)) is not None:
                raise verdict
            yield save
