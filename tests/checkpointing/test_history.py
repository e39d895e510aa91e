"""Labels, metadata and pins, and which saves a folder keeps."""

import time

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support.faults import make, put, version_of
from support.increments import numbers, path_of
from tf_sparse_opt.checkpointing.catalog import Record
from tf_sparse_opt.checkpointing.retention import expired

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save(folder, version, max_to_keep=2, after=None, **arguments):
    """As a new process would. Every fourth version is a full save."""
    manager = tso.CheckpointManager(model := make(), folder, max_to_keep)
    manager.restore(after)
    put(model, version)
    return manager.save(**arguments)


def version_in(folder, number):
    tso.CheckpointManager(model := make(), folder).restore(number)
    return version_of(model)


def test_saves_are_listed_with_what_they_were_told(tmp_path):
    manager, start = tso.CheckpointManager(make(), tmp_path), time.time()
    assert manager.saves() == []
    manager.save("launch", {"file": "part-17", "rows": np.int64(5), "auc": np.ones(1)}, pin=True)
    manager.save()
    first, second = tso.CheckpointManager(make(), tmp_path).saves()
    metadata = {"file": "part-17", "rows": 5, "auc": [1.0]}
    assert first[:-1] == (1, "launch", metadata, True, None, None, None)
    assert second[:-1] == (2, None, {}, False, None, None, None)
    assert start <= first.time <= second.time <= time.time()


def test_a_label_stands_for_its_newest_save(tmp_path):
    for version, label in enumerate(["monday", "monday", "7", None]):
        save(tmp_path, version, label=label)
    assert [version_in(tmp_path, label) for label in ("monday", "7")] == [1, 2]
    with pytest.raises(ValueError, match=r"label 'sunday'. It has \['monday', '7'\]"):
        version_in(tmp_path, "sunday")
    path_of(tmp_path, 2).write_bytes(b"?")
    with pytest.raises(ValueError, match="may be the newest save with the label 'monday'"):
        version_in(tmp_path, "monday")


def test_a_pinned_increment_stays_with_what_it_builds_on(tmp_path):
    for version in (0, 1, 2, 4, 8, 12):
        save(tmp_path, version, 1, pin=version == 1)
    assert (numbers(tmp_path), version_in(tmp_path, 2)) == ([1, 2, 6], 1)


def test_abandoned_saves_are_deleted_first(tmp_path):
    for version in (0, 4, 8):
        save(tmp_path, version, 3)
    save(tmp_path, 12, 3, after=1)
    assert numbers(tmp_path) == [1, 3, 4]
    save(tmp_path, 16, 3)
    assert numbers(tmp_path) == [1, 4, 5]


def test_a_rollback_can_be_undone(tmp_path):
    for version in (0, 4):
        save(tmp_path, version, 3)
    save(tmp_path, 8, 3, after=1)
    save(tmp_path, 12, 3, after=2)
    assert numbers(tmp_path) == [1, 2, 4]


def test_a_run_goes_on_from_its_own_backup(tmp_path):
    run = tso.CheckpointManager(model := make(), tmp_path / "run")
    best = tso.CheckpointManager(model, tmp_path / "best")
    put(model, 1), run.save(), best.save(), put(model, 2), run.save()
    best.restore()
    assert version_in(tmp_path / "run", run.save()) == 1


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(0, 9)), max_size=12),
    st.integers(1, 3),
)
def test_what_is_kept_can_be_restored_and_nothing_abandoned_outlasts_it(events, limit):
    """Each event is a save: whether it is full, whether it is pinned, and how far it rolls back."""
    records, lines = {}, {}
    for number, (is_full, is_pinned, back) in enumerate([*events, (True, False, 0)], 1):
        base = records.get(number - 1 - (back if back < 4 else 0), records.get(number - 1))
        parents = [*base.parents, [base.number, base.id]] if base and not is_full else []
        lines[number] = {number, *(lines[base.number] if base else ())}
        abandoned = [str(n) for n in records if n not in lines[number]]
        records[number] = Record(number, str(number), parents, pinned=is_pinned)._replace(
            abandoned=abandoned, starts=[base.id] if base else [], max_to_keep=limit
        )
    gone = set(expired(records, set()))
    kept = [record for n, record in records.items() if n not in gone]
    needed = [r for r in records.values() if r.pinned or r.id in records[number].starts]
    assert all(r in kept for r in [*needed, records[number]])
    assert all(parent not in gone for r in kept for parent, _ in r.parents)
    spared = {n for r in needed for n, _ in [*r.parents, (r.number, r.id)]}
    assert len([r for r in kept if not r.parents and r.number not in spared]) <= limit
    if gone & lines[number]:
        assert {r.number for r in kept} <= lines[number] | spared
        assert len([r for r in kept if not r.parents and r.number in lines[number]]) >= limit
