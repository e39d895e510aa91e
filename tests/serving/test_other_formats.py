"""An export to ONNX or TFLite answers as the model does, or raises and names the layer."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from tf_sparse_opt.backends.portable.convertible_keys import convertible_ids
from tf_sparse_opt.backends.portable.keys import PortableKeys
from tf_sparse_opt.keras3.variables import table_of

pytestmark = pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter")

# The last bag of each has only padding.
IDS = np.array([[1, 2, 0], [9, 3, 3], [4, 0, 7], [0, 0, 0]])
KEYS = np.array([[-1, 7, 0], [2**40, -(2**63), 2**63 - 1], [5, 0, 7], [0, 0, 0]])


def trained(function, inputs):
    """Adam's last steps see only the first example, so the other rows have pending steps."""
    symbolic = keras.Input(inputs.shape[1:], dtype=inputs.dtype.name)
    model, optimizer = keras.Model(symbolic, function(symbolic)), tso.Adam(0.1)
    for count in (2, 1, 1):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(inputs[:count], training=True))
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables)
    return model


def keyed(keys):
    return tso.layers.KeyedEmbeddingBag(100, 4, mask_key=0, max_idle_steps=2)(keys)


def keyed_in_bfloat16(keys):
    layer = tso.layers.KeyedEmbedding(100, 4, mask_key=0, max_idle_steps=2, dtype="bfloat16")
    return keras.ops.cast(layer(keys), "float32")


def softmax(ids, dtype=None):
    table = tso.layers.EmbeddingBag(10, 4, mask_zero=True)
    head = tso.layers.SampledSoftmax(table, 3, chunk_size=4, seed=0, dtype=dtype)
    features = table(ids)
    return head(features, ids[:, 0]) + head.top_k(features, 2)[0][:, 1]


def onnx(model, folder):
    import onnxruntime

    model.export(folder / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda inputs: session.run(None, {session.get_inputs()[0].name: inputs})[0]


def lite(model, folder):
    """With TFLite's own ops alone, so that the file needs no Flex delegate."""
    model.export(folder, verbose=False)
    content = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    runner = tf.lite.Interpreter(model_content=content).get_signature_runner("serving_default")
    (name,) = runner.get_input_details()
    return lambda inputs: runner(**{name: inputs})["output_0"]


@pytest.mark.parametrize(
    ("export", "function", "inputs", "tolerance"),
    [
        (onnx, keyed_in_bfloat16, KEYS.view(np.uint64), 3e-3),
        (onnx, softmax, IDS, 1e-5),
        (lite, keyed, KEYS, 1e-5),
        (lite, functools.partial(softmax, dtype="mixed_float16"), IDS, 1e-2),
    ],
)
def test_an_export_answers_as_the_model_does(export, function, inputs, tolerance, tmp_path):
    keras.utils.set_random_seed(0)
    model = trained(function, inputs)
    run = export(model, tmp_path)
    for batch in (inputs, inputs[-1:]):
        np.testing.assert_allclose(run(batch), model(batch), atol=tolerance)


def test_a_large_loss_does_not_overflow_in_lite(tmp_path):
    keras.utils.set_random_seed(0)
    features, head = keras.Input((2,)), tso.layers.PartialFC(9, logits="cosface")
    model = keras.Model(features, head(features, keras.ops.cast(features[:, 0] > 0, "int64")))
    inputs = np.random.default_rng(0).normal(size=(32, 2)).astype("f4")
    assert np.max(model(inputs)) > 100
    np.testing.assert_allclose(lite(model, tmp_path)(inputs), model(inputs), 1e-4, 1e-5)


@pytest.mark.parametrize("capacity", [5, 254, 5000])
@pytest.mark.parametrize("arguments", [{}, {"mask_key": -3, "max_idle_steps": 2}])
def test_both_forms_of_the_key_lookup_give_the_same_rows(capacity, arguments):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 2 * capacity)
    keys[:4] = 0, -1, 2**63 - 1, -(2**63)
    layer = tso.layers.KeyedEmbedding(capacity, 1, seed=capacity, **arguments)
    layer.build()
    key_map = table_of(layer.embeddings).keys
    for batch in np.array_split(keys[:capacity], 5):
        layer(batch, training=True)
        key_map.end_stock_step()
    keys = tf.constant([*keys, -3], tf.int64)
    expected = PortableKeys(key_map.weights, key_map.policy).ids(keys)
    assert np.count_nonzero(expected > 1) >= capacity // 2
    np.testing.assert_array_equal(convertible_ids(key_map.weights, key_map.policy, keys), expected)


def twin_layers():
    """They differ only in their weights, so TensorFlow may exchange their functions."""
    layers = [tso.layers.KeyedEmbedding(9, 1, "zeros", seed=seed) for seed in (0, 1)]
    for place, layer in enumerate(layers):
        layer.assign([7 + place], [[1.0 + place]])
    return layers


def test_tensorflow_runs_the_fast_form_of_a_saved_lookup(tmp_path):
    keys, layers = keras.Input((), dtype="int64", name="keys"), twin_layers()
    keras.Model(keys, layers[0](keys) + layers[1](keys)).export(tmp_path, verbose=False)
    v1, record = tf.compat.v1, tf.compat.v1.RunMetadata()
    with v1.Session(graph=tf.Graph()) as session:
        signature = v1.saved_model.load(session, ["serve"], str(tmp_path)).signature_def["serve"]
        rows = session.run(
            signature.outputs["output_0"].name,
            {signature.inputs["keys"].name: [7, 8, 9]},
            v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE),
            record,
        )
    np.testing.assert_array_equal(rows, [[1], [2], [0]])
    ran = [node.node_name for device in record.step_stats.dev_stats for node in device.node_stats]
    assert sum("UnsortedSegmentMax" in name for name in ran) >= 2
    assert not any("NotEqual" in name for name in ran)


def test_constant_weights_are_not_exchanged_between_layers():
    layers = twin_layers()
    state = [
        [[tf.constant(v.numpy()) for v in each] for each in (x.trainable_weights, x.weights[1:])]
        for x in layers
    ]

    @tf.function(autograph=False)
    def look_up(keys):
        return sum(x.stateless_call(*own, keys)[0] for x, own in zip(layers, state, strict=True))

    np.testing.assert_array_equal(look_up(tf.constant([7, 8, 9], tf.int64)), [[1], [2], [0]])


def string_keys():
    layer = tso.layers.KeyedEmbedding(9, 2, key_dtype="string", name="users")
    layer.assign(["a"], [1.0, 2.0])
    return layer, tf.constant([["a", "b"]])


def int4():
    if not hasattr(keras.quantizers, "unpack_int4"):
        pytest.skip("This Keras has no int4.")
    layer = tso.layers.Embedding(10, 4, name="users")
    layer.build()
    layer.quantize("int4")
    return layer, tf.constant(IDS)


def ragged_bags():
    layer = tso.layers.EmbeddingBag(10, 4, name="users")
    layer.build()
    return lambda ids: layer(tf.RaggedTensor.from_row_splits(ids, [0, 1, 3])), tf.constant(IDS[0])


def float64_loss():
    head = tso.layers.PartialFC(10, dtype="float64", name="users")
    head.build((None, 3))
    return lambda ids: head(tf.cast(ids, tf.float64), ids[:, 0]), tf.constant(IDS)


@pytest.mark.parametrize("make", [string_keys, int4, ragged_bags, float64_loss])
def test_what_onnx_cannot_run_is_refused_by_name(make, tmp_path):
    import tf2onnx

    function, inputs = make()
    with pytest.raises(TypeError, match=r"`[\w/]*users[\w/]*` cannot be exported to ONNX"):
        tf2onnx.convert.from_function(
            tf.function(lambda x: function(x), autograph=False),
            [tf.TensorSpec.from_tensor(inputs)],
            output_path=tmp_path / "model.onnx",
        )
    assert not list(tmp_path.iterdir())


def test_string_keys_are_saved_but_not_converted_to_lite(tmp_path):
    layer, keys = string_keys()
    model = keras.Sequential([keras.Input((2,), dtype="string"), layer])
    with pytest.raises(Exception, match=r"(?s)users.*Fingerprint"):
        lite(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_array_equal(loaded.serve(keys), [[[1, 2], layer([""])[0]]])
