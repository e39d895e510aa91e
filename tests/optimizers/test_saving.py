"""Saving and resuming with Keras 3."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, saved_runs
from support.harness import KERAS_3, assert_close, assert_identical
from support.processes import python
from support.saved_runs import arrays
from support.weight_files import loaded, read, train, trained, write
from tf_sparse_opt.keras3 import weight_files

strict = pytest.mark.filterwarnings("error:.*optimizer")


def stop_after_one_epoch(model, folder):
    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            saved_runs.save_all(self.model, folder)
            raise InterruptedError

    callbacks = [
        keras.callbacks.ModelCheckpoint(str(folder / "callback_{epoch}.keras")),
        keras.callbacks.BackupAndRestore(folder / "backup"),
        Stop(),
    ]
    with pytest.raises(InterruptedError):
        saved_runs.fit(model, callbacks=callbacks)


@pytest.mark.slow
def test_resuming_in_a_new_process_equals_an_unbroken_run(tmp_path):
    expected = saved_runs.fit(saved_runs.build())
    stop_after_one_epoch(saved_runs.build(), tmp_path)
    python("-m", "support.saved_runs", tmp_path)
    for name in [*saved_runs.LOADERS, "callback", "backup"]:
        assert_identical(arrays(tmp_path / f"{name}.npz"), expected)


@strict
@pytest.mark.parametrize("saved_on, loaded_on", [(1, 2), (2, 1)])
def test_state_moves_between_one_replica_and_two(mirrored, saved_on, loaded_on, tmp_path):
    def make(replicas, seed):
        with (mirrored if replicas == 2 else tf.distribute.get_strategy()).scope():
            model = harness.table_model(KERAS_3, seed=seed)
            model.compile(tso.LossScaleOptimizer(tso.Adam(0.1), 64.0), "mse")
        return model

    def fit(model):
        model.fit(*harness.table_data(), shuffle=False, verbose=0)
        return saved_runs.state(model)

    first, second = make(saved_on, 0), make(loaded_on, 1)
    fit(first)
    first.save_weights(tmp_path / "model.weights.h5")
    second.load_weights(tmp_path / "model.weights.h5")
    assert_close(fit(second), fit(first))


@strict
@pytest.mark.parametrize(
    "name, arguments", [case for case in harness.CASES if hasattr(keras.optimizers, case[0])]
)
def test_a_run_of_stock_keras_resumes(name, arguments, tmp_path):
    stock = keras.optimizers.LossScaleOptimizer(
        getattr(keras.optimizers, name)(0.1, **arguments), 8.0
    )
    model = trained(stock, keras.layers.Embedding)
    model.save_weights(tmp_path / "model.weights.h5")
    ours = tso.LossScaleOptimizer(getattr(tso, name)(0.1, **arguments))
    resumed = loaded(ours, tmp_path / "model.weights.h5")
    assert float(ours.dynamic_scale) == 8
    assert_close(train(resumed).get_weights(), train(model).get_weights())


each_file = pytest.mark.parametrize("file", ["model.weights.h5", "model.keras", "checkpoint"])


@strict
@each_file
@pytest.mark.parametrize("build", [True, False])
@pytest.mark.parametrize(
    "name, options",
    [
        ("Nadam", {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "gradient_accumulation_steps": 2}),
    ],
)
def test_a_stock_run_with_options_resumes_from_any_file(name, options, build, file, tmp_path):
    model = trained(getattr(keras.optimizers, name)(0.1, **options), keras.layers.Embedding)
    write(model, tmp_path / file)
    resumed = read(getattr(tso, name)(0.1, **options), tmp_path / file, build)
    assert_close(*(train(train(each)).get_weights() for each in (resumed, model)))


@strict
def test_the_16_bit_slots_of_a_large_stock_table_resume(tmp_path):
    arguments = {"rows": 2**18 + 1, "dtype": "bfloat16"}
    model = harness.table_model(KERAS_3, layer=keras.layers.Embedding, **arguments)
    model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
    write(train(model), path := tmp_path / "model.weights.h5")
    resumed = read(tso.Adam(0.1), path, False, **arguments)
    resumed.optimizer.build(resumed.trainable_variables)
    states = ([v.numpy().astype("f") for v in m.optimizer.variables] for m in (resumed, model))
    assert_identical(*states)


@each_file
@pytest.mark.parametrize("module", [keras.optimizers, tso], ids=["stock", "ours"])
def test_another_rules_slots_of_the_same_shapes_are_not_used(module, file, tmp_path):
    write(trained(module.Adamax(0.1), keras.layers.Embedding), tmp_path / file)
    with pytest.warns(UserWarning, match="another rule"):
        optimizer = read(tso.Adam(0.1), tmp_path / file, True).optimizer
    assert not any(v.numpy().any() for v in optimizer.variables if v.name != "learning_rate")


@strict
@each_file
@pytest.mark.parametrize("first", ["model.weights.h5", "checkpoint"])
def test_state_that_is_waiting_for_a_build_survives_another_save(first, file, tmp_path):
    write(model := trained(tso.Adam(0.1)), tmp_path / first)
    write(read(tso.Adam(0.1), tmp_path / first, False), tmp_path / file)
    resumed = read(tso.Adam(0.1), tmp_path / file, True)
    assert_identical(train(resumed).get_weights(), train(model).get_weights())


@pytest.mark.parametrize("build", [True, False])
def test_a_checkpoints_assertions_hold(build, tmp_path):
    write(trained(tso.Adam(0.1)), tmp_path / "checkpoint")
    model = harness.table_model(KERAS_3)
    model.compile(tso.Adam(), "mse")
    if build:
        model.optimizer.build(model.trainable_variables)
    status = tf.train.Checkpoint(model=model).read(str(tmp_path / "checkpoint"))
    assert status.assert_existing_objects_matched() is status
    model.optimizer.build(model.trainable_variables)
    assert status.assert_consumed() is status


@pytest.mark.parametrize("other", [tso.Ftrl, tso.SGD, lambda: tso.Adam(amsgrad=True)])
@pytest.mark.parametrize("build", [True, False])
def test_state_that_does_not_fit_warns_and_is_not_used(other, build, tmp_path):
    model = trained(tso.Adam(0.5))
    model.save_weights(tmp_path / "model.weights.h5")
    optimizer = other()
    rate = float(optimizer.learning_rate)
    with pytest.warns(
        UserWarning, match="was not loaded: the saved optimizer (is|keeps) .*(tso.adam|'v')"
    ):
        copy = loaded(optimizer, tmp_path / "model.weights.h5", build)
        optimizer.build(copy.trainable_variables)
    assert_identical(copy.get_weights(), model.get_weights())
    assert (int(optimizer.iterations), float(optimizer.learning_rate)) == (0, rate)


@strict
@pytest.mark.parametrize("build", [True, False])
def test_loss_scaling_can_be_added_on_resuming(build, tmp_path):
    model = trained(tso.Adam(0.1))
    model.save_weights(tmp_path / "model.weights.h5")
    copy = loaded(tso.LossScaleOptimizer(tso.Adam(0.1)), tmp_path / "model.weights.h5", build)
    assert_close(train(copy).get_weights(), train(model).get_weights())


def split(dense):
    return tso.SplitOptimizer(tso.Adam(0.1, idle_rows="defer"), dense.Adam(0.1))


WRAPPED = {
    "plain": lambda: tso.AdamW(0.1, idle_rows="defer"),
    "scaled": lambda: tso.LossScaleOptimizer(tso.Adam(0.1), 4.0, 1),
    "in_the_stock_scaler": lambda: keras.optimizers.LossScaleOptimizer(tso.Adam(0.1), 4.0, 1),
    "split": lambda: split(keras.optimizers),
    "scaled_split": lambda: tso.LossScaleOptimizer(split(tso), 4.0, 1),
}


@pytest.mark.filterwarnings("error:The saved state", "ignore:Skipping variable loading")
@pytest.mark.parametrize(
    "kind, stage",
    [
        (kind, stage)
        for kind in WRAPPED
        for stage in ("new", "built", "trained", "waiting")
        if (kind, stage) != ("in_the_stock_scaler", "waiting")  # That one cannot wait.
    ],
)
def test_weights_without_an_optimizer_leave_its_state_alone(kind, stage, tmp_path):
    source = harness.table_model(KERAS_3, seed=7)
    write(source, path := tmp_path / "bare.weights.h5")

    def prepared():
        model = harness.table_model(KERAS_3)
        model.compile(WRAPPED[kind](), "mse", run_eagerly=True)
        if stage == "built":
            model.optimizer.build(model.trainable_variables)
        elif stage != "new":
            train(model).train_on_batch(np.int32([[0, 1]]), np.ones(1))  # Other rows are idle.
        if stage == "waiting":
            write(model, tmp_path / "run.weights.h5")
            return read(WRAPPED[kind](), tmp_path / "run.weights.h5", False)
        return model

    model, twin, has_stepped = prepared(), prepared(), stage in ("trained", "waiting")
    with pytest.warns(match="the file holds none") if has_stepped else contextlib.nullcontext():
        model.load_weights(path)
    twin.set_weights(source.get_weights())
    assert_identical(model.get_weights(), source.get_weights())
    assert_identical(*(saved_runs.state(train(each)) for each in (model, twin)))


def test_a_stock_file_without_a_loss_scaler_gives_its_weights_to_a_model_with_one(tmp_path):
    write(model := trained(keras.optimizers.Adam()), path := tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match="was not loaded"):
        copy = loaded(tso.LossScaleOptimizer(tso.Adam()), path)
    assert_identical(copy.get_weights(), model.get_weights())


def test_taking_loss_scaling_away_names_the_wrapper(tmp_path):
    trained(tso.LossScaleOptimizer(tso.Adam())).save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match="inside a LossScaleOptimizer"):
        loaded(tso.Adam(), tmp_path / "model.weights.h5")


@strict
def test_a_model_saved_before_its_first_step(tmp_path):
    model = harness.table_model(KERAS_3)
    model.compile(tso.LossScaleOptimizer(tso.Adam(0.1)), "mse", run_eagerly=True)
    model.save(tmp_path / "model.keras")
    copy = keras.saving.load_model(tmp_path / "model.keras")
    assert_identical(train(copy).get_weights(), train(model).get_weights())


def test_a_file_from_a_later_release_is_refused(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(weight_files, "FORMAT_VERSION", 3)
        trained(tso.Adam()).save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match="Upgrade tf_sparse_opt"):
        loaded(tso.Adam(), tmp_path / "model.weights.h5")
