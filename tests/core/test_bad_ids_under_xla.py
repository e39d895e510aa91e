"""XLA cannot raise, so a step keeps its first bad id, and a later call raises for it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness
from support.harness import KERAS_3, Run, sparse
from tf_sparse_opt.checks import MASKED, first_bad
from tf_sparse_opt.storage import bad_ids

under_xla = pytest.mark.parametrize("path", [p for p in harness.PATHS if p.name == "xla"], ids=str)
IDS, TARGETS = harness.table_data(12)


def raises(message):
    return pytest.raises(tf.errors.InvalidArgumentError, match=message)


def with_bad(bad_id, example):
    ids = IDS.copy()
    ids[example, 1] = bad_id
    return ids


compiled_first_bad = tf.function(lambda ids: first_bad(ids[ids != 7], 5), jit_compile=True)


@given(st.lists(st.sampled_from([0, 4, 7, MASKED, 5, -1, 2**40, -(2**63)]), min_size=6, max_size=6))
def test_the_first_bad_id_of_a_length_that_depends_on_values(ids):
    bad = (each for each in ids if each not in (0, 4, 7, MASKED))
    assert compiled_first_bad(tf.constant(ids, tf.int64)) == next(bad, MASKED)


@under_xla
def test_a_loop_raises_for_the_first_and_waits_once_in_16_calls(front, path, monkeypatch):
    looks, read = [], bad_ids.read
    monkeypatch.setattr(bad_ids, "read", lambda v: looks.append(tf.executing_eagerly()) or read(v))
    run = Run(front, path, "SGD", [np.ones((3, 2))] * 2)
    good, bad, later = (sparse(np.ones((3, 2)), [0, *ids]) for ids in ([0, 1], [-4, 9], [1, 3]))
    run.step(good, bad).step(later, later)
    for _ in range(14):
        run.step(good, good)
    assert sum(looks) == 1
    with raises(r"Index -4 is out of range for variable `w1`, which has 3 rows"):
        run.step(good, good)
    for _ in range(16):  # It is reported once, and the run can go on.
        run.step(good, good)
    assert sum(looks) == 3
    harness.assert_close(
        run.weights, [1 - 30 * harness.RATE * np.array([[2, 2], [1, 1], [0, 0]])] * 2
    )


OPTIMIZERS = {
    "plain": tso.Adam,
    "scaled": lambda: tso.LossScaleOptimizer(tso.Adam()),
    "scaled_stock": lambda: tso.LossScaleOptimizer(keras.optimizers.SGD()),
    "split": lambda: tso.SplitOptimizer(tso.Adam(), keras.optimizers.SGD()),
}


@under_xla
@pytest.mark.parametrize(
    "optimizer, kind, trainable",
    [
        ("plain", "EmbeddingBag", True),
        ("plain", "Embedding", False),
        ("scaled", "Embedding", True),
        ("scaled_stock", "EmbeddingBag", False),
        ("split", "Embedding", True),
    ],
)
def test_fit_raises_when_it_ends(path, optimizer, kind, trainable):
    with harness.fitting_on(path.device):
        layer = getattr(tso.layers, kind)
        model = harness.table_model(KERAS_3, layer=layer, trainable=trainable, name="items")
        model.compile(OPTIMIZERS[optimizer](), "mse", jit_compile=True)
        with raises(r"Index 50 is out of range for variable `.*items/embeddings`, which has 50"):
            model.fit(with_bad(50, 11), TARGETS, batch_size=4, verbose=0)
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
        assert np.isfinite(model.fit(IDS, TARGETS, batch_size=4, verbose=0).history["loss"][0])


@under_xla
def test_validation_and_predict_raise_too(path):
    with harness.fitting_on(path.device):
        model = harness.table_model(KERAS_3)
        model.compile(tso.SGD(), "mse", jit_compile=True)
        with raises("Index 77 "):
            model.fit(IDS, TARGETS, validation_data=(with_bad(77, 3), TARGETS), verbose=0)
        with raises("Index -1 "):
            model.predict(np.concatenate([with_bad(-1, 0), IDS]), batch_size=1, verbose=0)


def test_an_id_from_predict_is_raised_before_any_more_training():
    model = harness.table_model(KERAS_3)
    model.compile(tso.SGD(), "mse", jit_compile=True)
    model.fit(IDS, TARGETS, verbose=0)
    assert np.isnan(model.predict(with_bad(50, 0), verbose=0)[0])
    with raises("Index 50 .*`predict`"):
        model.fit(IDS, TARGETS, epochs=3, verbose=0)
    assert int(model.optimizer.iterations) == 1
    model.fit(IDS, TARGETS, epochs=3, verbose=0)
    assert int(model.optimizer.iterations) == 4


def test_a_stock_optimizer_is_stopped_too(front):
    model = harness.table_model(front)
    model.compile(front.stock.SGD(), "mse", jit_compile=True)
    with raises("Index 50 "):
        model.fit(with_bad(50, 0), TARGETS, batch_size=1, epochs=2, shuffle=False, verbose=0)


def test_several_steps_in_one_call():
    model = harness.table_model(KERAS_3)
    model.compile(tso.SGD(), "mse", jit_compile=True, steps_per_execution=2)
    with raises("Index 50 "):
        model.fit(with_bad(50, 0), TARGETS, batch_size=4, epochs=20, verbose=0)
    assert int(model.optimizer.iterations) <= 2 * 16


def test_a_label():
    features, labels = keras.Input((3,)), keras.Input((), dtype="int64")
    model = keras.Model([features, labels], tso.layers.PartialFC(9, name="fc")(features, labels))
    model.compile(tso.SGD(), jit_compile=True)
    with raises("Label 9 is out of range for layer `fc`, with 9 classes"):
        model.fit([np.ones((2, 3)), np.array([1, 9])], verbose=0)


def test_a_function_that_may_be_exported_only_gives_nan():
    table = tf.Variable(tf.ones([3, 2]))
    serve = tf.function(lambda ids: tso.gather(table, ids), jit_compile=True)
    for _ in range(18):
        assert np.isnan(serve(tf.constant([3, 2]))).tolist() == [[True, True], [False, False]]
