"""`PartialFC` against a float64 NumPy softmax, and through the life of a Keras model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import large_classifier
import tf_sparse_opt as tso
from support import harness
from tf_sparse_opt.layers.class_sampling import sample_classes

CLASSES, WIDTH = 23, 4
RNG = np.random.default_rng(0)
CENTERS, X = RNG.normal(size=(CLASSES, WIDTH)), RNG.normal(size=(6, WIDTH))
LABELS = np.array([22, 3, 0, 3, 7, 8])
X[4] = 0.05 - CENTERS[7]  # Far enough from its center for ArcFace's angle to pass pi.
KINDS = {"plain": (1.0, 0.0), "cosface": (64.0, 0.35), "arcface": (64.0, 0.5)}


def all_logits(kind, x, centers):
    if kind != "plain":
        x, centers = (a / np.linalg.norm(a, axis=1, keepdims=True) for a in (x, centers))
    return KINDS[kind][0] * x @ centers.T


def softmax_losses(kind, x=X, centers=CENTERS, labels=LABELS, among=slice(None)):
    (scale, margin), logits = KINDS[kind], all_logits(kind, x, centers)
    for row, label in zip(logits, labels, strict=True):
        if kind == "arcface":
            angle = np.arccos(row[label] / scale) + margin
            beyond = row[label] - scale * margin * np.sin(margin)
            row[label] = scale * np.cos(angle) if angle < np.pi else beyond
        else:
            row[label] -= scale * margin
    return np.logaddexp.reduce(logits[:, among], axis=1) - logits[np.arange(len(x)), labels]


def slope(function, at):
    steps = 1e-6 * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([(function(at + h) - function(at - h)) / 2e-6 for h in steps], at.shape)


def centers_slope(kind, rows=slice(None)):
    return slope(lambda c: softmax_losses(kind, X[rows], c, LABELS[rows]).mean(), CENTERS)


def make_head(kind="plain", sample_rate=1.0, **arguments):
    head = tso.layers.PartialFC(CLASSES, sample_rate, logits=kind, chunk_size=5, **arguments)
    head.assign_kernel(CENTERS.T)
    return head


def make_trainer(head, optimizer=None, **arguments):
    x, labels = keras.Input((WIDTH,)), keras.Input((), dtype="int32")
    model = keras.Model([x, labels], head(x, labels))
    model.compile(optimizer=optimizer or tso.SGD(1.0), **arguments)
    return model


def differentiate(head, x=X, labels=LABELS, training=True):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        losses = head(x, labels, training=training)
        (loss,) = head.losses
    return losses, *tape.gradient(loss, [x, head.centers])


def sampled(head):
    return sorted(set(differentiate(head)[2].indices.numpy()))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_loss_and_gradients_equal_a_full_softmax(kind, training):
    head = make_head(kind, 1.0 if training else 0.1, dtype="float64")
    losses, by_x, by_centers = differentiate(head, training=training)
    assert isinstance(by_centers, tf.IndexedSlices)
    np.testing.assert_allclose(losses, softmax_losses(kind), atol=1e-10)
    np.testing.assert_allclose(by_x, slope(lambda x: softmax_losses(kind, x).mean(), X), atol=1e-6)
    np.testing.assert_allclose(tf.convert_to_tensor(by_centers), centers_slope(kind), atol=1e-6)


@pytest.mark.parametrize("rate, size", [(0.5, 12), (0.01, len(LABELS) + 1)])
def test_sampled_loss_is_the_softmax_over_the_sample(rate, size):
    losses, _, gradient = differentiate(make_head("arcface", rate, dtype="float64"))
    classes = np.unique(gradient.indices)
    assert len(classes) == size
    np.testing.assert_allclose(losses, softmax_losses("arcface", among=classes), atol=1e-10)


def test_gradients_are_finite_on_a_center_opposite_it_and_at_zero():
    head = tso.layers.PartialFC(2, 1.0, logits="arcface")
    head.assign_kernel(np.eye(2))
    x = np.array([[1, 0], [-1, 0], [0, 0]], np.float32)
    losses, by_x, by_centers = differentiate(head, x, np.zeros(3, int))
    assert all(np.isfinite(a).all() for a in (losses, by_x, by_centers.values))


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("classes, size", [(3, 1), (7, 6), (2**31 - 1, 50)])
def test_classes_are_distinct_and_hold_the_labels(classes, size, jit_compile):
    draw = tf.function(lambda y, s: sample_classes(y, classes, size, s), jit_compile=jit_compile)
    rng = np.random.default_rng(1)
    for step in range(40):
        labels = rng.integers(0, classes, 5) if step % 2 else classes - rng.integers(1, 4, 5)
        sample = draw(labels, np.array([1, step])).numpy()
        assert len(set(sample)) == len(sample) == min(max(size, 6), classes)
        assert set(labels) <= set(sample) and sample.min() >= 0 and sample.max() < classes


def test_other_classes_are_equally_likely():
    labels, draws = tf.constant([0, 4, 4, 5], tf.int64), 3000
    seeds = tf.constant([[7, step] for step in range(draws)], tf.int64)
    draw = tf.function(lambda: tf.map_fn(lambda seed: sample_classes(labels, 13, 7, seed), seeds))
    shares = np.bincount(draw().numpy().ravel()) / draws
    np.testing.assert_array_equal(shares[[0, 4, 5]], 1)
    np.testing.assert_allclose(np.delete(shares, [0, 4, 5]), 0.4, atol=0.04)  # 4.5 deviations.


def test_sampling_follows_the_seed():
    def run(seed, global_seed=0):
        keras.utils.set_random_seed(global_seed)
        head = make_head(sample_rate=0.5, seed=seed)
        return sampled(head), sampled(head)

    first = run(1)
    assert first[0] != first[1]
    assert first == run(1, global_seed=5) != run(2)
    assert run(None) == run(None) != run(None, global_seed=5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_and_evaluate(jit_compile):
    head = make_head("arcface")
    model = make_trainer(head, jit_compile=jit_compile)
    assert model.jit_compile == jit_compile
    expected = pytest.approx(softmax_losses("arcface").mean(), rel=1e-5)
    assert model.evaluate(tf.data.Dataset.from_tensors(((X, LABELS),)), verbose=0) == expected
    assert model.fit([X, LABELS], verbose=0).history["loss"] == [expected]
    harness.assert_close([head.centers.numpy()], [CENTERS - centers_slope("arcface")])


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("k", [1, CLASSES])
def test_top_k_over_chunks(k, jit_compile):
    head, logits = make_head("cosface"), all_logits("cosface", X, CENTERS)
    scores, classes = tf.function(lambda x: head.top_k(x, k), jit_compile=jit_compile)(X)
    np.testing.assert_array_equal(classes, np.argsort(-logits)[:, :k])
    harness.assert_close([scores], [-np.sort(-logits)[:, :k]])


def test_top_k_shows_nan():
    scores, _ = tso.layers.PartialFC(5).top_k(np.full((1, 4), np.nan, np.float32), k=2)
    assert np.isnan(scores).all()


def test_nothing_is_as_large_as_the_classes():
    head = tso.layers.PartialFC(50_000, 0.01, logits="arcface", dtype="mixed_float16")
    model, data = make_trainer(head), (tf.constant(X, tf.float32), tf.constant(LABELS, tf.int32))
    for step in (model.train_step, model.test_step, lambda data: head.top_k(data[0][0], 3)):
        graph = tf.function(step, autograph=False).get_concrete_function((data,)).graph
        assert harness.table_sized(graph, 50_000) == []
        gather = "TsoGather" if step == model.train_step else "ResourceGather"
        assert gather in {op.type for op in harness.all_operations(graph)}


@pytest.mark.parametrize("policy, error", [("mixed_float16", 0.005), ("mixed_bfloat16", 0.04)])
def test_mixed_precision(policy, error):
    keras.mixed_precision.set_global_policy(policy)
    head = make_head()
    model = make_trainer(head, tso.LossScaleOptimizer(tso.SGD(1.0), initial_scale=128))
    losses = model([X, LABELS])
    assert losses.dtype == model.output.dtype == head.centers.dtype == "float32"
    np.testing.assert_allclose(losses, softmax_losses("plain"), atol=error)
    model.fit([X, LABELS], verbose=0)
    np.testing.assert_allclose(head.centers.numpy(), CENTERS - centers_slope("plain"), atol=error)


def test_mirrored_step_equals_a_full_softmax(mirrored):
    with mirrored.scope():
        head = make_head("cosface")
        model = make_trainer(head)
    model.fit([X, LABELS], verbose=0)
    harness.assert_close([head.centers.numpy()], [CENTERS - centers_slope("cosface")])


def test_replicas_sample_on_their_own_and_stay_identical(mirrored):
    with mirrored.scope():
        head = make_head(sample_rate=0.4, seed=0)
        model = make_trainer(head)
    # With the same label everywhere, replicas that shared their draws would touch 9 classes.
    model.fit([X[:2], np.zeros(2, int)], batch_size=2, verbose=0)
    assert (head.centers.numpy() != CENTERS.astype("float32")).any(axis=1).sum() > 9
    history = model.fit([X[:5], LABELS[:5]], batch_size=4, verbose=0).history  # One gets nothing.
    assert np.isfinite(history["loss"]).all() and np.isfinite(head.centers.numpy()).all()
    for weight in head.weights:
        np.testing.assert_array_equal(*mirrored.experimental_local_results(weight.value))


def test_a_saved_model_resumes_with_the_same_samples(tmp_path):
    head = make_head("arcface", 0.4, scale=8, margin=0.2)
    model = make_trainer(head, tso.SGD(0.1, momentum=0.9))
    model.train_on_batch([X, LABELS])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[-1].get_config() == head.get_config()
    for each in (model, loaded):
        each.train_on_batch([X, LABELS])
    harness.assert_identical(loaded.get_weights(), model.get_weights())


def test_a_predictor_is_saved_and_exported(tmp_path):
    x = keras.Input((WIDTH,))
    keras.Model(x, make_head("arcface").top_k(x, 3)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.export(str(tmp_path / "export"), verbose=False)
    served = tf.saved_model.load(str(tmp_path / "export"))
    expected = np.argsort(-all_logits("arcface", X, CENTERS))[:, :3]
    np.testing.assert_array_equal(served.serve(X.astype("float32"))[1], expected)


def test_a_model_with_loss_and_predictions_loads_with_one_head(tmp_path):
    x, labels, head = keras.Input((WIDTH,)), keras.Input((), dtype="int32"), make_head()
    model = keras.Model([x, labels], [head(x, labels), *head.top_k(x)])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.trainable_weights) == 1
    harness.assert_identical(loaded([X, LABELS]), model([X, LABELS]))


def test_a_label_out_of_range_is_an_error():
    head = make_head(name="head")
    model = make_trainer(head, jit_compile=False)
    for label in (-1, CLASSES):
        labels, message = np.array([*LABELS[:-1], label]), rf"Label.*{label}.*`head`, with 23"
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            head(X, labels)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            model.train_on_batch([X, labels])
    np.testing.assert_array_equal(head.centers.numpy(), CENTERS.astype("float32"))


def test_under_xla_a_label_out_of_range_gives_nan_and_skips_the_step():
    head = make_head()
    model = make_trainer(head, jit_compile=True)
    assert np.isnan(model.train_on_batch([X, np.array([*LABELS[:-1], CLASSES])]))
    np.testing.assert_array_equal(head.centers.numpy(), CENTERS.astype("float32"))


def test_labels_may_be_a_column():
    harness.assert_close([make_head()(X, LABELS[:, None])], [softmax_losses("plain")])


@pytest.mark.parametrize(
    "name, value",
    [
        ("num_classes", 1),
        ("num_classes", 1e3),
        ("sample_rate", 0),
        ("sample_rate", 1.5),
        ("logits", "sphere"),
        ("scale", 0),
        ("margin", 0.5),
        ("chunk_size", 0),
        ("seed", "1"),
    ],
)
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        tso.layers.PartialFC(**{"num_classes": 5, name: value})


def test_bad_calls():
    head = make_head()
    with pytest.raises(TypeError, match="must be integers"):
        head(keras.Input((WIDTH,)), keras.Input(()))
    with pytest.raises(ValueError, match="one label for each example"):
        head(X, np.eye(CLASSES, dtype=int)[LABELS])
    with pytest.raises(ValueError, match=r"features of shape \[batch, 4\]"):
        head.top_k(X.T)
    with pytest.raises(ValueError, match="`k` must be an integer from 1 to 23"):
        head.top_k(X, 24)
    with pytest.raises(ValueError, match=r"must have shape \[4, 23\]"):
        head.assign_kernel(CENTERS)


def test_the_kernel_of_a_dense_layer_gives_its_logits():
    dense, head = keras.layers.Dense(CLASSES, use_bias=False), tso.layers.PartialFC(CLASSES)
    logits = dense(X).numpy()
    head.assign_kernel(dense.kernel)
    harness.assert_close([head.top_k(X)[0]], [logits.max(axis=1, keepdims=True)])


def test_the_example_learns():
    arguments = "--classes 2000 --seen 64 --sample-rate 0.1 --epochs 5"
    assert large_classifier.main(arguments.split()) > 0.9


@pytest.mark.parametrize("features, labels", [(1, 3), (3, 1)])
def test_labels_are_never_broadcast_in_a_batch_of_unknown_size(features, labels):
    head = tso.layers.PartialFC(5)
    head.build((None, 2))
    specs = tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64)
    losses = tf.function(lambda x, y: head(x, y), input_signature=specs)
    assert losses(tf.ones([3, 2]), np.ones(3, np.int64)).shape == [3]
    with pytest.raises(tf.errors.InvalidArgumentError, match="one label"):
        losses(tf.ones([features, 2]), np.ones(labels, np.int64))
