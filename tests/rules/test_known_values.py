"""Small inputs on which other optimizers go wrong, with the right value worked out by hand.

Unless a test says otherwise: weights of 1, a learning rate of 0.1, float32 and one step.
"""

import numpy as np
import pytest
import tensorflow as tf

from support import harness
from support.harness import Run, sparse


def start(front, path, name, rows=3, learning_rate=0.1, **arguments):
    return Run(front, path, name, [np.ones(rows)], learning_rate, **arguments)


def assert_weights(run, expected, tolerance=1e-5):
    np.testing.assert_allclose(run.weights[0], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "name, arguments, repeats, expected",
    [
        ("Adagrad", {}, 2, 0.90123),
        ("Adam", {}, 2, 0.9),
        ("RMSprop", {"centered": True}, 2, 0.66667),
        ("Ftrl", {}, 2, 0.74505),
        ("Adam", {}, 100, 0.9),
        ("RMSprop", {"centered": True}, 10, 0.66667),
        ("SGD", {"learning_rate": 1.0, "clipnorm": 1.0}, 2, 0),
        ("SGD", {"learning_rate": 1.0, "global_clipnorm": 1.0}, 2, 0),
        ("SGD", {"learning_rate": 1.0, "clipvalue": 1.0}, 2, 0),
        ("SGD", {"weight_decay": 0.1}, 2, 0.79),
        ("SGD", {"loss_scale_factor": 2}, 2, 0.9),
        ("SGD", {"constraint": lambda w: tf.maximum(w, 0.85)}, 2, 0.85),
        ("NovoGrad", {"amsgrad": True}, 2, 0.9),
    ],
)
def test_one_index_repeated(front, path, name, arguments, repeats, expected):
    run = start(front, path, name, **arguments).step(sparse([1] * repeats, [0] * repeats))
    assert_weights(run, [expected, 1, 1])


def test_accumulation_takes_one_step_on_the_mean(front, path):
    run = start(front, path, "SGD", 5, gradient_accumulation_steps=2)
    assert_weights(run.step(sparse([1, 1], [1, 2])), [1] * 5, 0)
    assert_weights(run.step(sparse([1, 1], [2, 3])), [1, 0.95, 0.9, 0.95, 1])


@pytest.mark.parametrize("before", [sparse([0], [0]), sparse([], [])], ids=["zero", "empty"])
@pytest.mark.parametrize("grad_averaging", [False, True])
def test_novograd_starts_at_its_first_gradient(front, path, before, grad_averaging):
    run = start(front, path, "NovoGrad", grad_averaging=grad_averaging)
    assert_weights(run.step(before).step(sparse([1], [0])), [0.9, 1, 1])


def test_novograd_keeps_amsgrad_in_a_scalar(front):
    run = start(front, harness.FUSED_EAGER, "NovoGrad", amsgrad=True).step(sparse([1], [0]))
    assert [x.shape for x in run.everything()[1:]].count((3,)) == 1


@pytest.mark.parametrize("gradient", [1e-3, 1, 1e3])
def test_the_first_step_of_rowwise_adagrad_is_its_rate_at_any_scale(front, path, gradient):
    run = start(front, path, "RowwiseAdagrad", learning_rate=0.1).step(sparse([gradient], [0]))
    np.testing.assert_allclose(run.weights[0], [0.9, 1, 1], atol=2e-5)


def test_rowwise_adagrad_without_epsilon_leaves_a_row_whose_gradient_is_zero(front, path):
    run = start(front, path, "RowwiseAdagrad", learning_rate=0.1, epsilon=0)
    assert_weights(run.step(sparse([2, 0], [0, 1])), [0.9, 1, 1])


def test_centered_rmsprop_on_a_constant_gradient(front, path):
    arguments = {"momentum": 1e-30} if front.is_legacy else {}  # Epsilon goes under the root.
    run = start(front, path, "RMSprop", learning_rate=1e-3, centered=True, **arguments)
    for steps, expected in ((141, -31.672), (59, -434.44)):
        for _ in range(steps):
            run.step(sparse([3.9], [0]))
        np.testing.assert_allclose(run.weights[0], [expected, 1, 1], rtol=1e-3)


@pytest.mark.parametrize(
    "name, dtype, arguments, gradient, expected",
    [
        ("Adam", "bfloat16", {}, 1, 0.9),
        ("Adam", "float16", {}, 1e-3, 0.9),
        ("NovoGrad", "float16", {}, 1e-4, 0.9),
        ("NovoGrad", "float16", {}, 256, 0.9),
        ("Adam", "float16", {"epsilon": 1e-8}, 0, 1),
    ],
)
def test_16_bit_variables(front, path, name, dtype, arguments, gradient, expected):
    run = start(front, path, name, dtype=dtype, **arguments).step(sparse([gradient], [0]))
    assert_weights(run, [expected, 1, 1], {"bfloat16": 2**-8, "float16": 2**-10}[dtype])


def test_a_16_bit_accumulator_keeps_counting(front, path):
    run = start(front, path, "Adagrad", dtype="bfloat16").build()
    gradients = run.tensors([sparse([1], [0])])
    for _ in range(1000):
        run.function(gradients)
    np.testing.assert_allclose(run.everything()[-1], [1000.1, 0.1, 0.1], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("master_weights", [False, True])
def test_steps_smaller_than_16_bits_add_up(front, path, dtype, master_weights):
    run = start(front, path, "SGD", 4096, 1e-4, dtype=dtype, master_weights=master_weights)
    gradients = run.build().tensors([np.ones(4096)])
    for _ in range(200):
        run.function(gradients)
    assert run.weights[0].mean() == pytest.approx(0.98, abs=6e-4)
