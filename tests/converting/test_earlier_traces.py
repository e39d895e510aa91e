"""A function that was traced with a stock layer gives current rows after `convert`, or raises."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.gpu_kernels import soft_placement
from support.namesakes import LARGE, has_pending_steps, steps, summing
from tf_sparse_opt.converting import converter

IDS = tf.range(40)


def stock_model(rows, kind=keras.optimizers.Adam):
    model = harness.table_model(harness.KERAS_3, rows, layer=keras.layers.Embedding)
    model.compile(kind(0.01), "mse")
    return model


def earlier_reads(table):
    tower = keras.Sequential([keras.Input((), dtype="int32"), table])
    data = tf.data.Dataset.from_tensors(IDS).map(table)
    reads = [
        lambda: tower.predict_on_batch(IDS),
        lambda: next(iter(data)),
        tf.function(lambda: tso.gather(table.embeddings, IDS)),
        *(tf.function(lambda: table(IDS), jit_compile=xla) for xla in (False, True)),
    ]
    for read in reads:
        read()
    return reads


@pytest.mark.parametrize("rows, mode", [(LARGE, None), (50, "defer")])
def test_a_table_that_may_be_deferred_is_out_of_their_reach(rows, mode):
    model, twin = steps(stock_model(rows)), stock_model(rows, summing(keras.optimizers.Adam))
    twin.set_weights(model.get_weights())
    twin.optimizer.build(twin.trainable_variables)
    twin.optimizer.set_weights([v.numpy() for v in model.optimizer.variables])
    table, inner = model.layers[0], model.weights[0].value
    reads = earlier_reads(table)
    assert has_pending_steps(steps(tso.convert(model, mode)))
    for read in reads:
        with pytest.raises((tf.errors.OpError, ValueError)):
            read()
    assert model.weights[0].value is inner
    expected = steps(twin).get_weights()[0][:40]
    harness.assert_close([read() for read in earlier_reads(table)], [expected] * 5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_whatever_they_do_with_the_table_they_raise(jit_compile):
    model, target = stock_model(LARGE), tf.Variable(tf.ones([LARGE, 4]))
    table, before = model.weights[0], model.get_weights()
    uses = [
        lambda: target.assign(0.9 * target + 0.1 * table),
        lambda: table.assign(table * 1.0),
        lambda: table.assign_add(tf.zeros([LARGE, 4])),
        lambda: table.value.scatter_add(tf.IndexedSlices(tf.zeros([1, 4]), tf.constant([1]))),
        lambda: table.value.sparse_read([1]),
        lambda: tf.math.count_nonzero(tf.reshape(table, [-1]) > 0),
    ]
    uses = [tf.function(use, jit_compile=jit_compile).get_concrete_function() for use in uses]
    tso.convert(model)
    for use in 2 * uses:
        with pytest.raises(tf.errors.OpError):
            use()
    harness.assert_identical([*model.get_weights(), target], [*before, np.ones((LARGE, 4))])


def test_without_the_kernels_it_defers_only_if_asked(monkeypatch):
    monkeypatch.setattr(converter, "fused_available", lambda: False)
    model = stock_model(LARGE)
    reads = earlier_reads(model.layers[0])[:2]
    with pytest.warns(UserWarning, match="without the fused kernels"):
        expected = steps(tso.convert(model)).get_weights()[0][:40]
    harness.assert_identical([read() for read in reads], [expected] * 2)
    assert has_pending_steps(steps(tso.convert(model, "defer")))


@pytest.mark.parametrize("mode", ["auto", "defer"])
def test_a_small_table_stays_in_their_reach(mode, recwarn):
    model = stock_model(50)
    reads = earlier_reads(model.layers[0])[:2]
    tso.convert(model).compile(tso.Adam(0.01, idle_rows=mode), "mse")
    expected = steps(model).get_weights()[0][:40]
    harness.assert_identical([read() for read in reads], [expected] * 2)
    assert not [w for w in recwarn if "idle_rows" in str(w.message)]


@pytest.mark.slow
@pytest.mark.parametrize("first", [keras.optimizers.Adagrad, tso.Adam, None])
def test_whatever_trained_it_before_a_converted_table_defers(mirrored, first):
    with mirrored.scope():
        model = harness.table_model(harness.KERAS_3, LARGE, layer=keras.layers.Embedding)
        if first:
            model.compile(first(), "mse")
            # Keras's Adagrad scatters bools, which a GPU cannot.
            with soft_placement() if first is keras.optimizers.Adagrad else nullcontext():
                model.fit(*harness.table_data(), verbose=0)
        before = model.get_weights()
        tso.convert(model).predict(harness.table_data()[0], verbose=0)
        harness.assert_identical(model.get_weights(), before)
        if first is not tso.Adam:
            model.compile(tso.Adam(), "mse")
    seen = []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.extend(
            not np.array_equal(harness.stored(copy), copy.numpy())
            for copy in model.weights[0].value.values
        )
    )
    model.fit(*harness.table_data(), batch_size=4, verbose=0, callbacks=[watch])
    assert seen == [True, True]
