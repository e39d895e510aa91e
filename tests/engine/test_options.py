"""The options that every optimizer shares, against the reference, with most rows idle."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness, reference
from support.harness import (
    KERAS_3,
    Run,
    assert_close,
    check_against_reference,
    random_sparse,
    sparse,
)
from support.options import EMA, OPTIONS, drawn_options
from tf_sparse_opt.engine.features import constraints

each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
MOMENTUM = {"momentum": 0.5}


@each_option
def test_each_option(front, path, options):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(30, 3)), rng.normal(size=(3,))]
    steps = [[random_sparse(rng, (30, 3)), rng.normal(size=(3,))] for _ in range(10)]
    lazily = {"build_in_trace": options is OPTIONS["together"]}
    check_against_reference(front, path, "SGD", weights, steps, **MOMENTUM, **options, **lazily)


@pytest.mark.parametrize("options", [o for n, o in OPTIONS.items() if n != "update"])
@pytest.mark.parametrize("fused, jit_compile", [(True, False), (False, False), (None, True)])
def test_each_option_is_flat(options, fused, jit_compile):
    with tf.device("CPU"):
        model = harness.table_model(KERAS_3, 7001, embeddings_constraint="non_neg")
        model.compile(tso.NovoGrad(fused=fused, **options), "mse")
        assert harness.table_sized(harness.train_step_graph(model, jit_compile), 7001) == []


@given(
    case=st.sampled_from(harness.CASES),
    options=drawn_options(),
    kinds=st.lists(st.sampled_from(["rows"] * 4 + ["dense", "empty"]), min_size=4, max_size=8),
    seed=st.integers(0, 2**16),
)
@pytest.mark.parametrize("path", harness.EAGER_PATHS, ids=str)
def test_drawn_combinations(front, path, case, options, kinds, seed):
    rng = np.random.default_rng(seed)
    make = {
        "rows": lambda: random_sparse(rng, (12, 3), 4),
        "dense": lambda: rng.normal(size=(12, 3)),
        "empty": lambda: random_sparse(rng, (12, 3), 0),
    }
    weights = [rng.normal(size=(12, 3)), rng.normal(size=())]
    steps = [[make[kind](), rng.normal(size=())] for kind in kinds]
    check_against_reference(front, path, case[0], weights, steps, "float64", **case[1] | options)


@harness.each_case
def test_update_moves_idle_rows_as_the_dense_optimizer_does(front, path, name, arguments):
    rng = np.random.default_rng(2)
    steps = [[random_sparse(rng, (40, 3), 3)] for _ in range(5)]
    options = {"idle_rows": "update", "l2": 0.125, **arguments}
    check_against_reference(front, path, name, [rng.normal(size=(40, 3))], steps, **options)


def test_accumulation_keeps_the_rows_of_larger_earlier_batches(path):
    rng = np.random.default_rng(3)
    steps = [[random_sparse(rng, (60, 2), count)] for count in (40, 3, 3, 40)]
    options = {"gradient_accumulation_steps": 2, "clipnorm": 0.5}
    check_against_reference(KERAS_3, path, "NovoGrad", [np.ones((60, 2))], steps, **options)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("option", ["weight_decay", "together"])
def test_missing_gradients(front, path, option):
    rng = np.random.default_rng(4)
    weights = [rng.normal(size=(8, 2)), rng.normal(size=(8, 2)), rng.normal(size=())]
    steps = [[random_sparse(rng, (8, 2)), random_sparse(rng, (8, 2)), 1.0] for _ in range(6)]
    for step in (1, 2, 3):
        steps[step][1:] = None, None
    check_against_reference(front, path, "SGD", weights, steps, **MOMENTUM, **OPTIONS[option])


@pytest.mark.parametrize("name", ["AdamW", "NovoGrad"])
def test_exclusions_from_weight_decay(front, path, name):
    weights, gradients = [np.ones((3, 2))] * 3, [sparse(np.ones((2, 2)), [1, 1])] * 3
    run = Run(front, path, name, weights, weight_decay=0.5)
    run.optimizer.exclude_from_weight_decay(var_list=run.variables[:1], var_names=["w2"])
    expected = reference.Reference(name, weights, harness.RATE, weight_decay=0.5)
    expected.excluded = {0, 2}
    expected.step(gradients)
    assert_close(run.step(*gradients).weights, expected.weights)


def test_keras_2_clips_by_value_and_then_by_norm(path):
    rng = np.random.default_rng(5)
    steps = [[random_sparse(rng, (5, 3))]]
    options = {"clipvalue": 0.5, "clipnorm": 0.75}
    check_against_reference(harness.LEGACY, path, "SGD", [np.ones((5, 3))], steps, **options)


def test_a_row_constraint_reaches_touched_rows_only(front, path, recwarn):
    constraint = front.keras.constraints.MaxNorm(1.0, axis=1)
    run = Run(front, path, "SGD", [[[3.0, 4.0]] * 2], constraint=constraint)
    assert_close(run.step(sparse([[0, 0]] * 2, [0, 0])).weights, [[[0.6, 0.8], [3, 4]]])
    assert not [w for w in recwarn if "constraint" in str(w.message)]


def test_any_other_constraint_reaches_everything_with_one_warning(front, path):
    constraint = front.keras.constraints.MaxNorm(1.0, axis=0)
    run = Run(front, path, "SGD", [[[3.0], [4.0]]], constraint=constraint)
    with pytest.warns(UserWarning, match="constraint of variable 'w0'") as caught:
        run.step(sparse([[0]], [0])).step(sparse([[0]] * 2, [0, 0]))
    assert len([w for w in caught if "constraint" in str(w.message)]) == 1
    assert_close(run.weights, [[[0.6], [0.8]]])


def test_the_average_is_of_constrained_weights(front, path):
    rng = np.random.default_rng(6)
    weights = [abs(rng.normal(size=(9, 2))) / 20]
    run = Run(front, path, "SGD", weights, constraint=tf.nn.relu, **EMA)
    expected = reference.Reference(
        "SGD", weights, harness.RATE, constraint=lambda w: np.maximum(w, 0), **EMA
    )
    for _ in range(6):
        expected.step([gradient := random_sparse(rng, (9, 2))])
        run.step(gradient)
    run.finalize()
    assert_close(run.weights, expected.averages)


@pytest.mark.parametrize(
    "constraint, axis, expected",
    [
        (keras.constraints.NonNeg(), 0, True),
        (keras.constraints.UnitNorm(axis=-1), 0, True),
        (keras.constraints.UnitNorm(axis=0), 1, True),
        (keras.constraints.MinMaxNorm(axis=[1]), 0, True),
        (harness.tf_keras.constraints.NonNeg(), 1, True),
        (lambda w: tf.clip_by_value(w, -1, 1), 0, True),
        (lambda w: tf.clip_by_norm(w, 1, axes=1), 0, True),
        (lambda w: w * tf.constant([1.0, 2, 3, 4]), 0, True),
        (keras.constraints.UnitNorm(axis=0), 0, False),
        (keras.constraints.MaxNorm(axis=[0, 1]), 0, False),
        (lambda w: tf.clip_by_norm(w, 1e9), 0, False),
        (lambda w: w * tf.constant([[0.0], [1], [1], [1]]), 0, False),
        (lambda w: w / tf.reduce_sum(w, axis=1), 0, False),
        (lambda w: w / tf.cast(tf.shape(w)[0], tf.float32), 0, False),
        (lambda w: tf.concat([w[:1] * 0, w[1:]], 0), 0, False),
        (lambda w: w / w.shape[0], 0, False),
    ],
)
def test_which_constraints_act_on_slices(constraint, axis, expected):
    assert constraints.acts_on_slices(constraint, (4, 4), tf.float32, axis) == expected


def test_learning_rate_callbacks(front):
    model = harness.table_model(front)
    model.compile(front.ours.Adam(0.1), "mse")
    seen = []
    callbacks = [
        front.keras.callbacks.LearningRateScheduler(lambda epoch: [0.1, 0.0, 0.1][epoch]),
        front.keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(model.get_weights()[0])
        ),
    ]
    model.fit(*harness.table_data(), epochs=3, callbacks=callbacks, verbose=0)
    assert np.array_equal(seen[0], seen[1]) and not np.array_equal(seen[1], seen[2])


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_fit_with_swap_ema_weights_equals_keras(swap_on_epoch):
    results = []
    for kind in (tso.SGD, keras.optimizers.SGD):
        model = harness.table_model(KERAS_3)
        model.compile(kind(0.1, **EMA), "mse")
        history = model.fit(
            *harness.table_data(),
            batch_size=8,
            epochs=2,
            shuffle=False,
            validation_data=harness.table_data(seed=1),
            callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch)],
            verbose=0,
        ).history
        results.append([*model.get_weights(), np.array(history["val_loss"])])
    assert_close(*results)


@pytest.mark.parametrize("steps", [None, 2])
def test_overwrite_with_gradient_equals_keras(path, steps):
    def trajectory(kind):
        variables = [keras.Variable(np.ones(2, np.float32)) for _ in range(2)]
        variables[0].overwrite_with_gradient = True
        optimizer = kind(0.1, gradient_accumulation_steps=steps, loss_scale_factor=2.0)
        apply = path.compile(lambda g: optimizer.apply([g, g], variables))
        for gradient in ([5.0, 1.0], [2.0, 3.0], [1.0, 1.0]):
            apply(tf.constant(gradient))
            yield from (variable.numpy() for variable in variables)

    assert_close(trajectory(tso.Adam), trajectory(keras.optimizers.Adam))


def test_inside_multi_optimizer(path):
    rng = np.random.default_rng(7)
    weights = [rng.normal(size=(9, 2)), rng.normal(size=(9, 2))]
    options = {**OPTIONS["together"], "global_clipnorm": None, "clipnorm": 0.5}

    def wrap(adam):
        other = tso.SGD(harness.RATE, fused=adam.fused, idle_rows="skip", **options)
        mapping = keras.optimizers.OptimizerMap(adam, {"w1": other})
        return keras.optimizers.MultiOptimizer(mapping, loss_scale_factor=2.0)

    run = Run(KERAS_3, path, "Adam", weights, wrap=wrap, build_in_trace=True, **options)
    expected = [
        reference.Reference(name, [w], harness.RATE, loss_scale_factor=2.0, **options)
        for name, w in zip(["Adam", "SGD"], weights, strict=True)
    ]
    for _ in range(6):
        run.step(gradient := random_sparse(rng, (9, 2)), gradient)
        for each in expected:
            each.step([gradient])
    run.finalize()
    assert_close(run.weights, [each.averages[0] for each in expected])
