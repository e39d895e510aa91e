"""A worker dies. The others stop, and a restart goes on from the last save."""

import contextlib
import time

import pytest

from support import harness, increments
from support.clusters import fits, killed
from support.clusters.launch import Cluster

pytestmark = [pytest.mark.xdist_group("failures"), pytest.mark.gpu, pytest.mark.slow]


def cut_short(folder, run, victim, when):
    """Returns the survivor's error."""
    cluster = Cluster("killed.py", folder, "worker", run, victim, when, worker=2)
    with contextlib.closing(cluster):
        cluster.victim = f"worker{victim}"
        (error,) = cluster.results("error")
        cluster.processes[f"worker{1 - victim}"].wait(60)
        assert time.time() - float((folder / "died").read_text()) < 60
    return error


def test_a_run_that_loses_a_worker_in_a_save_and_the_chief_in_a_step(tmp_path):
    run = tmp_path / "run"
    error = cut_short(tmp_path / "first", run, 1, "save")
    assert error.startswith("UnavailableError") and "task:1" in error
    assert [path.name for path in run.glob("save-*.npz")] == ["save-00000001.npz"]
    assert list(run.glob("save-00000002.*/worker-0.npz"))

    error = cut_short(tmp_path / "second", run, 0, "step")
    assert error.startswith("UnavailableError") and "task:0" in error
    assert len(list(run.glob("save-00000002.*/"))) == 1  # The half-written save is gone.
    assert len(increments.manifest(run, 2)["parents"]) == 1

    last = Cluster("killed.py", tmp_path / "last", "worker", run, 0, "never", worker=2)
    with contextlib.closing(last):
        _, unbroken = killed.fit(fits.ONE_DEVICE, tmp_path / "unbroken")
        for epochs, state in last.results("fit"):
            assert epochs == [2, 3]
            harness.assert_close(state, unbroken)
