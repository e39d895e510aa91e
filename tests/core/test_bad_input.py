"""Bad input gets an error that names the cause, and changes nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.harness import Run, sparse

RAISING_PATHS = [path for path in harness.PATHS if path.name != "xla"] + harness.EAGER_PATHS
EVERY_STATE = {"use_ema": True, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("path", RAISING_PATHS, ids=str)
@pytest.mark.parametrize("index", [3, -1, 2**40])
@pytest.mark.parametrize("options", [{}, EVERY_STATE], ids=["plain", "options"])
def test_an_index_out_of_range_changes_no_variable(front, path, index, options):
    run = Run(front, path, "NovoGrad", [np.ones((3, 2))] * 3, **options)
    good = sparse(np.ones((2, 2)), [0, 1])
    before = run.step(np.ones((3, 2)), good, good).everything()
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{index}\b.*w2.* 3 rows"):
        run.step(np.ones((3, 2)), good, sparse(np.ones((2, 2)), [0, index]))
    harness.assert_identical(run.everything(), before)


@harness.each_optimizer
def test_xla_skips_a_step_with_an_index_out_of_range(front, name, arguments):
    run = Run(front, harness.XLA, name, [np.ones((3, 2))] * 2, l2=0.5, **arguments)
    before = run.step(np.ones((3, 2)), sparse(np.ones((2, 2)), [0, 1])).everything()
    for index in (3, -1, 2**32):
        run.step(np.ones((3, 2)), sparse(np.ones((2, 2)), [1, index]))
    before[2] = before[2] + 3 * front.is_legacy  # Keras 2 counts a skipped step.
    harness.assert_identical(run.everything(), before)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("trainable", [True, False])
def test_a_bad_id_under_xla_shows_in_the_loss_and_changes_nothing(front, kind, trainable):
    model = harness.table_model(front, layer=getattr(front.ours.layers, kind), trainable=trainable)
    model.compile(front.ours.Adam(), "mse", jit_compile=True)
    (ids, targets), before = harness.table_data(4), model.get_weights()
    assert np.isnan(model.train_on_batch(np.where(ids == ids[0, 0], 50, ids), targets))
    harness.assert_identical(model.get_weights(), before)
    model.train_on_batch(ids, targets)
    assert 0 < np.abs(model.get_weights()[1] - before[1]).max() < 1


WRONG_SHAPES = [sparse(np.ones((2, 5)), [0, 1]), sparse(np.ones((1, 2)), [0, 1]), np.ones((1, 2))]


@pytest.mark.parametrize("gradient", WRONG_SHAPES[::2])
def test_values_of_the_wrong_shape(front, path, gradient):
    run = Run(front, path, "Adam", [np.ones((3, 2))] * 2)
    with pytest.raises(ValueError, match=r"'w1' of shape \[3, 2\].*Received: \(\d, \d\)"):
        run.step(np.ones((3, 2)), gradient)
    harness.assert_identical(run.weights, [np.ones((3, 2))] * 2)


@pytest.mark.parametrize("gradient", [*WRONG_SHAPES, np.ones((3, 2, 1))])
@pytest.mark.parametrize("path", [harness.FUSED, harness.PORTABLE], ids=str)
def test_a_wrong_shape_that_shows_only_at_run_time(path, gradient):
    run = Run(harness.KERAS_3, path, "Adam", [np.ones((3, 2))] * 2)
    is_sparse = isinstance(gradient, tuple)

    @tf.function(input_signature=[tf.TensorSpec(None), tf.TensorSpec([None], tf.int64)])
    def step(values, indices):
        run.apply([tf.ones([3, 2]), tf.IndexedSlices(values, indices) if is_sparse else values])

    step.get_concrete_function()
    before = run.everything()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"w1.*shape"):
        step(*(gradient[:2] if is_sparse else (gradient, [0])))
    harness.assert_identical(run.everything(), before)


@pytest.mark.parametrize(
    "name, argument, value",
    [
        ("SGD", "learning_rate", -0.1),
        ("SGD", "learning_rate", "fast"),
        ("SGD", "learning_rate", float("nan")),
        ("SGD", "momentum", 1.5),
        ("SGD", "nesterov", "yes"),
        ("SGD", "l2", -1),
        ("SGD", "idle_rows", "lazy"),
        ("SGD", "fused", "auto"),
        ("SGD", "clipnorm", -1.0),
        ("SGD", "loss_scale_factor", 0),
        ("SGD", "gradient_accumulation_steps", 2.5),
        ("SGD", "ema_momentum", 2),
        ("Adam", "beta_1", 1.0),
        ("Adam", "beta_2", tf.constant(-0.5)),
        ("Adam", "epsilon", -1e-7),
        ("AdamW", "weight_decay", None),
        ("Adagrad", "initial_accumulator_value", -1),
        ("RMSprop", "rho", 2),
        ("Ftrl", "learning_rate_power", 0.5),
        ("NovoGrad", "weight_decay", -1.0),
        ("NovoGrad", "beta_2", 1.1),
    ],
)
def test_an_argument_out_of_range(front, name, argument, value):
    with pytest.raises(ValueError, match=f"`{argument}` must be.*Received"):
        getattr(front.ours, name)(**{argument: value})


def test_an_override_that_would_be_ignored():
    class Mine(tso.Adam):
        def update_step(self, *arguments):
            pass

    with pytest.raises(TypeError, match="overrides `update_step`"):
        Mine()


def test_fused_true_under_xla(front):
    w = front.variable([1.0], name="w")
    optimizer = front.ours.SGD(fused=True)
    step = tf.function(lambda: optimizer.apply_gradients([(tf.ones(1), w)]), jit_compile=True)
    with pytest.raises(ValueError, match=r"`fused=True`.*'w'.*XLA"):
        step()


def test_variables_that_do_not_match():
    w, other = keras.Variable([1.0], name="w"), keras.Variable([1.0], name="other")
    optimizer, g = tso.SGD(), tf.ones(1)
    with pytest.raises(ValueError, match="not built"):
        optimizer.apply([g])
    optimizer.build([w])
    for gradients, variables, message in [
        ([g, g], [w, other], "Unknown variable: 'other'"),
        ([g, g], [w, w], "passed twice"),
        ([g, g], [w], "one gradient for each"),
        ([None], [w], "No gradients"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.apply(gradients, variables)
    assert (float(w[0]), int(optimizer.iterations)) == (1, 0)


@pytest.mark.parametrize("wrap", [lambda inner: inner, tso.legacy.LossScaleOptimizer])
def test_a_keras_3_variable_in_a_keras_2_optimizer(wrap):
    with pytest.raises(TypeError, match=r"tso\.legacy\.layers"):
        wrap(tso.legacy.Adagrad()).apply_gradients([(tf.ones(2), keras.Variable([1.0, 1.0]))])


def test_a_variable_of_integers(front):
    with pytest.raises(ValueError, match=r"'w'.*int32"):
        front.ours.SGD().apply_gradients([(tf.ones(1), front.variable([1], "int32", "w"))])


@pytest.mark.parametrize(
    "make", [tso.Adam, lambda: tso.layers.Embedding(2, 2), lambda: tso.LossScaleOptimizer(None)]
)
def test_another_backend(monkeypatch, make):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        make()


@pytest.mark.parametrize("indices", [np.array([True, False]), [True], np.array([0.5])], ids=str)
def test_a_mask_or_a_fraction_is_not_taken_for_an_index(indices):
    with pytest.raises(TypeError, match="must be integers"):
        tso.gather(tf.Variable([1.0, 2.0]), indices)
