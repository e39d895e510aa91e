"""The row that all keys without one share starts from the initializer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import keyed, placed
from support.harness import assert_identical
from support.keyed import ints, layer_of
from tf_sparse_opt.storage import rows


def model_of(capacity=9, **arguments):
    layer = layer_of(capacity, name="table", **arguments)
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


def unknown_row(model):
    return model(ints([77])).numpy()[0]


def test_it_is_drawn_from_the_initializer_and_the_other_rows_are_zero():
    layer = tso.layers.KeyedEmbedding(9, 4096, keras.initializers.RandomNormal(3, 2), seed=0)
    layer.build()
    padding, unknown, *vacant = layer.embeddings.numpy()
    assert not padding.any() and not np.any(vacant)
    np.testing.assert_allclose([unknown.mean(), unknown.std()], [3, 2], atol=0.1)


def test_it_depends_on_the_seed_and_is_no_common_keys_row():
    drawn = [unknown_row(model_of(seed=seed)) for seed in (5, 6, None, None)]
    assert len({row.tobytes() for row in (*drawn, *keyed.first_rows())}) == 4 + len(keyed.KEYS)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("count, placement", [(2, "replicated"), (3, "sharded"), (2, "host")])
def test_it_is_the_same_in_each_placement(count, placement, is_large, monkeypatch):
    expected = keyed.unknown_row()
    if is_large:
        monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 8)
    with (strategy := placed.strategy_of(count)).scope():
        model = model_of(20, placement=placement)
    found = strategy.experimental_local_results(strategy.run(lambda: model(ints([77]))[0]))
    assert_identical(found, [expected] * count)


@pytest.mark.parametrize("count", [1, 2])
def test_a_layer_that_is_built_in_a_traced_function_has_it(count):
    with (strategy := placed.strategy_of(count)).scope():
        layer = layer_of(9)
    found = tf.function(lambda: strategy.run(lambda: layer(ints([77]))[0]))()
    assert_identical(strategy.experimental_local_results(found), [keyed.unknown_row()] * count)


def test_a_layer_that_is_built_in_a_symbolic_call_has_it():
    class Outer(keras.Layer):
        def __init__(self):
            super().__init__()
            self.table = layer_of(9)

        def call(self, keys):
            return self.table(keys)

    model = keras.Sequential([keras.Input((), dtype="int64"), Outer()])
    assert_identical([unknown_row(model)], [keyed.unknown_row()])


def test_it_survives_a_resize_a_warm_start_and_each_file(tmp_path):
    model, expected = model_of(), keyed.unknown_row()
    tso.resize(model, {"table": 5})
    model.save(tmp_path / "m.keras")
    tf.train.Checkpoint(table=model.layers[0]).write(str(tmp_path / "checkpoint"))
    started, not_built = model_of(20, seed=6), layer_of(5, seed=6)
    tso.warm_start(started, tmp_path / "m.keras")
    tf.train.Checkpoint(table=not_built).read(str(tmp_path / "checkpoint"))
    for each in (model, started, not_built, keras.saving.load_model(tmp_path / "m.keras")):
        assert_identical([unknown_row(each)], [expected])


def test_a_saved_row_of_zeros_stays_so(tmp_path):
    model = model_of()
    model.layers[0].embeddings.assign(np.zeros((11, keyed.WIDTH), "f4"))
    model.save(tmp_path / "m.keras")
    assert not unknown_row(keras.saving.load_model(tmp_path / "m.keras")).any()


def test_from_a_lookup_without_an_out_of_vocabulary_row_it_is_drawn():
    lookup = keras.layers.IntegerLookup(vocabulary=[4, 5], num_oov_indices=0)
    (embedding := keras.layers.Embedding(2, 1)).build()
    layer = tso.layers.KeyedEmbedding.from_lookup(lookup, embedding, embeddings_initializer="ones")
    assert unknown_row(layer).tolist() == [1]


def test_it_learns_in_a_tower_that_normalizes_its_output():
    """At a row of zeros the gradient is so large that Adagrad would never move that row again."""
    layer = tso.layers.KeyedEmbedding(9, 2, min_count=2, seed=0)
    tower = keras.Sequential(
        [keras.Input((), dtype="int64"), layer, keras.layers.UnitNormalization()]
    )
    tower.compile(tso.Adagrad(0.05), "mse")
    targets = np.array([[1.0, 0.0]] + [[0.0, 1.0]] * 99)
    tower.fit(np.arange(100), targets, batch_size=1, shuffle=False, verbose=0)
    assert unknown_row(tower)[1] > 0.9
