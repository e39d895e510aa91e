"""Saving and resuming a `SplitOptimizer`."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, saved_runs, split_runs
from support.harness import assert_identical
from support.saved_runs import state

pytestmark = pytest.mark.filterwarnings("error:.*[oO]ptimizer")


def compiled(optimizer, built=True):
    model = split_runs.two_tables()
    model.compile(optimizer, "mse", run_eagerly=True)
    if built:
        optimizer.build(model.trainable_variables)
    return model


def stepped(model):
    model.train_on_batch(*harness.table_data(8, among=12))
    return model


def split(*select, dense=keras.optimizers.Adam):
    return tso.SplitOptimizer(tso.Adam(0.1), dense(0.01), list(select) or None)


@pytest.mark.slow
@pytest.mark.parametrize("stock, scaled", [(True, False), (False, True)])
def test_resuming_equals_an_unbroken_run(stock, scaled, tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            saved_runs.save_all(self.model, tmp_path)
            raise InterruptedError

    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path / "backup")

    kind = {"stock": stock, "scaled": scaled}
    model = split_runs.build(**kind)
    with pytest.raises(InterruptedError):
        split_runs.fit(model, callbacks=[backup(), Stop()])
    expected = split_runs.fit(model, initial_epoch=1)
    for loader in split_runs.LOADERS:
        resumed = split_runs.fit(split_runs.load(loader, tmp_path, **kind), initial_epoch=1)
        assert_identical(resumed, expected)
    fresh = split_runs.build(seed=1, **kind)
    assert_identical(split_runs.fit(fresh, callbacks=[backup()]), expected)


def test_a_reloaded_model_splits_alike_though_its_paths_differ(tmp_path):
    table = tso.layers.Embedding(12, 3, name="table")
    table.build()
    model = keras.Sequential([table, keras.layers.Flatten(), keras.layers.Dense(1)], name="outer")
    model(np.zeros((1, 2), np.int32))
    model.compile(split(f"^{table.embeddings.path}$"), "mse", run_eagerly=True)
    stepped(model).save(tmp_path / "model.keras")
    copy = keras.saving.load_model(tmp_path / "model.keras")
    assert copy.weights[0].path != model.weights[0].path
    assert copy.optimizer._part_for(copy.weights[0]) is copy.optimizer.tables
    assert_identical(state(stepped(copy)), state(stepped(model)))


@pytest.mark.parametrize("built", [True, False])
def test_state_of_another_split_is_not_used(built, tmp_path):
    saved_runs.save_all(stepped(compiled(split("users"))), tmp_path)
    model, fresh = compiled(split("items"), built), compiled(split("items"))
    with pytest.warns(UserWarning, match=r"not loaded: in `tables`.* \[0\], and this one \[1\]"):
        model.load_weights(tmp_path / "model.weights.h5")
        model.optimizer.build(model.trainable_variables)
    assert_identical(state(model)[4:], state(fresh)[4:])

    model = compiled(split("items"), built)
    with pytest.raises(ValueError, match="split the model in another way"):
        tf.train.Checkpoint(model=model).read(str(tmp_path / "checkpoint")).expect_partial()
        model.optimizer.build(model.trainable_variables)


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize(
    "saved, loading, cause",
    [
        (split, tso.Adam, "SplitOptimizer"),
        (tso.Adam, split, "SplitOptimizer"),
        (lambda: tso.LossScaleOptimizer(split()), split, "inside a LossScaleOptimizer"),
        (split, lambda: split(dense=keras.optimizers.Adamax), "Adamax"),
    ],
)
def test_state_of_another_optimizer_warns(saved, loading, cause, built, tmp_path):
    stepped(compiled(saved())).save_weights(tmp_path / "model.weights.h5")
    model = compiled(loading(), built)
    with pytest.warns(UserWarning, match=f"not loaded: .*{cause}"):
        model.load_weights(tmp_path / "model.weights.h5")
        model.optimizer.build(model.trainable_variables)
    assert int(getattr(model.optimizer, "dense", model.optimizer).iterations) == 0


@pytest.mark.parametrize("built", [True, False])
def test_waiting_state_is_saved_again_and_loss_scaling_can_be_added(built, tmp_path):
    model, path = stepped(compiled(split())), tmp_path / "model.weights.h5"
    model.save_weights(path)
    between = compiled(split(), built=False)
    between.load_weights(path)
    between.save_weights(path)
    copy = compiled(tso.LossScaleOptimizer(split(), 4.0), built)
    copy.load_weights(path)
    assert_identical(stepped(copy).get_weights(), stepped(model).get_weights())


def test_a_model_saved_before_its_first_step(tmp_path):
    model = compiled(split(), built=False)
    model.save(tmp_path / "model.keras")
    copy = keras.saving.load_model(tmp_path / "model.keras")
    assert_identical(state(stepped(copy)), state(stepped(model)))


def test_a_checkpoint_is_consumed_and_a_saved_model_opens(tmp_path):
    model, copy = stepped(compiled(split())), compiled(split())
    tf.train.Checkpoint(optimizer=model.optimizer).write(str(tmp_path / "checkpoint"))
    status = tf.train.Checkpoint(optimizer=copy.optimizer).read(str(tmp_path / "checkpoint"))
    status.assert_consumed()
    assert_identical(state(copy), state(model))
    tf.saved_model.save(model, str(tmp_path / "saved"))
    assert int(tf.saved_model.load(str(tmp_path / "saved")).optimizer._iterations) == 1


def test_the_config_round_trips_at_a_rate_of_zero():
    parts = tso.SGD(0.5, momentum=0.5), keras.optimizers.Adam(0.125)
    optimizer = tso.SplitOptimizer(*parts, ("a", "b$"), loss_scale_factor=4, name="mine")
    optimizer.learning_rate = 0
    config = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    copy = keras.optimizers.deserialize(config)
    assert copy.get_config() == optimizer.get_config()
    copy.learning_rate = 0.25
    assert float(copy.tables.learning_rate) == 1


def test_a_config_with_other_patterns_splits_afresh():
    model = compiled(split("users"))
    copy = tso.SplitOptimizer.from_config(model.optimizer.get_config() | {"select": ["items"]})
    copy.build(model.trainable_variables)
    assert [copy._part_for(w) for w in model.weights[:2]] == [copy.dense, copy.tables]


def test_set_weights():
    model, copy = stepped(compiled(split())), compiled(split())
    weights = [variable.numpy() for variable in model.optimizer.variables]
    with pytest.raises(ValueError, match="Expected weights of shapes"):
        copy.optimizer.set_weights(weights[1:])
    copy.optimizer.set_weights(weights)
    assert_identical(state(copy)[4:], weights)
