"""Kills, interruptions, full disks, damaged files and second writers."""

import contextlib
import resource
import shutil
import warnings
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import faults, processes
from support.faults import make, put, version_of
from support.increments import manifest, numbers, path_of
from tf_sparse_opt.checkpointing import saves

# A `ZipFile` whose constructor was interrupted fails in its finalizer, whenever it is collected.
# The filter for that must come last, since pytest's warning is a `UserWarning`.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*ZipFile.__del__:pytest.PytestUnraisableExceptionWarning"
)


def restored(folder, number=None):
    tso.CheckpointManager(model := make(), folder).restore(number)
    return version_of(model)


def saved(folder, versions, **arguments):
    manager = tso.CheckpointManager(model := make(), folder, **arguments)
    for version in versions:
        put(model, version), manager.save()
    return model, manager


@pytest.mark.slow
def test_a_kill_at_100_points_loses_no_save(tmp_path):
    reported = int(processes.python(faults.__file__, tmp_path, "100"))
    assert reported > 100
    manager = tso.CheckpointManager(model := make(), tmp_path, max_to_keep=1)
    manager.restore()
    assert version_of(model) in (reported, reported + 1)
    put(model, reported + 8)
    assert [manager.save()] == numbers(tmp_path)  # No draft is left either.


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_a_manager_goes_on_after_ctrl_c(tmp_path):
    model, manager = saved(tmp_path, [0], max_to_keep=1)
    lines, stopped = (faults.LINES * np.linspace(0, 1, 60) ** 2).astype(int), 0
    for version, line in enumerate(lines, 1):
        put(model, 3 * version - 1)
        try:
            with faults.after_lines(line, interrupt):
                manager.save()
        except (KeyboardInterrupt, ValueError):  # `zipfile` may raise its own error in its place.
            stopped += 1
        assert restored(tmp_path) in (3 * version - 3, 3 * version - 1)
        put(model, 3 * version), manager.save()
        assert restored(tmp_path) == 3 * version
    assert stopped > 20


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("version", [2, 4], ids=["increment", "full"])
def test_a_full_disk_loses_nothing(tmp_path, version):
    saved(tmp_path / "trial", [0, 1, version])
    size = path_of(tmp_path / "trial", 3).stat().st_size
    model, manager = saved(folder := tmp_path / "run", [0, 1], max_to_keep=1)
    put(model, version)
    for room in (0, 100, size // 2, size - 30, size - 1):
        with pytest.raises(tf.errors.OpError, match="too large"), room_for(room):
            manager.save()
        assert (numbers(folder), restored(folder)) == ([1, 2], 1)
    assert (manager.save(), restored(folder)) == (3, version)


def damaged_forms(data):
    rng = np.random.default_rng(0)
    yield from (None, b"", data[:-1], data[: len(data) // 2], bytes(len(data)))
    for place in (*rng.integers(0, len(data), 15), *rng.integers(len(data) - 300, len(data), 25)):
        yield data[:place] + bytes([data[place] ^ 1 << rng.integers(8)]) + data[place + 1 :]


@pytest.mark.parametrize("number, fallback", [(5, 5), (4, 4), (3, 1), (2, None), (1, None)])
def test_no_damaged_state_is_restored(tmp_path, number, fallback):
    """Saves 1 and 3 are full."""
    versions, caught = [0, 1, 4, 5, 6], 0
    saved(tmp_path, versions)
    manager, path = tso.CheckpointManager(model := make(), tmp_path), path_of(tmp_path, number)
    for data in damaged_forms(path.read_bytes()):
        path.unlink(missing_ok=True) if data is None else path.write_bytes(data)
        put(model, 99)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", UserWarning)
            if fallback is None:
                try:
                    assert (manager.restore(2), version_of(model)) == (2, 1)
                except ValueError:
                    caught += version_of(model) == 99
                continue
            found = manager.restore()
        # A few bytes of a zip file, such as its dates, mean nothing.
        assert version_of(model) == versions[found - 1] and version_of(model) in (6, fallback)
        assert [path.name in str(w.message) for w in warned] == [True] * (
            found < numbers(tmp_path)[-1]
        )
        caught += found < 5
    assert caught > 22


def test_a_folder_with_no_sound_save_raises(tmp_path):
    model, manager = saved(tmp_path, [0, 1])
    path_of(tmp_path, 1).write_bytes(b"?")
    with pytest.raises(ValueError, match=r"Nothing was restored.*00000001.npz' is damaged"):
        manager.restore()
    assert version_of(model) == 1
    assert (manager.save(), restored(tmp_path)) == (3, 1)


def test_a_damaged_full_save_does_not_count_as_kept(tmp_path):
    saved(tmp_path, [0, 4])
    data = bytearray(path_of(tmp_path, 2).read_bytes())
    data[5000] ^= 1
    path_of(tmp_path, 2).write_bytes(data)
    manager = tso.CheckpointManager(model := make(), tmp_path)
    with pytest.warns(UserWarning, match="Restoring save 1"):
        manager.restore()
    put(model, 1)
    assert (manager.save(), restored(tmp_path)) == (3, 1)
    put(model, 8), manager.save()
    assert restored(tmp_path, 3) == 1


def test_a_parent_from_another_run_is_refused(tmp_path):
    saved(tmp_path / "a", [0, 1]), saved(tmp_path / "b", [4])
    shutil.copy(path_of(tmp_path / "b", 1), tmp_path / "a")
    with pytest.raises(ValueError, match="not the file that save 2 builds on"):
        restored(tmp_path / "a", 2)


def test_a_deleted_parent_leads_to_a_full_save(tmp_path):
    model, manager = saved(tmp_path, [0, 1])
    path_of(tmp_path, 1).unlink()
    put(model, 2)
    assert (manifest(tmp_path, manager.save())["parents"], restored(tmp_path)) == ([], 2)


def test_a_second_writer_gets_an_error(tmp_path):
    _, first = saved(tmp_path, [0])
    second = tso.CheckpointManager(model := make(), tmp_path)
    with pytest.raises(RuntimeError, match=r"another manager.*restore"):
        second.save()
    assert (first.save(), second.restore()) == (2, 2)
    put(model, 1), second.save()
    with pytest.raises(RuntimeError, match="another manager"):
        first.save()
    assert restored(tmp_path) == 1


@pytest.mark.parametrize("written", [False, True])
def test_of_two_saves_at_once_only_one_succeeds(tmp_path, written):
    (_, first), write = saved(tmp_path, [0]), saves.write
    second = tso.CheckpointManager(model := make(), tmp_path)
    second.restore(), put(model, 1)

    def overtaken(*arguments):
        patch.stop()
        for action in [lambda: write(*arguments), second.save][:: 1 if written else -1]:
            action()

    (patch := mock.patch.object(saves, "write", overtaken)).start()
    with pytest.raises(RuntimeError, match="Another writer"):
        first.save()
    assert (numbers(tmp_path), restored(tmp_path)) == ([1, 2], 1)


def test_half_a_restore_is_never_saved(tmp_path):
    _, manager = saved(tmp_path, [0])
    with mock.patch.object(saves, "load", side_effect=OSError), pytest.raises(OSError):
        manager.restore()
    with pytest.raises(RuntimeError, match="interrupted"):
        manager.save()
    assert (manager.restore(), manager.save()) == (1, 2)


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    _, manager = saved(tmp_path, [0])
    with mock.patch.object(saves, "FORMAT_VERSION", saves.FORMAT_VERSION + 1):
        manager.save()
    with pytest.raises(ValueError, match="Upgrade tf_sparse_opt"):
        restored(tmp_path)


def test_a_save_under_another_number_is_damaged(tmp_path):
    saved(tmp_path, [0, 1, 2])
    shutil.copy(path_of(tmp_path, 1), path_of(tmp_path, 3))
    with pytest.warns(UserWarning, match="is save 1 under another name"):
        assert restored(tmp_path) == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["table", "bias", "slot"])
@pytest.mark.parametrize("version", [2, 4], ids=["increment", "full"])
def test_a_value_that_is_not_finite_is_not_saved(tmp_path, version, name, value):
    manager = tso.CheckpointManager(model := make(), tmp_path, max_to_keep=1)
    model.compile(tso.Adagrad(), "mse")
    put(model, 1), manager.save(), put(model, version)
    slot = model.optimizer.get_slot(model.weights[0], "accumulator")
    variable = {"table": model.weights[0], "bias": model.weights[-1], "slot": slot}[name]
    good = variable.numpy()
    bad = good.copy()
    bad.flat[-1] = value
    variable.assign(bad)
    with pytest.raises(ValueError, match=f"'{variable.path}' holds a NaN or an infinity"):
        manager.save()
    assert (numbers(tmp_path), restored(tmp_path)) == ([1], 1)
    variable.assign(good)
    assert (manager.save(), restored(tmp_path)) == (2, version)
