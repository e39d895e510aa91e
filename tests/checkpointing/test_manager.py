"""Which saves a manager writes and refuses."""

import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.increments import (
    ROWS,
    WIDTH,
    assert_same,
    fit,
    make,
    manifest,
    numbers,
    state,
    train,
)
from tf_sparse_opt.storage import rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Checkpoint = tso.callbacks.IncrementalCheckpoint


def lazy(**arguments):
    return make(tso.LazyAdam(0.05), **arguments)


def is_full(folder, number):
    return not manifest(folder, number)["parents"]


def test_an_empty_folder_has_nothing_to_restore(tmp_path):
    assert tso.CheckpointManager(lazy(), tmp_path / "new").restore() is None
    assert not list(tmp_path.iterdir())


def test_a_full_save_follows_when_the_increments_outgrow_it(tmp_path):
    manager = tso.CheckpointManager(model := make(), tmp_path)
    kinds = []
    for day in range(10):
        model.layers[0].assign_rows(np.arange(ROWS // 4), np.full(WIDTH, day))
        kinds.append(is_full(tmp_path, manager.save()))
    assert kinds == [day % 3 == 0 for day in range(10)]
    assert numbers(tmp_path) == [7, 8, 9, 10]


def test_a_resize_leads_to_a_full_save(tmp_path):
    manager = tso.CheckpointManager(model := train(lazy(), 0), tmp_path)
    manager.save()
    tso.resize(model, {model.layers[0]: ROWS + 5})
    assert [is_full(tmp_path, manager.save()) for _ in range(2)] == [True, False]
    tso.CheckpointManager(larger := lazy(rows=ROWS + 5), tmp_path).restore()
    assert_same(state(larger), state(model))


def test_a_restored_run_goes_on_with_a_larger_table_and_a_loss_scale(tmp_path):
    def keyed(capacity, wrap=lambda inner: inner):
        return make(wrap(tso.Adagrad(0.5)), capacity, table=tso.layers.KeyedEmbedding)

    tso.CheckpointManager(unbroken := train(keyed(30), 0), tmp_path).save()
    with pytest.raises(ValueError, match=r"\[42, 4\].*\[32, 4\].*`tso\.warm_start\(model, "):
        tso.CheckpointManager(keyed(40), tmp_path).restore()
    with pytest.raises(ValueError, match=r"is LossScaleOptimizer with tso.adagrad.*warm_start"):
        tso.CheckpointManager(keyed(30, tso.LossScaleOptimizer), tmp_path).restore()
    tso.CheckpointManager(model := keyed(30), tmp_path).restore()
    tso.resize(model, {model.layers[0]: 40})
    model.compile(tso.LossScaleOptimizer(model.optimizer), "mse")
    fit(model, 0, callbacks=[Checkpoint(tmp_path)])
    tso.CheckpointManager(resumed := keyed(40, tso.LossScaleOptimizer), tmp_path).restore()
    assert_same(resumed.layers[0].items(), train(unbroken, 0).layers[0].items(), exact=False)


def test_a_run_can_go_on_from_an_earlier_save(tmp_path):
    manager = tso.CheckpointManager(model := lazy(), tmp_path)
    for day in range(3):
        train(model, day), manager.save()
    assert manager.restore(2) == 2
    train(model, 5)
    assert [number for number, _ in manifest(tmp_path, manager.save())["parents"]] == [1, 2]
    assert_same(state(model), state(train(train(train(lazy(), 0), 1), 5)))
    tso.CheckpointManager(resumed := lazy(seed=1), tmp_path).restore()
    assert_same(state(resumed), state(model))


OTHERS = {
    r"shape \[1201, 4\], and the saved one .*\[1200, 4\]": lambda: lazy(rows=ROWS + 1),
    "another mask_zero: True": lambda: lazy(mask_zero=True),
    "is float64": lambda: lazy(dtype="float64"),
    "no saved layer .keyed_embedding": lambda: lazy(table=tso.layers.KeyedEmbedding),
    "optimizer is tso.adam, and this one is tso.adamax": lambda: make(tso.Adamax()),
    "this one is keras.optimizers.Adam": lambda: make(keras.optimizers.Adam()),
    "keeps .* and this one .*average": lambda: make(tso.LazyAdam(use_ema=True)),
}


@pytest.mark.parametrize("message", OTHERS)
def test_another_run_s_save_changes_nothing(tmp_path, message):
    tso.CheckpointManager(train(lazy(seed=5), 0), tmp_path).save()
    other = OTHERS[message]()
    other.optimizer.build(other.trainable_variables)
    before = state(other)
    with pytest.raises(ValueError, match=message):
        tso.CheckpointManager(other, tmp_path).restore()
    assert_same(state(other), before)


def test_weights_move_between_runs_with_and_without_an_optimizer(tmp_path):
    tso.CheckpointManager(model := train(lazy(), 0), tmp_path).save()
    manager = tso.CheckpointManager(bare := make(seed=1), tmp_path)
    manager.restore(), manager.save()
    with pytest.warns(UserWarning, match="holds no optimizer"):
        tso.CheckpointManager(last := lazy(seed=2), tmp_path).restore()
    for each in (bare, last):
        assert_same(each.get_weights(), model.get_weights())


def test_an_optimizer_keeps_its_own_choice_of_variables(tmp_path):
    model, extra, optimizer = make(), keras.Variable([1.0]), tso.Adam()
    optimizer.apply([tf.ones([1])] * 2, [model.weights[-1], extra])
    tso.CheckpointManager(model, tmp_path, optimizer=optimizer).save()
    other, its_extra, its_optimizer = make(), keras.Variable([5.0]), tso.Adam()
    manager = tso.CheckpointManager(other, tmp_path, optimizer=its_optimizer)
    with pytest.raises(ValueError, match="outside the model"):
        manager.restore()
    its_optimizer.build([other.weights[-1], its_extra])
    manager.restore()
    assert_same(
        [v.numpy() for v in (its_extra, *its_optimizer.variables)],
        [v.numpy() for v in (extra, *optimizer.variables)],
    )


def test_any_file_system_of_gfile_serves():
    folder = "ram://test_manager/run"
    manager = tso.CheckpointManager(model := lazy(), folder)
    for day in range(2):
        train(model, day), manager.save()
    tso.CheckpointManager(resumed := lazy(seed=1), folder).restore()
    assert_same(state(resumed), state(model))


def test_no_copy_of_the_table_passes_through_python(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 2**14)
    model = keras.Sequential([keras.Input((), dtype="int64"), tso.layers.Embedding(2**15, 256)])
    manager = tso.CheckpointManager(model, tmp_path)
    tracemalloc.start()
    manager.save(), manager.restore()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25 / 3


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda f: tso.CheckpointManager("model", f), "must be a Keras 3 model"),
        (lambda f: tso.CheckpointManager(make(), None), "must be a path"),
        (lambda f: tso.CheckpointManager(make(), ""), "is empty"),
        (lambda f: tso.CheckpointManager(make(), __file__), "is a file"),
        (lambda f: tso.CheckpointManager(make(), f, 0), "max_to_keep"),
        (lambda f: tso.CheckpointManager(make(), f, optimizer="adam"), "Keras 3 optimizer"),
        (lambda f: tso.CheckpointManager(make(), f).restore(3), "has no save 3"),
        (lambda f: tso.CheckpointManager(keras.Sequential(), f).save(), "not built"),
        (lambda f: tf.function(tso.CheckpointManager(make(), f).save)(), "inside `tf.function`"),
        (lambda f: Checkpoint(f, "batch"), "save_freq"),
        (lambda f: Checkpoint(f, 0), "save_freq"),
        (lambda f: Checkpoint(f, label=3), "`label` must be a string"),
        (lambda f: Checkpoint(f, initial_batch=-1), "initial_batch"),
        (lambda f: Checkpoint(tso.CheckpointManager(make(), f), max_to_keep=3), "its own"),
        (lambda f: tso.CheckpointManager(make(), f).save(label=3), "`label` must be a string"),
        (lambda f: tso.CheckpointManager(make(), f).save(metadata=[1]), "must be a dict"),
        (lambda f: tso.CheckpointManager(make(), f).save(metadata={"a": f}), "what JSON can"),
        (lambda f: tso.CheckpointManager(make(), f).save(pin="yes"), "True or False"),
        (lambda f: tso.CheckpointManager(make(), f).restore("x"), "no save with the label 'x'"),
    ],
)
def test_bad_input_is_named(tmp_path, action, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        action(tmp_path)


def test_preprocessing_layers_are_restored_or_checked(tmp_path):
    def words(vocabulary):
        layers = keras.layers.StringLookup(vocabulary=vocabulary), tso.layers.Embedding(3, 2)
        scale = keras.layers.Normalization()
        return keras.Sequential([keras.Input((), dtype="string"), *layers, scale])

    model, inputs = words(["a", "b"]), tf.constant(["a", "b"])
    model.layers[-1].adapt(np.arange(6.0).reshape(3, 2))
    tso.CheckpointManager(model, tmp_path).save()
    tso.CheckpointManager(resumed := words(["a", "b"]), tmp_path).restore()
    np.testing.assert_array_equal(resumed(inputs), model(inputs))
    with pytest.raises(ValueError, match="another vocabulary"):
        tso.CheckpointManager(words(["b", "a"]), tmp_path).restore()
