"""The first incremental checkpoints open whole, and resume."""

import pytest

import tf_sparse_opt as tso
from support import FIXTURES, increments
from support.increments import assert_same, state
from support.saved_runs import arrays

FOLDER = FIXTURES / "increments"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_full_save_and_two_increments_open_whole_and_resume():
    assert len(increments.manifest(FOLDER / "run", 3)["parents"]) == 2
    model = increments.of_fixture()
    assert tso.CheckpointManager(model, FOLDER / "run").restore() == 3
    assert_same(state(model), arrays(FOLDER / "state.npz"), exact=False)
    assert_same(state(increments.train(model, 3)), arrays(FOLDER / "resumed.npz"), exact=False)
