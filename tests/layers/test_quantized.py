"""A quantized Embedding gives the stock layer's values, checks its ids and reads only rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness

IDS = np.array([[3, 0, 3], [1, 4, 0]])
MODES = {
    "int8": {"mode": "int8"},
    "int4": {"mode": "int4"},
    "int4_per_row": {"config": keras.quantizers.Int4QuantizationConfig(block_size=None)},
}

pytestmark = pytest.mark.parametrize("mode", MODES)


def quantized(mode, kind=tso.layers.Embedding, shape=(50, 5), lora=False, **arguments):
    rng = np.random.default_rng(0)
    layer = kind(*shape, **arguments)
    layer.build()
    layer.set_weights([rng.normal(size=shape)])
    layer.quantize(**MODES[mode])
    if lora:
        layer.enable_lora(5)
        for factor in layer.trainable_weights:
            factor.assign(rng.normal(size=factor.shape))
    return layer


@pytest.mark.parametrize(
    "arguments",
    [{}, {"lora": True, "shape": (5, 5)}, {"dtype": "mixed_bfloat16"}],
    ids=["plain", "square_with_lora", "mixed"],
)
def test_the_values_are_the_stock_layers(mode, arguments):
    ours, stock = (quantized(mode, k.layers.Embedding, **arguments)(IDS) for k in (tso, keras))
    assert ours.dtype == stock.dtype
    np.testing.assert_allclose(*(tf.cast(x, tf.float32) for x in (ours, stock)), atol=1e-5)


def test_other_forms_of_ids(mode):
    layer = quantized(mode)
    for ids in (IDS.astype("float32"), tf.sparse.from_dense(IDS)):
        np.testing.assert_array_equal(layer(ids), layer(IDS))
    np.testing.assert_array_equal(layer(tf.ragged.constant(IDS)).to_tensor(), layer(IDS))
    assert layer(np.zeros((0, 2), int)).shape == (0, 2, 5)


@pytest.mark.parametrize("bad", [-1, 50, 2**32])
def test_an_id_out_of_range(mode, bad):
    layer, ids = quantized(mode), np.array([3, bad])
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range for variable"):
        layer(ids)
    rows = tf.function(layer, jit_compile=True)(ids)
    harness.assert_close([rows[0]], [layer(ids[:1])[0]])
    assert np.isnan(rows[1]).all()


def test_the_lookup_and_its_gradient_are_flat(mode):
    layer = quantized(mode, lora=True, dtype="mixed_bfloat16")

    @tf.function(input_signature=[tf.TensorSpec([None, 3], tf.int64)])
    def gradient(ids):
        with tf.GradientTape() as tape:
            rows = layer(ids)
        assert rows.shape.as_list() == [None, 3, 5]
        return tape.gradient(rows, layer.lora_embeddings_a)

    assert harness.table_sized(gradient.get_concrete_function().graph, 50) == []
    assert gradient(IDS).indices.numpy().tolist() == IDS.ravel().tolist()
