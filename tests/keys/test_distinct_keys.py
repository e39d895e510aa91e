"""No two keys become one between the data and a keyed layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import placed
from support.harness import assert_close, assert_identical
from support.keyed import ints, keys_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Keyed, KeyedBag = tso.layers.KeyedEmbedding, tso.layers.KeyedEmbeddingBag
#: As float32, the first two are equal. As int32, the last two are.
CLOSE = np.array([[10**9 + 1, 10**9 + 2], [5, 5 + 2**32]])
TARGETS = np.ones((2, 1), "f4")
FROM_FLOATS = r"cast from float\d\d to int64"


def bags(dtype="int64", before=lambda x: x, **arguments):
    keys, layer = keras.Input((2,), dtype=dtype, **arguments), KeyedBag(9, 1)
    model = keras.Model(keys, layer(before(keys)))
    model.compile(tso.SGD(), "mse")
    return model, layer


class Batches(keras.utils.PyDataset):
    def __init__(self, keys):
        super().__init__()
        self.keys = keys

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.keys, TARGETS


FEEDS = {
    "array": lambda x: (x, TARGETS),
    "dataset": lambda x: (tf.data.Dataset.from_tensors((x, TARGETS)),),
    "generator": lambda x: (((x, TARGETS) for _ in range(3)),),
    "PyDataset": lambda x: (Batches(x),),
}


@pytest.mark.parametrize("feed", FEEDS)
def test_floats_behind_an_int64_input_are_refused_and_integers_then_train(feed):
    model, layer = bags()
    with pytest.raises(TypeError, match=FROM_FLOATS):
        model.fit(*FEEDS[feed](CLOSE.astype("f8")), shuffle=False, steps_per_epoch=1, verbose=0)
    assert not keys_of(layer)
    model.fit(*FEEDS[feed](CLOSE), shuffle=False, steps_per_epoch=1, verbose=0)
    assert keys_of(layer) == set(CLOSE.flat)


@pytest.mark.parametrize("dtype, keys", [("int64", CLOSE.astype("f4")), ("int32", CLOSE)])
def test_every_method_refuses_a_lossy_cast(dtype, keys):
    model, layer = bags(dtype)
    for call in (
        lambda: model.evaluate(keys, TARGETS, verbose=0),
        lambda: model.predict(keys, verbose=0),
        lambda: model.train_on_batch(keys, TARGETS),
        lambda: model.test_on_batch(keys, TARGETS),
        lambda: model.predict_on_batch(keys),
        lambda: tf.function(lambda: model(keys))(),
    ):
        with pytest.raises(TypeError, match=f"cast from {keys.dtype} to {dtype}"):
            call()
    assert not keys_of(layer)


def test_replicas_refuse_floats():
    with placed.strategy_of(2).scope():
        model, layer = bags()
    with pytest.raises(TypeError, match=FROM_FLOATS):
        model.fit(CLOSE.astype("f8"), TARGETS, verbose=0)
    assert not keys_of(layer)


def nested(keys):
    inner = keras.Input((2,), dtype="int64")
    return keras.Model(inner, inner[:, ::-1])(keys)


WAYS = {
    "reshape": lambda x: keras.layers.Flatten()(keras.layers.Reshape((1, 2))(x)),
    "slices": lambda x: keras.layers.Concatenate()([x[:, 1:], x[:, :1]]),
    "split": lambda x: keras.ops.stack(keras.ops.unstack(x, 2, 1), 1),
    "nested": nested,
    "arithmetic": lambda x: keras.ops.sort(keras.ops.maximum(x, 0)) + np.array([0, 10]),
    "offset": keras.layers.Lambda(lambda x: tf.where(x > 0, x + 7, x), (2,), dtype="int64"),
}


@pytest.mark.parametrize("way", WAYS)
def test_floats_are_found_behind_what_moves_keys(way):
    model, layer = bags(before=WAYS[way])
    with pytest.raises(TypeError, match=FROM_FLOATS):
        tf.function(model)(CLOSE.astype("f8"))
    tf.function(model)(CLOSE, training=True)
    assert len(keys_of(layer)) == 4


@pytest.mark.parametrize("form", ["ragged", "sparse"])
def test_ragged_and_sparse_floats_are_refused(form):
    model, _ = bags(**{form: True})
    keys = tf.RaggedTensor.from_tensor(CLOSE.astype("f8"))
    with pytest.raises(TypeError, match=FROM_FLOATS):
        tf.function(model)(keys if form == "ragged" else keys.to_sparse())


def test_the_gaps_of_sparse_keys_do_not_become_a_key():
    keys = tf.ragged.constant([[3, 4], [5]], tf.int64).to_sparse()
    with pytest.raises(TypeError, match="sparse=True"):
        keras.Sequential([KeyedBag(9, 1)]).predict_on_batch(keys)
    model, layer = bags(sparse=True)
    model.train_on_batch(keys, TARGETS)
    assert keys_of(layer) == {3, 4, 5}


def test_a_cast_is_found_from_within_a_branch():
    layer = Keyed(9, 1)
    layer.build()

    @tf.function
    def look_up(keys, which):
        keys = tf.cast(keys, tf.int64)
        return tf.cond(which, lambda: layer(keys), lambda: layer(keys[::-1]))

    with pytest.raises(TypeError, match=FROM_FLOATS):
        look_up(CLOSE.astype("f4"), tf.constant(True))


def test_only_the_input_of_the_keys_must_be_integers():
    inputs = {
        "keys": keras.Input((2,), dtype="int64", name="keys"),
        "count": keras.Input((1,), dtype="int32", name="count"),
    }
    layer = Keyed(9, 1)
    model = keras.Model(inputs, layer(inputs["keys"])[:, 0] * inputs["count"])
    with pytest.raises(TypeError, match=FROM_FLOATS):
        model.predict_on_batch({"keys": CLOSE.astype("f8"), "count": TARGETS})
    tf.function(model)({"keys": CLOSE, "count": TARGETS}, training=True)
    assert keys_of(layer) == set(CLOSE.flat)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16"])
def test_a_narrow_input_is_refused_in_an_eager_call_too(dtype):
    model, layer = bags(dtype, WAYS["split"])
    with pytest.raises(TypeError, match=f"an input of dtype {dtype}"):
        model(CLOSE, training=True)
    assert not keys_of(layer)


@pytest.mark.parametrize(
    "dtype, keys, before, expected",
    [
        ("int64", np.array([[1, -2]], "i4"), lambda x: x, {1, -2}),
        ("int64", np.array([[2**64 - 1, 2**63 + 1]], "u8"), lambda x: x, {-1, 1 - 2**63}),
        ("float32", np.array([[0.5, 7.5]]), keras.layers.Discretization([1, 2]), {0, 2}),
        ("float32", np.array([[0.5, 7.5]]), lambda x: keras.ops.cast(x * 2, "int32"), {1, 15}),
        ("float32", np.array([[3.0, 4.0]]), keras.layers.Hashing(1), {0}),
    ],
    ids=["int32 data", "uint64 data", "buckets", "computed", "hashed"],
)
def test_keys_that_cannot_merge_by_accident_are_taken(dtype, keys, before, expected):
    model, layer = bags(dtype, before)
    model.train_on_batch(keys, TARGETS[:1])
    assert keys_of(layer) == expected
    assert_close([model(keys).numpy()], [model.predict_on_batch(keys)])


def test_a_file_with_an_int32_input_opens_and_takes_int32_data(tmp_path):
    (model, layer), keys = bags("int32"), np.array([[1, 2], [2, -3]], "i4")
    model.train_on_batch(keys, TARGETS)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_identical(loaded.get_weights(), model.get_weights())
    wide = keras.Sequential([keras.Input((2,), dtype="int64"), loaded.layers[-1]])
    assert_close([loaded.predict_on_batch(keys), wide(keys).numpy()], [layer(ints(keys))] * 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind, key_dtype", [(KeyedBag, "int64"), (Keyed, "string")])
def test_a_keyed_layer_comes_first_in_a_sequential(kind, key_dtype, tmp_path):
    keys = tf.strings.as_string(CLOSE) if key_dtype == "string" else tf.constant(CLOSE)
    layer = kind(9, 3, key_dtype=key_dtype)
    model = keras.Sequential([layer, keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(tso.Adam(0.1), "mse")
    model.fit(keys, TARGETS, verbose=0)
    assert len(keys_of(layer)) == 4 and model.inputs[0].dtype == key_dtype
    model.summary(print_fn=lambda *_, **__: None)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export", verbose=False)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    others = clone, keras.saving.load_model(tmp_path / "model.keras")
    served = tf.saved_model.load(tmp_path / "export")
    assert_close([other(keys).numpy() for other in (*others, served.serve)], [model(keys)] * 3)


def test_a_sequential_without_an_input_refuses_floats_and_keeps_its_policy():
    layer = Keyed(9, 1, dtype="mixed_float16")
    model = keras.Sequential([layer])
    with pytest.raises(TypeError, match=FROM_FLOATS):
        model.predict_on_batch(CLOSE.astype("f8"))
    assert model(CLOSE).dtype == tf.float16 and model.outputs[0].dtype == "float16"
    assert layer.dtype == layer.embeddings.dtype == "float32"


def test_a_model_that_is_built_by_a_refused_fit_trains_on_the_corrected_keys():
    layer, keys = tso.layers.KeyedEmbedding(9, 2), np.arange(4)
    model = keras.Sequential([layer, keras.layers.Dense(1)])
    model.compile(tso.RowwiseAdagrad(), "mse")
    with pytest.raises(TypeError, match="cast from float32"):
        model.fit(keys.astype(float), np.ones(4), verbose=0)
    assert layer.stats()["keys"] == 0
    model.fit(keys, np.ones(4), verbose=0)
    assert layer.stats()["keys"] == 4
