"""Which saves are deleted."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tf_sparse_opt.checkpointing.catalog import Record


def expired(records: Mapping[int, Record | None], damaged: Collection[int]) -> list[int]:
    """The saves to delete, newest first, so that an increment never outlasts a parent.

    The newest record says how many full saves stay, each with its increments. Those that a rollback
    has abandoned go first, and those that are known to be damaged do not count. Pinned saves, and
    those that the latest `fit` started from, stay in any case, with all that they build on.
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
    kept = {r.number for r in readable if (r.parents or [[r.number]])[0][0] in kept_fulls}
    # A damaged save may yet be repaired, so it stays as long as a sound one of its age would.
    sound = {r.number for r in readable if (r.parents or [[r.number]])[0][0] in fulls}
    kept |= {number for number in records if number not in sound and number > min(kept_fulls)}
    needed = {
        number
        for record in readable
        if record.pinned or record.id in (newest.starts or ())
        for number, _ in (*record.parents, (record.number, record.id))
    }
    if records.keys() - kept - needed - abandoned:
        kept -= abandoned
    return sorted(records.keys() - kept - needed, reverse=True)
