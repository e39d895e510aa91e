"""A converted table keeps its regularizer, which "skip" confines to the rows of the batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.harness import KERAS_3, assert_close
from support.stock_runs import L2, STOCK, X, Y, make, train

pytestmark = pytest.mark.filterwarnings("ignore:Steps cannot defer", "ignore:`embeddings_reg")


def recompiled(model, _):
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


def cloned(model, folder):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return recompiled(clone, folder)


def loaded(model, folder):
    model.save(folder / "model.keras")
    return recompiled(keras.saving.load_model(folder / "model.keras", compile=False), folder)


each_sequel = pytest.mark.parametrize(
    "sequel", [lambda model, _: model, recompiled, cloned, loaded]
)


@each_sequel
def test_losses_and_steps_are_those_of_stock_keras(sequel, capsys, tmp_path):
    model, twin = (
        make(keras.optimizers.SGD(0.5), embeddings_regularizer=L2(1e-3)) for _ in range(2)
    )
    model = sequel(tso.convert(model), tmp_path)
    assert "whole table" in " ".join(capsys.readouterr().out.split())
    assert_close(*(train(each, range(2)).get_weights() for each in (model, twin)))
    assert_close(*([each.test_on_batch(X, Y)] for each in (model, twin)))


def check_step_with_row_penalty(model, l1, l2, mask_zero=False):
    """For SGD at a rate of 0.5."""
    table, kernel, bias = (w.astype(np.float64) for w in model.get_weights())
    error = table[X].reshape(len(X), -1) @ kernel + bias - Y
    rows = np.unique(X)[mask_zero:]
    loss = np.mean(error**2) + l1 * np.abs(table[rows]).sum() + l2 * np.square(table[rows]).sum()
    slope = np.zeros_like(table)
    np.add.at(slope, X, (2 * error @ kernel.T / len(X)).reshape(*X.shape, -1))
    slope[rows] += l1 * np.sign(table[rows]) + 2 * l2 * table[rows]
    history = model.fit(X, Y, batch_size=len(X), verbose=0).history
    assert_close([history["loss"], model.get_weights()[0]], [[loss], table - 0.5 * slope])


@each_sequel
def test_skip_penalizes_each_row_of_the_batch_once(sequel, tmp_path):
    model = make(
        keras.optimizers.SGD(0.5), embeddings_regularizer=keras.regularizers.L1L2(0.1, 0.2)
    )
    model = sequel(tso.convert(model, "skip"), tmp_path)
    assert tso.audit(model, X, Y) == []
    for _ in range(2):
        check_step_with_row_penalty(model, 0.1, 0.2)


def test_a_row_penalty_under_xla():
    model = tso.convert(make("sgd", embeddings_regularizer=L2(0.2)), "skip")
    model.compile(tso.SGD(0.5), "mse", jit_compile=True)
    check_step_with_row_penalty(model, 0, 0.2)


def test_a_row_penalty_on_two_replicas(mirrored):
    with mirrored.scope():
        model = harness.table_model(KERAS_3, layer=STOCK, embeddings_regularizer=L2(0.2))
        model.compile(keras.optimizers.SGD(0.5), "mse")
    check_step_with_row_penalty(tso.convert(model, "skip"), 0, 0.2)


def test_another_mode_gives_the_regularizer_all_rows_again():
    model, twin = (make("sgd", embeddings_regularizer=L2(0.25)) for _ in range(2))
    tso.convert(tso.convert(model, "skip"), "auto")
    assert_close(*(train(each, range(2)).get_weights() for each in (model, twin)))


@pytest.mark.filterwarnings("ignore:Variable")
@pytest.mark.parametrize("place", ["branch", "function"])
def test_a_lookup_that_is_out_of_reach_keeps_the_whole_penalty(place):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = STOCK(5, 2, embeddings_initializer="ones", embeddings_regularizer=L2(1))
            self.inner = tf.function(lambda ids: self.table(ids))

        def call(self, ids):
            if place == "function":
                return self.inner(ids)
            return tf.cond(ids[0] > 0, lambda: self.table(ids), lambda: self.table(ids + 1))

    model, ids = Model(), np.array([1, 2])
    model.table.build()
    model.built = True
    model.compile(keras.optimizers.SGD(0.25), "mse")
    tso.convert(model, "skip").predict_on_batch(ids)
    assert model.train_on_batch(ids, np.ones((2, 2))) == 10
    assert_close(model.get_weights(), [np.full((5, 2), 0.5)])


def test_the_regularizer_of_a_lora_factor_is_reported(capsys):
    model = make("sgd", embeddings_regularizer=L2(0.25))
    model.layers[0].enable_lora(2)
    tso.convert(model)
    assert "with LoRA it makes every step" in " ".join(capsys.readouterr().out.split())
