"""After a restore, a learning rate is the save's unless the program has changed it since."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.increments import make

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
with_each_kind = pytest.mark.parametrize(
    "kind",
    [
        tso.Adagrad,
        keras.optimizers.Adagrad,
        lambda rate: tso.LossScaleOptimizer(tso.SGD(rate)),
        lambda rate: tso.SplitOptimizer(tso.SGD(0.5), keras.optimizers.SGD(rate)),
    ],
    ids=["ours", "stock", "scaled", "split"],
)


def step(model):
    model.optimizer.apply(
        [tf.ones(w.shape) for w in model.trainable_weights], model.trainable_weights
    )
    return model


def day(folder, optimizer, lowered_to=None):
    """Returns the rate that it starts with. `lowered_to` stands for a callback's work."""
    manager = tso.CheckpointManager(model := make(optimizer, rows=8), folder)
    manager.restore()
    rate = float(optimizer.learning_rate)
    step(model)
    if lowered_to:
        optimizer.learning_rate = lowered_to
    manager.save()
    return pytest.approx(rate)


@with_each_kind
def test_a_lowered_rate_stays_until_the_program_gives_another(tmp_path, kind):
    days = [(0.1, 0.05), (0.1, None), (0.01, 0.002), (0.01, None), (0.1, None)]
    rates = [day(tmp_path, kind(given), lowered) for given, lowered in days]
    assert rates == [0.1, 0.05, 0.01, 0.002, 0.1]


def test_the_first_rate_is_known_to_a_manager_that_is_made_after_training(tmp_path):
    model = step(make(tso.Adagrad(0.1), rows=8))
    model.optimizer.learning_rate = 0.05
    tso.CheckpointManager(model, tmp_path).save()
    assert [day(tmp_path, tso.Adagrad(rate)) for rate in (0.1, 0.3)] == [0.05, 0.3]


@with_each_kind
def test_a_rollback_takes_back_a_saved_rate_and_not_one_that_was_set_since(tmp_path, kind):
    manager = tso.CheckpointManager(model := make(kind(0.1), rows=8), tmp_path)
    step(model), manager.save()
    model.optimizer.learning_rate = 0.05
    manager.save(), manager.restore(1)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.1)
    model.optimizer.learning_rate = 0.001
    manager.restore(2)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.001)


@pytest.mark.parametrize("kind", [tso.Adagrad, keras.optimizers.Adagrad])
def test_a_schedule_may_come_and_go(tmp_path, kind):
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    assert [day(tmp_path, kind(rate)) for rate in (0.1, schedule, 0.3)] == [0.1, 0.5, 0.3]
    tso.CheckpointManager(model := make(kind(0.3), rows=8), tmp_path).restore()
    np.testing.assert_allclose(model.optimizer.variables[-1], 3.1)


@pytest.mark.parametrize("kind", [tso.Adagrad, keras.optimizers.Adagrad])
def test_the_rate_of_a_loaded_model_is_not_a_new_one(tmp_path, kind):
    model = step(make(kind(0.05), rows=8))
    model.save(tmp_path / "model.keras")
    day(tmp_path / "run", kind(0.1), lowered_to=0.02)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    manager = tso.CheckpointManager(loaded, tmp_path / "run")
    manager.restore(), manager.save()
    assert day(tmp_path / "run", kind(0.1)) == 0.02
