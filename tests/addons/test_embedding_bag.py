"""`legacy.layers.EmbeddingBag` beside the layer of TensorFlow Addons."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_addons as tfa

import tf_sparse_opt as tso

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tf_sparse_opt", "ignore:.*regularizer")
keras = tf.keras
OURS, THEIRS = KINDS = tso.legacy.layers.EmbeddingBag, tfa.layers.EmbeddingBag

_rng = np.random.default_rng(0)
TABLE = _rng.normal(size=(9, 3))
#: Ids repeat within a bag and between bags, one bag is all zeros, and rows 6 and 7 are not read.
IDS = np.array([[1, 1, 2, 0], [0, 0, 0, 0], [8, 2, 3, 1], [4, 5, 5, 5]], np.int32)
WEIGHTS = _rng.normal(size=IDS.shape) * (IDS != 3)
TARGETS = _rng.normal(size=(4, 3))
#: Addons takes weights only with "sum".
each_pooling = pytest.mark.parametrize(
    "combiner, weighted", [("sum", False), ("sum", True), ("mean", False)]
)


def assert_close(ours, theirs, tolerance=1e-5):
    ours, theirs = (tf.convert_to_tensor(each).numpy() for each in (ours, theirs))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def layer(kind, table=TABLE, **arguments):
    made = kind(*table.shape, name="bag", **arguments)
    made.build(tf.TensorShape([None, None]))
    made.set_weights([table])
    return made


def model(kind, combiner="sum", weighted=False, table=TABLE):
    """A model of one layer, and the inputs for it."""
    inputs = [keras.Input((4,), dtype="int32"), keras.Input((4,))][: 1 + weighted]
    made = keras.Model(inputs, kind(*table.shape, combiner=combiner, name="bag")(*inputs))
    made.set_weights([table])
    return made, [IDS, WEIGHTS.astype("f")][: 1 + weighted]


@pytest.mark.parametrize("method", ["__init__", "call"])
def test_the_arguments_and_defaults(method):
    ours, theirs = (inspect.signature(getattr(kind, method)).parameters for kind in KINDS)
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("keywords", [{}, {"input_shape": (4,)}, {"batch_input_shape": (2, 4)}])
@pytest.mark.parametrize("args", [(), ("ones", "l2", "non_neg", True, "mean")])
def test_the_configs_agree_and_one_of_addons_builds_ours(args, keywords):
    expected = THEIRS(9, 3, *args, name="bag", **keywords).get_config()
    for ours in (OURS(9, 3, *args, name="bag", **keywords), OURS.from_config(expected)):
        config = ours.get_config()
        assert {key: config[key] for key in expected} == expected
        assert config.get("batch_input_shape") == expected.get("batch_input_shape")


@each_pooling
@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("dtype, id_dtype", [("float32", "int32"), ("float64", "int64")])
@pytest.mark.parametrize("traced", [False, True])
def test_outputs_and_gradients(combiner, weighted, mask_zero, dtype, id_dtype, traced):
    def results(kind):
        bag = layer(kind, combiner=combiner, mask_zero=mask_zero, dtype=dtype)

        def run(ids, *weights):
            with tf.GradientTape() as tape:
                tape.watch(weights)
                rows = bag(ids, *weights)
                loss = tf.reduce_sum(rows * TARGETS.astype(dtype))
            return [rows, *tape.gradient(loss, [bag.embeddings, *weights])]

        inputs = [tf.constant(IDS, id_dtype), tf.constant(WEIGHTS, dtype)][: 1 + weighted]
        return (tf.function(run) if traced else run)(*inputs)

    ours = results(OURS)
    assert isinstance(ours[1], tf.IndexedSlices)
    for mine, other in zip(ours, results(THEIRS), strict=True):
        assert_close(mine, other, 1e-5 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_mask_zero_leaves_no_id_out_and_makes_no_mask(kind):
    rows = layer(kind, mask_zero=True)(tf.constant(IDS))
    assert_close(rows, TABLE[IDS].sum(axis=1).astype("f"))
    assert getattr(rows, "_keras_mask", None) is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequential_model_keeps_the_ids_as_integers(kind):
    """Float32 cannot hold the last id."""
    last = 2**24 + 1
    sequential = keras.Sequential([kind(last + 1, 1, "zeros")])
    ids = tf.constant([[last]])
    sequential(ids)
    sequential.weights[0].scatter_nd_update([[last, 0]], [1.0])
    assert sequential(ids).numpy().tolist() == [[1]]


@pytest.mark.parametrize("name", ["weights", "weights.h5", "model.weights.h5"])
@pytest.mark.parametrize("writer, reader", [(THEIRS, OURS), (OURS, THEIRS)])
def test_weight_files_load(tmp_path, name, writer, reader):
    (saved, inputs), (loaded, _) = model(writer), model(reader, table=0 * TABLE)
    saved.save_weights(str(tmp_path / name))
    loaded.load_weights(str(tmp_path / name))
    np.testing.assert_array_equal(loaded.get_weights()[0], TABLE.astype("f"))
    assert_close(loaded(inputs), saved(inputs))


def test_a_whole_model_of_addons_opens_with_our_layer(tmp_path, monkeypatch):
    saved, inputs = model(THEIRS, weighted=True)
    saved.save(tmp_path / "model.h5")
    # As where Addons is not imported: a registered class wins over `custom_objects`.
    monkeypatch.delitem(keras.utils.get_custom_objects(), "Addons>EmbeddingBag")
    loaded = keras.models.load_model(tmp_path / "model.h5", {"Addons>EmbeddingBag": OURS})
    assert type(loaded.get_layer("bag")) is OURS
    assert_close(loaded(inputs), saved(inputs))


@each_pooling
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_fit_gives_the_same_table(combiner, weighted, name):
    """With these optimizers, a row without a gradient stays as it is under dense updates too."""
    tables = []
    stock = keras.optimizers.legacy
    for kind, optimizers in [(THEIRS, stock), (OURS, stock), (OURS, tso.legacy)]:
        trained, inputs = model(kind, combiner, weighted)
        trained.compile(getattr(optimizers, name)(0.05), "mse")
        trained.fit(inputs, TARGETS, batch_size=2, epochs=3, shuffle=False, verbose=0)
        tables += trained.get_weights()
    assert np.abs(tables[0] - TABLE).max() > 0.01
    for table in tables[1:]:
        assert_close(table, tables[0])


@each_pooling
@pytest.mark.parametrize("name", ["model.h5", "saved_model"])
def test_ours_saves_and_loads(tmp_path, combiner, weighted, name):
    saved, inputs = model(OURS, combiner, weighted)
    saved.save(tmp_path / name)
    loaded = keras.models.load_model(tmp_path / name)
    assert type(loaded.get_layer("bag")) is OURS
    assert loaded.get_layer("bag").combiner == combiner
    assert_close(loaded(inputs), model(THEIRS, combiner, weighted)[0](inputs))


@pytest.mark.parametrize("name", ["model.h5", "saved_model"])
def test_a_sequential_model_loads_with_integer_ids(tmp_path, name):
    saved = keras.Sequential([OURS(9, 3)])
    expected = saved(IDS)
    saved.save(tmp_path / name)
    loaded = keras.models.load_model(tmp_path / name)
    assert loaded.inputs[0].dtype == tf.int32
    assert_close(loaded(IDS), expected)
