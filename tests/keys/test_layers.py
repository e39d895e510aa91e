"""The forms of keys, the methods of the keyed layers, and their files."""

import json
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import keyed, processes
from support.harness import assert_close, assert_identical
from support.keyed import ints, keys_of
from tf_sparse_opt.storage import rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Keyed, KeyedBag = tso.layers.KeyedEmbedding, tso.layers.KeyedEmbeddingBag
TABLE = np.arange(8, dtype="f4").reshape(4, 2) * [[0], [1], [1], [1]]
RAGGED = tf.ragged.constant([[1, 3, 3], [], [2, 0]], tf.int64)
FORMS = {
    "padded": tf.RaggedTensor.to_tensor,
    "ragged": lambda x: x,
    "sparse": lambda x: x.to_sparse(),
}


def as_keys(ids, key_dtype):
    return tf.strings.as_string(ids) if key_dtype == "string" else ids * -(2**60)


def dense(x):
    return (x.to_tensor() if isinstance(x, tf.RaggedTensor) else x).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("key_dtype", ["int64", "string"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_keys_gives_what_a_plain_table_does(form, key_dtype):
    ids, weights = FORMS[form](RAGGED), FORMS[form](tf.cast(RAGGED + 1, tf.float32))
    keys = ids.with_values(as_keys(ids.values, key_dtype)) if form == "sparse" else None
    keys = as_keys(ids, key_dtype) if keys is None else keys
    how = {"key_dtype": key_dtype, "mask_key": "0" if key_dtype == "string" else 0}
    single, bag = Keyed(9, 2, **how), KeyedBag(9, 2, combiner="sqrtn", **how)
    for layer in (single, bag):
        if form != "padded":  # A function that builds it is traced twice.
            layer.build()
        tf.function(layer, autograph=False)(keys, training=True)
        assert layer.stats()["keys"] == 3
        layer.assign(as_keys(ints([1, 2, 3]), key_dtype), TABLE[1:])
    plain = tso.layers.EmbeddingBag(4, 2, mask_zero=True, combiner="sqrtn", weights=TABLE)
    assert_close([dense(single(keys))], [TABLE[dense(RAGGED)]])
    assert_close([bag(keys, weights).numpy()], [plain(ids, weights).numpy()])
    assert_identical([dense(single.compute_mask(keys))], [dense(RAGGED) != 0])


def test_padding_is_masked_and_never_trained():
    layer = Keyed(9, 2, "ones", mask_key=-1)
    pooled = keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((3,), dtype="int64"), layer, pooled])
    assert model(ints([[4, -1, -1]]), training=True).numpy().tolist() == [[1, 1]]
    optimizer = tso.SGD(1.0)
    with tf.GradientTape() as tape:
        loss = layer(ints([4, -1]), training=True)
    optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    assert layer.embeddings.numpy().tolist() == [[0, 0], [1, 1], *[[0, 0]] * 9]  # The unknown row.


def test_only_training_admits():
    layer = Keyed(9, 2)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(tso.SGD(), "mse")
    model.fit(
        np.arange(2), np.ones((2, 2)), validation_data=(np.arange(9), np.ones((9, 2))), verbose=0
    )
    before = model.get_weights()
    model.predict(np.arange(9), verbose=0), model(np.arange(9))
    layer.trainable = False
    model(np.arange(9), training=True)
    assert_identical(model.get_weights(), before)
    assert keys_of(layer) == {0, 1}


def test_integers_of_any_kind_keep_their_64_bits():
    layer = Keyed(9, 1)
    layer.assign([2**64 - 2, -(2**63), 2**53 + 1], [[1], [2], [3]])
    for keys in ([-2, 2**63, 2**53 + 1], np.array([2**64 - 2, 2**63, 2**53 + 1], np.uint64)):
        assert layer(keys).numpy().tolist() == [[1], [2], [3]]
    assert layer(tf.constant(-2, tf.int32)).numpy().tolist() == [1]


@pytest.mark.parametrize(
    "key_dtype, keys, error",
    [
        ("int64", np.array([1.0]), "A float cannot hold every key"),
        ("int64", [1, 2.0], "A float cannot hold every key"),
        ("int64", tf.ragged.constant([[1.0]]), "A float"),
        ("int64", ["a"], 'key_dtype="string"'),
        ("int64", np.array(["a"]), 'key_dtype="string"'),
        ("int64", [True], "must be integers. Received: bool"),
        ("int64", [2**64], "must fit 64 bits"),
        ("int64", [[1, 2], [3]], "must be padded"),
        ("string", ["a", 1], "must be strings"),
        ("string", np.array(["a", None]), "cannot take None"),
        ("string", tf.constant([1]), "must be strings"),
    ],
)
def test_a_wrong_key_changes_nothing(key_dtype, keys, error):
    layer = Keyed(9, 1, key_dtype=key_dtype)
    layer.assign(as_keys(ints([1]), key_dtype), [1.0])
    before = layer.get_weights()
    for call in (lambda x: layer(x, training=True), layer.remove, lambda x: layer.assign(x, [2.0])):
        with pytest.raises((TypeError, ValueError), match=error):
            call(keys)
    assert_identical(layer.get_weights(), before)


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda: Keyed(9, 1)(keras.Input(())), r"keras.Input\(shape"),
        (lambda: keras.Sequential([keras.Input(()), Keyed(9, 1)]), r"keras.Input\(shape"),
        (lambda: Keyed(9, 1, admit="no"), "`admit` must be"),
        (lambda: Keyed(0, 1), "`capacity` must be"),
        (lambda: Keyed(9, 1, evict="fifo"), "`evict` must be"),
        (lambda: Keyed(9, 1, key_dtype="float32"), "`key_dtype` must be"),
        (lambda: Keyed(9, 1, min_count=0), "`min_count` must be"),
        (lambda: Keyed(9, 1, mask_key=""), "must be integers"),
        (lambda: Keyed(9, 1, mask_key=[1, 2]), "must be one key"),
        (lambda: Keyed(9, 1, "orthogonal"), "depends on its key alone"),
        (lambda: Keyed(9, 1).assign([1, 1], [1.0]), "more than once"),
        (lambda: Keyed(9, 1).assign([1, 2], [[1.0]] * 3), "must have shape"),
        (lambda: Keyed(9, 1, mask_key=2).assign([2], [1.0]), "is the `mask_key`"),
        (lambda: Keyed(9, 1).assign_rows([2]), "Use `assign`"),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises((TypeError, ValueError), match=error):
        call()


def test_the_items_of_strings_go_into_another_layer():
    first, second = (Keyed(n, 2, key_dtype="string") for n in (3, 9))
    words = np.array(["", "ü", "a\0b"])
    expected = first(words, training=True)
    second.assign(*first.items())
    assert_identical([second(list(words))], [expected])
    fingerprints = tf.bitcast(tf.fingerprint(words), tf.uint64).numpy()
    assert keys_of(second) == set(fingerprints.tolist())
    second.remove(fingerprints[:2])
    assert second.stats()["keys"] == 1


@pytest.mark.parametrize(
    "kind, tokens, others",
    [
        ("IntegerLookup", [5, -7, 2**60], [0, -1, 6]),
        ("StringLookup", ["ü", "b"], ["", "[UNK]", "x"]),
    ],
)
@pytest.mark.parametrize("has_token, mask_zero", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("pooled", [False, True])
def test_from_lookup_gives_what_the_pair_gave(kind, tokens, others, has_token, mask_zero, pooled):
    lookup = getattr(keras.layers, kind)(
        vocabulary=tokens, mask_token=others[0] if has_token else None
    )
    size, keys = lookup.vocabulary_size(), tf.constant(np.array([tokens + others]))
    plain = (
        tso.layers.EmbeddingBag(size, 2, mask_zero=mask_zero, combiner="sum")
        if pooled
        else keras.layers.Embedding(size, 2, mask_zero=mask_zero)
    )
    expected = plain(lookup(keys)).numpy()
    if mask_zero and not pooled:
        expected[0, len(tokens)] = 0
    layer = (KeyedBag if pooled else Keyed).from_lookup(lookup, plain, min_count=2)
    assert_close([layer(keys).numpy()], [expected])
    assert layer.min_count == 2 and layer.stats()["capacity"] == 2 * layer.stats()["keys"]


def test_weights_from_before_a_resize_can_be_restored():
    model = keyed.fit(keyed.recommender(), 0)
    before, layer = model.get_weights(), model.get_layer("bags")
    items = layer.items()
    tso.resize(model, {"bags": 70, "users": 9})
    keyed.fit(model, 1).set_weights(before)
    assert_identical(layer.items(), items)


def test_a_function_from_before_a_resize_raises_and_changes_nothing():
    layer = Keyed(9, 1)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    traced = [tf.function(lambda x, t=t: model(x, training=t)) for t in (True, False)]
    for function in traced:
        function(ints([1]))
    tso.resize(model, {layer: 20})
    for function in traced:
        with pytest.raises(tf.errors.InvalidArgumentError):
            function(ints([2]))
    assert keys_of(layer) == {1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("keyed"), keyed.fit(keyed.recommender(), 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "CHUNK_ELEMENTS", 30)
        model.save_weights(folder / "m.weights.h5")
    model.save(folder / "m.keras")
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    return folder, keyed.state(keyed.fit(model, 1))


@pytest.mark.parametrize("way", ["keras", "weights", "checkpoint"])
def test_every_format_resumes_bit_for_bit(way, saved, monkeypatch):
    folder, expected = saved
    model = keras.saving.load_model(folder / "m.keras") if way == "keras" else keyed.recommender(2)
    if way == "weights":
        monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 30)
        model.load_weights(folder / "m.weights.h5")
    if way == "checkpoint":
        tf.train.Checkpoint(model=model).read(str(folder / "checkpoint"))
    assert_identical(keyed.state(keyed.fit(model, 1)), expected)


def test_a_file_of_another_capacity_is_refused_and_one_of_another_min_count_opens(tmp_path):
    def model_of(capacity, min_count):
        layer = Keyed(capacity, 1, min_count=min_count, name="table")
        return keras.Sequential([keras.Input((), dtype="int64"), layer])

    model, other = model_of(9, 2), model_of(9, 1)
    model(ints([1, 1, 2]), training=True)
    model.save_weights(tmp_path / "m.weights.h5")
    other.load_weights(tmp_path / "m.weights.h5")
    assert_identical(other.layers[0].items(), model.layers[0].items())
    with pytest.raises(ValueError, match="Load the file at its own capacity"):
        model_of(8, 2).load_weights(tmp_path / "m.weights.h5")


SERVER = """
import json, sys
import tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
user, items = json.loads(sys.argv[2])
(scores,) = serve(user=tf.constant(user), items=tf.constant(items, tf.int64)).values()
assert "tf_sparse_opt" not in sys.modules
print(scores.numpy().tolist())
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_export_takes_raw_keys_and_needs_only_tensorflow(tmp_path):
    model = keyed.recommender(placement="host")
    for batch in keyed.clicks(48, 0):  # Steps stay pending.
        model.train_on_batch(*batch)
    model.export(tmp_path, verbose=False)
    inputs = next(iter(keyed.clicks(8, 1)))[0]
    request = [[user.decode() for user in inputs["user"].numpy()], inputs["items"].numpy().tolist()]
    served = json.loads(processes.python("-c", SERVER, tmp_path, json.dumps(request)))
    assert_close([np.array(served)], [model.predict_on_batch(inputs)])


def test_lookups_under_xla_and_in_a_stateless_call():
    layer, keys = Keyed(9, 2, mask_key=0, max_idle_steps=9), ints([[3, 0], [4, 5]])
    layer(keys[:, 0], training=True)
    expected, weights = layer(keys), [tf.constant(w) for w in layer.get_weights()]
    assert_identical([tf.function(layer, jit_compile=True)(keys)], [expected])
    layer.remove([3])
    assert_identical([layer.stateless_call(weights[:1], weights[1:], keys)[0]], [expected])
    with pytest.raises(ValueError, match="stateless"):
        layer.stateless_call(weights[:1], weights[1:], keys, training=True)


@pytest.mark.slow
def test_it_trains_without_the_kernels(saved, monkeypatch):
    warnings.filterwarnings("ignore", "The fused kernels")
    monkeypatch.setattr(tso.kernels, "_load", lambda: (None, "they are hidden"))
    model = keyed.fit(keras.saving.load_model(saved[0] / "m.keras"), 1)
    assert_close(keyed.state(model), saved[1])


def test_mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = keyed.fit(keyed.recommender(optimizer=tso.LossScaleOptimizer(tso.Adam(), 8)), 0)
    layer = model.get_layer("bags")
    assert layer(ints([[1]])).dtype == tf.float16 and layer.items()[1].dtype == np.float32
    assert layer.stats()["steps"] == 6 and tso.audit(model, keyed.clicks(8, 0)) == []
