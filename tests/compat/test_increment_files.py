"""The incremental checkpoints of every release open whole, and resume."""

import shutil

import keras
import numpy as np
import pytest

import tf_sparse_opt as tso
from support import FIXTURES, increments, keyed
from support.increments import ROWS, WIDTH, assert_same, state
from support.saved_runs import arrays

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
in_each_format = pytest.mark.parametrize(
    "folder", [FIXTURES.parent / v / "increments" for v in ("v1", "v2")], ids=["v1", "v2"]
)


@in_each_format
def test_a_full_save_and_two_increments_open_whole_and_resume(folder, tmp_path):
    assert len(increments.manifest(folder / "run", 3)["parents"]) == 2
    run = shutil.copytree(folder / "run", tmp_path / "run")
    manager = tso.CheckpointManager(model := increments.of_fixture(), run)
    assert manager.restore() == 3
    assert_same(state(model), arrays(folder / "state.npz"), exact=False)
    assert_same(state(increments.train(model, 3)), arrays(folder / "resumed.npz"), exact=False)

    assert len(increments.manifest(run, manager.save())["parents"]) == 3
    tso.CheckpointManager(resumed := increments.of_fixture(), run).restore()
    assert_same(state(resumed), state(model), exact=False)


def test_a_fit_goes_on_after_a_rollback_to_format_1(tmp_path):
    run = shutil.copytree(FIXTURES / "increments/run", tmp_path / "run")
    manager = tso.CheckpointManager(model := increments.of_fixture(), run)
    manager.restore(), manager.save(), manager.restore(2)
    increments.fit(model, 0, 1, callbacks=[tso.callbacks.IncrementalCheckpoint(manager)])
    assert [save.step for save in manager.saves()] == [3, 6, 9, 9, 7]


@in_each_format
def test_the_saves_are_listed(folder):
    saves = tso.CheckpointManager(increments.of_fixture(), folder / "run").saves()
    assert [(save.number, save.step, save.epoch) for save in saves] == [
        (number, 3 * number, None) for number in (1, 2, 3)
    ]
    about = ("day 1", {"day": 1}, True) if folder.parent.name == "v2" else (None, {}, False)
    assert saves[1][1:4] == about


def changed(name=None, rate=0.01):
    """The fixture's model, with a `Dropout` that changes the order of its variables."""
    ids = keras.Input((), dtype="int64")
    plain = tso.layers.Embedding(ROWS, WIDTH, name=name)(ids)
    by_key = keras.layers.Dropout(0.5)(tso.layers.KeyedEmbedding(1400, keyed.WIDTH)(ids))
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Concatenate()([plain, by_key])))
    model.compile(tso.LossScaleOptimizer(increments.deferring()), "mse")
    model.optimizer.learning_rate = rate
    return model


@in_each_format
def test_layers_are_matched_by_name(folder):
    tso.CheckpointManager(same := increments.of_fixture(), folder / "run").restore()
    tso.CheckpointManager(model := changed(), folder / "run").restore()
    ids = np.arange(40)
    np.testing.assert_array_equal(model(ids), same(ids))
    slots = (
        {w.shape: each.optimizer.get_slot(w, "v").numpy() for w in each.trainable_weights}
        for each in (model, same)
    )
    np.testing.assert_equal(*slots)
    with pytest.raises(ValueError, match="no saved layer 'cities'"):
        tso.CheckpointManager(changed("cities"), folder / "run").restore()


def test_format_1_does_not_tell_whose_learning_rate_is_newer():
    with pytest.warns(UserWarning, match="the save's 0.01, and not 0.5"):
        tso.CheckpointManager(model := changed(rate=0.5), FIXTURES / "increments/run").restore()
    assert float(model.optimizer.learning_rate) == pytest.approx(0.01)
