"""`ColumnSlices`, and `idle_rows="update"` as the momentum of huge classifiers uses it."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness
from support.harness import KERAS_3, Run, check_against_reference, random_sparse, sparse
from support.loss_scaling import INF, scaled_run
from support.options import OPTIONS, drawn_options


@harness.each_case
def test_equals_the_reference_and_leaves_idle_columns_alone(path, name, arguments):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(3, 11)).astype(np.float32)]
    steps = [[random_sparse(rng, (3, 11), axis=1)] for _ in range(4)]
    run = check_against_reference(KERAS_3, path, name, weights, steps, **arguments)
    np.testing.assert_array_equal(run.weights[0][:, -2:], weights[0][:, -2:])


@pytest.mark.parametrize("name", ["NovoGrad", "RowwiseAdagrad"])
@pytest.mark.parametrize("option", ["clipnorm", "update", "together"])
def test_with_options(path, name, option):
    rng = np.random.default_rng(1)
    steps = [[random_sparse(rng, (3, 30), axis=1)] for _ in range(6)]
    check_against_reference(
        KERAS_3, path, name, [rng.normal(size=(3, 30))], steps, **OPTIONS[option]
    )


@given(
    case=st.sampled_from(harness.CASES),
    options=drawn_options(),
    shape=st.tuples(st.integers(1, 4), st.sampled_from([1, 5, 1300])),
    counts=st.lists(st.sampled_from([0, 3, 900]), min_size=3, max_size=5),
)
@pytest.mark.parametrize("path", harness.EAGER_PATHS, ids=str)
def test_drawn_combinations(path, case, options, shape, counts):
    rng = np.random.default_rng(2)
    steps = [[random_sparse(rng, shape, count, axis=1)] for count in counts]
    weights = [rng.normal(size=shape)]
    check_against_reference(KERAS_3, path, case[0], weights, steps, "float64", **case[1] | options)


def test_rows_and_columns_of_one_variable_in_turn(path):
    rng = np.random.default_rng(3)
    steps = [[random_sparse(rng, (7, 9), 3, axis=step % 3 % 2)] for step in range(9)]
    options = {**OPTIONS["ema_overwrite"], **OPTIONS["accumulation"]}
    check_against_reference(KERAS_3, path, "SGD", [rng.normal(size=(7, 9))], steps, **options)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_formulas_of_paddles_sparse_momentum(path, axis, nesterov, dtype):
    rng = np.random.default_rng(4)
    rate, mu, l2, rescale = 0.1, 0.9, 0.01, 0.125
    p, v = rng.normal(size=(12, 10)).astype(dtype).astype(float), 0
    options = {"l2": l2, "loss_scale_factor": 1 / rescale, "master_weights": True}
    run = Run(
        KERAS_3,
        path,
        "SGD",
        [p],
        rate,
        dtype,
        momentum=mu,
        nesterov=nesterov,
        idle_rows="update",
        **options,
    )
    for _ in range(8):
        values, ids, _ = random_sparse(rng, p.shape, 4, axis)
        run.step(gradient := sparse(values.astype(dtype), ids, axis))
        g = harness.reference.densify(gradient, p.shape)[0] * rescale + l2 * p
        v = mu * v + g
        p = p - rate * (g + mu * v if nesterov else v)
    harness.assert_close([run.everything()[0 if dtype == "float32" else -1]], [p])


@pytest.mark.parametrize("stock", [False, True])
def test_loss_scaling(path, stock):
    run = scaled_run(KERAS_3, path, weights=[np.ones((1, 3))], stock=stock)
    run.step(sparse([[INF, 1]], [2, 2], 1)).step(sparse([[16, 16]], [2, 2], 1))
    assert run.weights[0].tolist() == [[1, 1, 0]]
    (unscaled,) = run.optimizer.get_unscaled_gradients([tso.ColumnSlices([[4.0]], [1])])
    assert (unscaled.values.numpy().tolist(), unscaled.indices.numpy().tolist()) == ([[2]], [1])


def test_a_constraint_on_each_column(path):
    constraint = harness.keras.constraints.UnitNorm(axis=0)
    run = Run(KERAS_3, path, "SGD", [[[3.0, 3.0], [4.0, 4.0]]], constraint=constraint)
    harness.assert_close(run.step(sparse([[0], [0]], [1], 1)).weights, [[[3, 0.6], [4, 0.8]]])


@pytest.mark.parametrize("path", [harness.FUSED, harness.PORTABLE], ids=str)
def test_a_column_out_of_range(path):
    run = Run(KERAS_3, path, "Adam", [np.ones((5, 3))])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"3.*w0.* 3 columns"):
        run.step(sparse(np.ones((5, 2)), [0, 3], 1))
    assert (run.weights[0] == 1).all()


def test_xla_skips_a_step_with_a_column_out_of_range():
    run = Run(KERAS_3, harness.XLA, "SGD", [np.ones((2, 3))], 1.0)
    assert (run.step(sparse(np.ones((2, 3)), [3, 1, -1], 1)).weights[0] == 1).all()


def test_columns_need_a_matrix():
    with pytest.raises(ValueError, match="needs a matrix"):
        Run(KERAS_3, harness.FUSED_EAGER, "SGD", [np.ones(3)]).step(sparse([[1]], [0], 1))
