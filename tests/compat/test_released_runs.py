"""The first release's files of `PartialFC`, master weights and deferral load whole and resume."""

import numpy as np
import pytest

from support import FIXTURES
from support import released_runs as runs
from support.harness import assert_close, assert_identical
from support.saved_runs import arrays

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_way = pytest.mark.parametrize("way", runs.FILES)


@each_way
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_loads_whole_and_resumes(name, way):
    folder = FIXTURES / name
    model = runs.load(runs.RUNS[name], folder, way)
    assert model.optimizer.master_weights == (name == "master_weights")
    assert model.optimizer.idle_rows == ("defer" if name == "defer" else "skip")
    assert_identical(runs.state(model), arrays(folder / "state.npz"))
    # To rounding: machines differ in the dense layers, and deferral in when it catches rows up.
    assert_close(runs.state(runs.train(model, runs.AFTER)), arrays(folder / "resumed.npz"))


@each_way
def test_a_model_with_top_k_loads_whole_and_predicts(way):
    folder = FIXTURES / "top_k"
    model = runs.load(lambda seed: runs.classifier(seed)[1], folder, way)
    assert_identical(runs.state(model), arrays(folder / "state.npz"))
    (scores, classes), expected = model(runs.FEATURES), arrays(folder / "predicted.npz")
    assert_close([scores], expected[:1])
    np.testing.assert_array_equal(classes, expected[1])
