"""The first files of a `SplitOptimizer` open and resume."""

import pytest

import support
from support import saved_runs, split_runs
from support.harness import assert_close, assert_identical

FIXTURES = support.FIXTURES / "split"
pytestmark = pytest.mark.filterwarnings("error:.*[oO]ptimizer")


@pytest.mark.parametrize("loader", split_runs.LOADERS)
def test_the_files_open_whole(loader):
    model = split_runs.load(loader, FIXTURES)
    model.optimizer.build(model.trainable_variables)
    assert_identical(saved_runs.state(model), saved_runs.arrays(FIXTURES / "state.npz"))


def test_a_file_trains_on_as_it_did():
    resumed = split_runs.fit(split_runs.load("keras", FIXTURES), initial_epoch=1)
    assert_close(resumed, saved_runs.arrays(FIXTURES / "resumed.npz"), slack=50)
