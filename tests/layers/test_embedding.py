"""`layers.Embedding` and `gather` against the stock layer and `tf.gather`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness

IDS = np.array([[3, 0, 3], [1, 4, 0]], np.int32)


def pair(front, **arguments):
    layers = [kind.layers.Embedding(5, 4, **arguments) for kind in (front.ours, front.keras)]
    for layer in layers:
        layer.build((None, 3))
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=w.shape) for w in layers[0].weights]
    for layer in layers:
        layer.set_weights(weights)
    return layers


def dense(x):
    if isinstance(x, tf.RaggedTensor):
        return x.to_tensor().numpy()
    return (tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x).numpy()


@pytest.mark.parametrize(
    "convert",
    [
        tf.constant,
        np.asarray,
        lambda ids: tf.cast(ids, tf.int64),
        lambda ids: tf.cast(ids, tf.uint8),
        lambda ids: tf.cast(ids, tf.float32),
        lambda ids: tf.ragged.constant([[3, 3], [], [1]]),
        tf.sparse.from_dense,
    ],
)
def test_same_output(front, convert):
    ours, stock = pair(front)
    np.testing.assert_array_equal(dense(ours(convert(IDS))), dense(stock(convert(IDS))))


@pytest.mark.parametrize("convert", [tf.constant, tf.sparse.from_dense])
def test_sparse_output_of_keras_2(convert):
    ours, stock = (layer(convert(IDS)) for layer in pair(harness.LEGACY, sparse=True))
    assert isinstance(ours, tf.SparseTensor)
    np.testing.assert_array_equal(dense(ours), dense(stock))


def test_same_mask_and_config(front):
    ours, stock = pair(front, mask_zero=True, name="table")
    np.testing.assert_array_equal(ours(IDS)._keras_mask, IDS != 0)
    assert ours.get_config() == stock.get_config()


def test_weight_files_go_both_ways(front, tmp_path):
    kinds = [front.ours.layers.Embedding, front.keras.layers.Embedding]
    for writer, reader in (kinds, kinds[::-1]):
        saved, loaded = (
            harness.table_model(front, layer=layer, seed=seed)
            for seed, layer in enumerate((writer, reader))
        )
        saved.save_weights(str(tmp_path / "model.weights.h5"))
        loaded.load_weights(str(tmp_path / "model.weights.h5"))
        harness.assert_identical(loaded.get_weights(), saved.get_weights())


def test_lora_is_right_and_flat():
    ours, stock = pair(harness.KERAS_3, lora_rank=2, lora_alpha=3)
    np.testing.assert_allclose(ours(IDS), stock(IDS), atol=1e-5)
    model = harness.table_model(harness.KERAS_3, 7001, lora_rank=2)
    model.compile(tso.Adam(), "mse")
    assert harness.table_sized(harness.train_step_graph(model), 7001) == []


def test_ids_in_a_dtype_that_rounds_them_warn(front):
    with pytest.warns(UserWarning, match="float16, which rounds those above 2048"):
        front.ours.layers.Embedding(5000, 1)(tf.constant([4097], tf.float16))


@pytest.mark.slow
def test_quantized():
    ours, stock = pair(harness.KERAS_3)
    for layer in (ours, stock):
        layer.quantize("int8")
    np.testing.assert_array_equal(ours(IDS), stock(IDS))


def test_a_regularizer_is_right_and_warns_once(front):
    with pytest.warns(UserWarning, match="whole table.*`l2`") as caught:
        models = [
            harness.table_model(front, layer=kind.layers.Embedding, embeddings_regularizer="l2")
            for kind in (front.ours, front.keras)
        ]
        for model in models:
            model.compile(front.ours.SGD(0.1), "mse")
            model.fit(*harness.table_data(), shuffle=False, verbose=0)
    assert len([w for w in caught if "whole table" in str(w.message)]) == 1
    harness.assert_close(*(model.get_weights() for model in models))


@pytest.mark.parametrize("index", [5, -1])
@pytest.mark.parametrize("traced", [False, True])
def test_an_id_out_of_range(front, index, traced):
    layer = pair(front, name="words")[0]
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{index}.*embeddings.* 5 rows"):
        (tf.function(layer) if traced else layer)(tf.constant([[0, index]]))


@pytest.mark.parametrize("axis", [0, 1])
def test_under_xla_an_id_out_of_range_gives_nan(axis):
    w = tf.Variable(tf.ones([2, 2]))
    read = tf.function(lambda ids: tso.gather(w, ids, axis), jit_compile=True)
    sums = tf.reduce_sum(read(tf.constant([2, 1, -1])), 1 - axis)
    np.testing.assert_array_equal(sums, [np.nan, 2, np.nan])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_and_its_gradient(front, path, axis):
    value = np.random.default_rng(0).normal(size=(5, 5, 5)).astype(np.float32)
    ours, plain = front.variable(value), tf.Variable(value)

    def read(gather, variable):
        with tf.GradientTape() as tape:
            rows = gather(variable, IDS, axis=axis)
            loss = tf.reduce_sum(rows**2)
        gradient = tape.gradient(loss, variable)
        assert isinstance(gradient, tf.IndexedSlices) == (axis == 0)
        return [rows, tf.convert_to_tensor(gradient)]

    harness.assert_close(path.compile(lambda: read(tso.gather, ours))(), read(tf.gather, plain))


def test_gather_casts_only_the_rows_in_a_mixed_precision_layer(front):
    class Rows(front.keras.layers.Layer):
        def build(self, _):
            self.table = self.add_weight(name="table", shape=(7001, 2), initializer="ones")

        def call(self, ids):
            return tso.gather(self.table, ids)

    front.keras.mixed_precision.set_global_policy("mixed_float16")
    layer = Rows()
    assert layer(tf.constant(IDS)).dtype == tf.float16
    graph = tf.function(layer).get_concrete_function(tf.constant(IDS)).graph
    assert harness.table_sized(graph, 7001) == []


def test_gather_in_a_stateless_call():
    layer = pair(harness.KERAS_3)[0]
    output, _ = layer.stateless_call([tf.ones([5, 4])], [], IDS)
    np.testing.assert_array_equal(output, np.ones((2, 3, 4)))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((tf.ones([2]), [0]), TypeError, "tf.gather"),
        ((keras.Variable([1.0], name="w"), [0.5]), TypeError, "'w' must be integers"),
        ((keras.Variable([1.0], name="w"), [0], 1), ValueError, "axis=1"),
    ],
)
def test_bad_arguments_of_gather(arguments, error, message):
    with pytest.raises(error, match=message):
        tso.gather(*arguments)
