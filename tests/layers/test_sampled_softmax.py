"""`SampledSoftmax` against TensorFlow's sampled loss, and against a full softmax in NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import FIXTURES
from support.harness import assert_close
from tf_sparse_opt.layers.class_sampling import draw

samplers = pytest.mark.parametrize("sampler", ["uniform", "log_uniform"])


def make(rows=12, sampled=9, sampler="uniform", **arguments):
    weights = np.random.default_rng(0).normal(size=(rows, 3))
    table = tso.layers.Embedding(rows, 3, weights=weights, dtype="float64", **arguments)
    return tso.layers.SampledSoftmax(table, sampled, sampler, chunk_size=5, seed=1, dtype="float64")


def odds(sampler, rows):
    if sampler == "uniform":
        return np.full(rows, 1 / rows)
    return np.diff(np.log(np.arange(1, rows + 2))) / np.log(rows + 1)


def full_losses(head, features, labels):
    logits = features @ head.table.get_weights()[0].T
    return (
        np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    )


@samplers
@given(rows=st.integers(8, 20), sampled=st.integers(1, 15), seed=st.integers(0, 2**16))
def test_the_loss_and_its_gradients_are_those_of_tensorflow(sampler, rows, sampled, seed):
    rng, head = np.random.default_rng(seed), make(rows, sampled, sampler)
    classes = draw(sampler, rows, sampled, tf.constant([1, 0], tf.int64))
    # Of a label that was drawn several times, TensorFlow removes only one hit.
    rare = np.flatnonzero(np.bincount(classes, minlength=rows) < 2)
    features, labels = tf.Variable(rng.normal(size=(5, 3))), rng.choice(rare, 5)
    counts, table = sampled * odds(sampler, rows), head.table.embeddings.value
    sample = classes, counts[labels, None], counts[classes.numpy()]
    with tf.GradientTape(persistent=True) as tape:
        ours = head(features + 0, labels, training=True)
        theirs = tf.nn.sampled_softmax_loss(
            table, np.zeros(rows), labels[:, None], features, sampled, rows, sampled_values=sample
        )
    assert_close([ours, head.losses[0]], [theirs, np.mean(theirs)], "float64")
    gradients = [tape.gradient(loss, [table, features]) for loss in (ours, theirs)]
    assert set(gradients[0][0].indices.numpy()) == {*labels, *classes.numpy()}
    assert_close(*(list(map(tf.convert_to_tensor, each)) for each in gradients), "float64")


def test_every_accidental_hit_is_removed():
    assert make(rows=1)(np.ones((2, 3)), np.zeros(2, int), training=True).numpy().tolist() == [0, 0]


@samplers
def test_classes_are_drawn_as_often_as_the_correction_says(sampler):
    classes = draw(sampler, 7, 200_000, tf.constant([3, 4], tf.int64))
    np.testing.assert_allclose(np.bincount(classes) / 200_000, odds(sampler, 7), atol=0.004)


def test_outside_training_the_softmax_is_full_and_top_k_is_exact():
    rng, head = np.random.default_rng(1), make()
    features, labels = rng.normal(size=(2, 4, 3)), rng.integers(0, 12, (2, 4))
    assert_close([head(features, labels)], [full_losses(head, features, labels)], "float64")
    best = np.argsort(-features @ head.table.get_weights()[0].T)[..., :6]
    np.testing.assert_array_equal(head.top_k(features, 6)[1], best)


def test_masked_positions_add_no_loss():
    head, ids = make(mask_zero=True), np.array([[3, 4, 0], [5, 0, 0]])
    labels, kept = np.array([[4, 0, -1], [6, 99, 2]]), np.array([[1, 0, 0], [1, 0, 0]])
    features = head.table(ids)
    expected = kept * full_losses(head, features.numpy(), labels * kept)
    assert_close(
        [head(features, labels), head.losses[0]], [expected, expected.sum() / 2], "float64"
    )


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: make(sampler="zipf"), ValueError, "`sampler`"),
        (lambda: make(sampled=0), ValueError, "`num_sampled`"),
        (lambda: tso.layers.SampledSoftmax(keras.layers.Dense(1), 1), TypeError, "`table`"),
        (lambda: make()(np.ones((2, 4)), np.ones(2, int)), ValueError, "width of its table"),
        (lambda: make()(np.ones((2, 4, 3)), np.ones((4, 2), int)), ValueError, "one label"),
        (lambda: make()(np.ones((2, 3)), np.ones(2)), TypeError, "integers"),
        (lambda: make()(np.ones((1, 3)), np.array([12])), tf.errors.InvalidArgumentError, "12"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def tied_model(rows):
    keras.utils.set_random_seed(0)
    ids, labels = keras.Input((3,), dtype="int64"), keras.Input((3,), dtype="int64")
    table = tso.layers.Embedding(rows, 4, mask_zero=True, name="table")
    head = tso.layers.SampledSoftmax(table, 8, "log_uniform", name="head")
    return keras.Model([ids, labels], head(keras.layers.Dense(4)(table(ids)), labels))


DATA = [np.array([[1, 2, 0], [3, 4, 5]]), np.array([[2, 3, 0], [4, 5, 6]])]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("policy, jit_compile", [("mixed_float16", False), ("float32", True)])
def test_a_tied_model_is_flat_and_learns(policy, jit_compile):
    keras.mixed_precision.set_global_policy(policy)
    model = tied_model(7001)
    optimizer = tso.Adam(0.1) if jit_compile else tso.LossScaleOptimizer(tso.Adam(0.1), 8.0)
    model.compile(optimizer, jit_compile=jit_compile)
    assert tso.audit(model, DATA) == []
    for _ in range(30):
        model.train_on_batch(DATA)
    assert np.sum(model(DATA)) / 5 < np.log(7001) / 2 and model(DATA)[0, 2] == 0


def test_the_first_file_opens_with_its_table_tied():
    folder = FIXTURES / "sampled_softmax"
    model = keras.saving.load_model(folder / "model.keras")
    assert model.get_layer("head").table is model.get_layer("table")
    model.train_on_batch(DATA)
    assert_close([model(DATA)], [np.load(folder / "losses_after_a_step.npy")])


def test_a_table_inside_a_nested_model_is_still_tied_after_loading(tmp_path):
    ids, labels = (keras.Input((3,), dtype="int64") for _ in range(2))
    table = tso.layers.Embedding(12, 4)
    encoder = keras.Sequential([keras.Input((3,), dtype="int64"), table, keras.layers.Dense(4)])
    model = keras.Model([ids, labels], tso.layers.SampledSoftmax(table, 5)(encoder(ids), labels))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.trainable_weights) == 3
    assert_close([loaded(DATA)], [model(DATA)])


def test_training_without_being_told_so_warns():
    with tf.GradientTape(), pytest.warns(UserWarning, match="`training` argument"):
        make()(np.ones((2, 3)), np.zeros(2, int))


@pytest.mark.parametrize(
    "positions, labels", [((1,), (3,)), ((3,), (1,)), ((1,), (1, 2)), ((4, 2), (2, 4))], ids=str
)
@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("xla", [False, True])
def test_labels_are_never_broadcast_where_shapes_are_open(positions, labels, mask_zero, xla):
    head, ranks = make(mask_zero=mask_zero), (len(positions), len(labels))
    specs = (
        tf.TensorSpec([None] * ranks[0] + [3], "float64"),
        tf.TensorSpec([None] * ranks[1], "int64"),
    )
    losses = tf.function(lambda x, y: head(x, y), input_signature=specs, jit_compile=xla)
    features, fitting = np.ones((*positions, 3)), (*positions, 1)[: ranks[1]]
    assert losses(features, np.ones(fitting, np.int64)).shape == positions
    with pytest.raises(tf.errors.InvalidArgumentError, match="[Ss]hapes" if xla else "one label"):
        losses(features, np.ones(labels, np.int64))
