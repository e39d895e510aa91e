"""Tables stored in float16 or bfloat16."""

import numpy as np
import pytest
import tensorflow as tf

from support import harness, reference
from support.harness import KERAS_3, Run, random_sparse, sparse

each_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def rounded(values, dtype):
    return harness.as_array(tf.cast(tf.cast(values, tf.float32), dtype))


@each_dtype
@harness.each_optimizer
@pytest.mark.parametrize("path", harness.EAGER_PATHS, ids=str)
def test_master_weights_follow_the_reference(front, path, name, arguments, dtype):
    rng = np.random.default_rng(0)
    weights = [rounded(rng.normal(size=(9, 5)), dtype)]
    run = Run(front, path, name, weights, dtype=dtype, master_weights=True, l2=0.25, **arguments)
    expected = reference.Reference(
        name, weights, harness.RATE, front.is_legacy, l2=0.25, **arguments
    )
    for _ in range(5):
        values, ids, _ = random_sparse(rng, (9, 5), among=3)
        expected.step([gradient := sparse(rounded(values, dtype), [*ids[:3], 0, 1, 2])])
        run.step(gradient)
    master = run.everything()[-1]
    harness.assert_close([master[:3]], [expected.weights[0][:3]])
    harness.assert_identical(run.weights, [np.vstack([rounded(master[:3], dtype), weights[0][3:]])])
    assert {v.numpy().dtype for v in front.state(run.optimizer) if len(v.shape)} == {np.dtype("f4")}


@each_dtype
def test_weights_assigned_from_outside_beat_the_master(path, dtype):
    run = Run(KERAS_3, path, "SGD", [np.ones(2)], 0.25, dtype, master_weights=True)
    run.step([1, 1]).variables[0].assign(tf.cast([3, 0.75], dtype))
    assert run.step([1, 1]).weights[0].tolist() == [2.75, 0.5]


def all_finite_values(dtype):
    values = harness.as_array(tf.bitcast(tf.cast(tf.range(2**16), tf.uint16), dtype))
    return values[np.isfinite(values) & ((values == 0) | (abs(values) > 2.0**-126))]


@each_dtype
@pytest.mark.parametrize("master_weights", [False, True])
def test_a_step_of_zero_keeps_every_value(path, dtype, master_weights):
    values = all_finite_values(dtype)
    run = Run(KERAS_3, path, "SGD", [values], dtype=dtype, master_weights=master_weights)
    harness.assert_identical(run.step(0 * values).weights, [values])


@each_dtype
@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_rounding_is_the_same_on_every_path_and_in_every_run(dtype, master_weights, axis):
    rng = np.random.default_rng(0)
    # From far below the smallest normal float16 upwards. A rate of 2**-4 makes the products exact.
    weights = [rng.normal(size=(40, 50)) * np.logspace(-8, 3, 50)]
    ids = rng.permutation(40)[:30]
    gradient = sparse(np.take(weights[0], ids, axis) * rng.normal(), ids, axis)
    results = [
        Run(KERAS_3, path, "SGD", weights, dtype=dtype, master_weights=master_weights)
        .step(gradient)
        .step(gradient)
        .weights
        for path in [harness.FUSED, *harness.PATHS]
    ]
    for result in results[1:]:
        harness.assert_identical(result, results[0])


@each_dtype
@pytest.mark.parametrize("start", [1.0, -3.0, 2.0**-20])
def test_stochastic_rounding_picks_a_neighbour_without_bias(path, dtype, start):
    gap = max(
        2.0 ** np.floor(np.log2(abs(start))) * {"float16": 2**-10, "bfloat16": 2**-7}[dtype],
        2**-24 * (dtype == "float16"),
    )
    run = Run(KERAS_3, path, "SGD", [np.full(20_000, start)] * 2, 0.25 * gap, dtype)
    first, second = ((w - start) / gap for w in run.step(*[-np.ones(20_000)] * 2).weights)
    assert set(first) == {0, 1}
    assert first.mean() == pytest.approx(0.25, abs=0.01)
    assert (first * second).mean() == pytest.approx(0.25**2, abs=0.01)


@each_dtype
def test_fit_with_a_16_bit_table(front, device, dtype):
    with harness.fitting_on(device):
        model = harness.table_model(front, 7001, dtype=dtype)
        options = {"use_ema": True, "gradient_accumulation_steps": 2, "idle_rows": "skip"}
        model.compile(front.ours.Adam(0.05, **options), "mse")
        losses = model.fit(*harness.table_data(), epochs=20, verbose=0).history["loss"]
        assert harness.table_sized(harness.train_step_graph(model), 7001) == []
    assert losses[-1] < 0.5 * losses[0]
