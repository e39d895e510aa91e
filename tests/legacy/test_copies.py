"""Copies of an optimizer: through its config, and by `copy.deepcopy`."""

import copy

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf_sparse_opt as tso
from support import harness, reference
from support.harness import LEGACY, RATE, assert_close, assert_identical
from support.replicas import Replicas

WEIGHTS = [np.random.default_rng(0).normal(size=shape) for shape in [(7, 3), (4,)]]
OPTIONS = {"use_ema": True, "ema_momentum": 0.5, "gradient_accumulation_steps": 2}


def gradients(seed):
    rng = np.random.default_rng(seed + 1)
    return [harness.random_sparse(rng, (7, 3)), None if seed == 3 else rng.normal(size=4)]


def train(optimizer, variables, seeds):
    for seed in seeds:
        given = [harness.to_tensorflow(gradient, "float32") for gradient in gradients(seed)]
        optimizer.apply_gradients(zip(given, variables, strict=True))
    return [harness.as_array(variable) for variable in variables]


def expected(name, count, **arguments):
    run = reference.Reference(name, WEIGHTS, RATE, True, **arguments)
    for seed in range(count):
        run.step(gradients(seed))
    return run


@harness.each_optimizer
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "loss_scaled"])
@pytest.mark.parametrize(
    "rate", [0.001, tf_keras.optimizers.schedules.CosineDecay(0.1, 9)], ids=["number", "schedule"]
)
def test_a_config_survives_a_round_trip(name, arguments, steps, scaled, rate):
    optimizer = getattr(tso.legacy, name)(rate, decay=0.1, clipnorm=0.3, **arguments)
    optimizer = tso.legacy.LossScaleOptimizer(optimizer) if scaled else optimizer
    train(optimizer, [LEGACY.variable(w) for w in WEIGHTS], range(steps))
    config = optimizer.get_config()
    restored = tf_keras.optimizers.deserialize(tf_keras.optimizers.serialize(optimizer))
    assert restored.get_config() == optimizer.get_config() == config


def test_a_config_has_the_numbers_of_the_stock_one():
    stock, ours = (package.Adam(0.001).get_config() for package in (LEGACY.stock, tso.legacy))
    assert {key: repr(ours[key]) for key in stock} == {key: repr(stock[key]) for key in stock}


@harness.each_optimizer
def test_a_copy_goes_on_training_the_same_variables(name, arguments):
    optimizer = getattr(tso.legacy, name)(RATE, idle_rows="skip", **arguments)
    variables = [LEGACY.variable(w) for w in WEIGHTS]
    train(optimizer, variables, range(2))
    state = optimizer.get_weights()
    weights = train(copy.deepcopy(optimizer), variables, range(2, 5))
    assert_close(weights, expected(name, 5, **arguments).weights)
    assert_identical(optimizer.get_weights(), state)


@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "loss_scaled"])
@pytest.mark.parametrize("how", ["alone", "together", "together_then_alone"])
def test_a_copy_keeps_what_waits_and_leaves_the_original_alone(how, scaled):
    optimizer = tso.legacy.Adam(RATE, **OPTIONS)
    optimizer = tso.legacy.LossScaleOptimizer(optimizer) if scaled else optimizer
    originals = [LEGACY.variable(w) for w in WEIGHTS]
    before = train(optimizer, originals, range(3)) + optimizer.get_weights()
    twin, variables = copy.deepcopy((optimizer, originals))
    twin = copy.deepcopy(twin) if how == "together_then_alone" else twin
    variables = originals if how == "alone" else variables
    run = expected("Adam", 4, **OPTIONS)
    assert_close(train(twin, variables, [3]), run.weights)
    twin.finalize_variable_values(variables)
    assert_close(variables, run.averages)
    assert_identical(optimizer.get_weights(), before[2:])
    if how != "alone":
        assert_identical(originals, before[:2])


def test_a_copy_on_replicas(mirrored):
    runs = [Replicas(LEGACY, mirrored, WEIGHTS, lambda: tso.legacy.Adam(RATE)) for _ in range(2)]
    for run in runs:
        run.step(gradients(0), gradients(1))
    runs[0].optimizer = copy.deepcopy(runs[0].optimizer)
    runs[0].function = tf.function(runs[0]._run)
    assert_identical(*(run.step(gradients(4), gradients(5)) for run in runs))
