"""Choosing the old saves to delete."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tf_sparse_opt.checkpointing.catalog import Record


def expired(records: Mapping[int, Record | None], damaged: Collection[int]) -> list[int]:
    """Returns the numbers of the saves to delete, newest first, so no increment outlasts a parent.

    The newest save's `max_to_keep` says how many full saves stay, each with its increments. Saves
    that a rollback has abandoned go first, and damaged ones do not count towards the limit. Pinned
    saves, and the saves that the latest `fit` started from, always stay with all their parents.

    Args:
        records: The record of each save in the folder, by its number. None if it is unreadable.
        damaged: The numbers of the saves in which a restore has found damage.
    """
    readable = sorted(filter(None, records.values()), key=lambda record: -record.number)
    newest = readable[0]
    if newest.max_to_keep is None:
        return []
    abandoned = {record.number for record in readable if record.id in (newest.abandoned or ())}
    fulls = [r.number for r in readable if not r.parents and r.number not in damaged]
    kept_fulls = sorted(fulls, key=abandoned.__contains__)[: newest.max_to_keep]
    if len(kept_fulls) < newest.max_to_keep:
        return []
    full_of = {r.number: r.parents[0][0] if r.parents else r.number for r in readable}
    kept = {number for number, full in full_of.items() if full in kept_fulls}
    # A damaged save may yet be repaired, so it stays as long as a sound one of its age would.
    sound = {number for number, full in full_of.items() if full in fulls}
    kept |= {number for number in records if number not in sound and number > min(kept_fulls)}
    protected = [r for r in readable if r.pinned or r.id in (newest.starts or ())]
    needed = {r.number for r in protected} | {n for r in protected for n, _ in r.parents}
    # Before any save that the run descends from is deleted, all abandoned ones are.
    if records.keys() - kept - needed - abandoned:
        kept -= abandoned
    return sorted(records.keys() - kept - needed, reverse=True)
