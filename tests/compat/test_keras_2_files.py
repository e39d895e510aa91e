"""The Keras 2 files of the first release open and resume."""

import numpy as np
import pytest

import support
from support import harness
from support import legacy_runs as run
from support.legacy_runs import scale_and_counters

FIXTURES = support.FIXTURES / "legacy"


@pytest.mark.parametrize("way", ["h5", "saved_model", "weights", "checkpoint"])
def test_files_of_the_first_release_resume(way):
    state, warnings = run.resume(FIXTURES, way)
    harness.assert_close(state, np.load(FIXTURES / "resumed.npz").values())
    assert warnings == []


@pytest.mark.parametrize("way", ["keras", "weights_h5", "dot_weights_h5"])
def test_files_of_the_first_release_open(way):
    model = run.load(FIXTURES, way)
    expected = list(np.load(FIXTURES / "saved.npz").values())
    harness.assert_identical(model.get_weights(), expected[:3])
    assert way != "keras" or scale_and_counters(model.optimizer) == (512, 1, 1)
