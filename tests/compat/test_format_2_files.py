"""Keras 3 files of format 2, which records rules and what a keyed layer's rows mean, resume."""

import keras
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import FIXTURES, saved_runs
from support import format_2_runs as runs
from support.harness import assert_close, assert_identical
from support.saved_runs import arrays

FOLDER = FIXTURES.parent / "v2" / "keras3"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("build", [True, False])
@pytest.mark.parametrize("file", ["model.weights.h5", "checkpoint"])
def test_the_weights_open_whole_under_another_name(file, build):
    model = runs.build(seed=1)
    split = tso.SplitOptimizer(tso.Adam(), keras.optimizers.Adam())
    model.compile(tso.LossScaleOptimizer(split), "mse")
    if build:
        model.optimizer.build(model.trainable_variables)
    if file == "checkpoint":
        tf.train.Checkpoint(model=model).read(str(FOLDER / file)).expect_partial()
    else:
        model.load_weights(FOLDER / file)
    assert_identical(runs.state(model), arrays(FOLDER / "state.npz"))


def test_the_model_opens_whole_and_trains_on_as_it_did():
    model = keras.saving.load_model(FOLDER / "model.keras")
    assert_identical(runs.state(model), arrays(FOLDER / "state.npz"))
    for actual, expected in zip(runs.train(model), arrays(FOLDER / "resumed.npz"), strict=True):
        (assert_close if expected.dtype.kind == "f" else assert_identical)([actual], [expected])


def test_the_file_tells_its_mask():
    layer = tso.layers.KeyedEmbedding(8, 3, min_count=2, name="items")
    model = keras.Sequential([keras.Input((2,), dtype="int64"), layer, keras.layers.Dense(1)])
    with pytest.raises(ValueError, match="mask_key: None, where the saved one has 0"):
        model.load_weights(FOLDER / "model.weights.h5")


def test_a_checkpoint_of_format_1_is_still_consumed():
    model = saved_runs.build()
    model.optimizer.build(model.trainable_variables)
    status = tf.train.Checkpoint(model=model).read(str(FIXTURES / "keras3" / "checkpoint"))
    assert status.assert_consumed() is status
