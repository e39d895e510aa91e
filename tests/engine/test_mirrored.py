"""Two replicas under MirroredStrategy."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, reference
from support.gpu_kernels import soft_placement
from support.harness import KERAS_3, assert_close, assert_identical, random_sparse, sparse
from support.loss_scaling import INF, scale_of
from support.options import OPTIONS
from support.replicas import Replicas, assert_replicas_identical


def joined(first, second):
    if not isinstance(first, tuple):
        return first + second
    axis = first[2]
    return np.concatenate([first[0], second[0]], axis), np.r_[first[1], second[1]], axis


def check(front, strategy, name, arguments, axis=0, traced=True, build_in_trace=False):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(9, 7)), rng.normal(size=2)]
    kind = getattr(front.ours, name)
    arguments = {"idle_rows": "skip"} | arguments
    run = Replicas(front, strategy, weights, lambda: kind(harness.RATE, **arguments), traced=traced)
    if traced and not build_in_trace:
        run.build()
    arguments = {key: value for key, value in arguments.items() if key != "fused"}
    expected = reference.Reference(name, weights, harness.RATE, front.is_legacy, **arguments)
    for counts in [(4, 3), (0, 4), (4, 0), (0, 0), (3, 3), (4, 4)]:
        halves = [[random_sparse(rng, (9, 7), n, axis), rng.normal(size=2)] for n in counts]
        expected.step(list(map(joined, *halves)))
        assert_close(run.step(*halves), expected.weights)
    run.optimizer.finalize_variable_values(run.variables)
    assert_close(run.weights(), expected.averages if expected.o.use_ema else expected.weights)


@harness.each_optimizer
@pytest.mark.parametrize("fused", [None, False])
def test_two_replicas_equal_one_device_on_the_joined_batch(front, mirrored, name, arguments, fused):
    check(front, mirrored, name, arguments | {"fused": fused}, traced=fused is None)


@pytest.mark.parametrize("option", ["clipnorm", "update", "together"])
@pytest.mark.cuda
def test_with_options(front, mirrored, option):
    check(front, mirrored, "NovoGrad", OPTIONS[option], build_in_trace=option == "together")


@pytest.mark.cuda
def test_columns(mirrored):
    check(KERAS_3, mirrored, "Adam", OPTIONS["together"], axis=1)


def test_clipping_comes_after_the_sum(front, mirrored):
    run = Replicas(front, mirrored, [[1.0]], lambda: front.ours.SGD(1.0, clipnorm=1.0))
    assert_close(run.step([sparse([3], [0])], [sparse([-1], [0])]), [[0]])


def test_a_gradient_that_the_replicas_share(front, mirrored):
    run = Replicas(front, mirrored, [[1.0]] * 2, lambda: front.ours.SGD(0.25))
    gradients = [tf.ones(1), tf.IndexedSlices(tf.ones(1), tf.constant([0]))]
    mirrored.run(lambda: run.optimizer.apply_gradients(zip(gradients, run.variables, strict=True)))
    assert_close(run.weights(), [[0.5]] * 2)


@pytest.mark.parametrize("inner", ["ours", "stock"])
@pytest.mark.parametrize("bad", [(4, INF), (np.nan, 4), (2e38, 2e38)])
@pytest.mark.cuda
def test_an_overflow_anywhere_makes_all_skip(front, mirrored, inner, bad):
    def make():
        adam = getattr(front, inner).Adam(0.1, clipnorm=1.0)
        return front.ours.LossScaleOptimizer(adam, initial_scale=8.0)

    run = Replicas(front, mirrored, [np.ones(3), np.ones(1)], make)
    run.optimizer.scale_loss(1.0)
    assert_identical(run.step(*([sparse([g], [0]), [1]] for g in bad)), [np.ones(3), np.ones(1)])
    assert (scale_of(run.optimizer), int(run.optimizer.skipped_steps.numpy())) == (4, 1)
    if front.is_legacy:
        run.optimizer.iterations.assign(0)
    weights = run.step([sparse([12], [0]), [-4]], [sparse([-4], [0]), [12]])
    assert_close(weights, [[0.9, 1, 1], [0.9]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.cuda
def test_replicas_round_alike(front, mirrored, dtype, fused):
    run = Replicas(
        front, mirrored, [np.ones((4, 99))], lambda: front.ours.SGD(1e-4, fused=fused), dtype
    )
    gradient = [sparse(np.ones((2, 99)), [0, 1])]
    for _ in range(5):
        weights = run.step(gradient, gradient)
    assert len(np.unique(weights[0][:2])) > 1


@pytest.mark.cuda
def test_a_bad_index_on_one_replica_changes_neither(front, mirrored):
    run = Replicas(front, mirrored, [np.ones(3)], front.ours.Adam)
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        run.step([sparse([1], [0])], [sparse([1], [3])])
    assert_identical(run.weights(), [np.ones(3)])


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_fit_equals_one_device_and_is_flat(front, mirrored, policy):
    front.keras.mixed_precision.set_global_policy(policy)
    models = []
    for strategy in (tf.distribute.get_strategy(), mirrored):
        with strategy.scope():
            models.append(harness.table_model(front, 7001))
            inner = front.ours.SGD(0.1, 0.5, idle_rows="skip", **OPTIONS["together"])
            models[-1].compile(front.ours.LossScaleOptimizer(inner, initial_scale=64.0), "mse")
        models[-1].fit(*harness.table_data(), batch_size=16, epochs=2, shuffle=False, verbose=0)
    single, model = models
    assert_close(model.get_weights(), single.get_weights(), slack=1 if policy == "float32" else 100)
    assert_replicas_identical(mirrored, model.weights + front.state(model.optimizer))
    assert harness.table_sized(harness.train_step_graph(model), 7001) == []


def multi(optimizer):
    optimizers = harness.keras.optimizers
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizer))


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, multi], ids=["alone", "multi"])
def test_the_stock_wrapper_is_refused_before_the_first_step(mirrored, wrap):
    harness.keras.mixed_precision.set_global_policy("mixed_float16")
    with mirrored.scope():
        model = harness.table_model(KERAS_3)
        model.compile(wrap(tso.Adam()), "mse")
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"first replica.*tso.LossScaleOptimizer"):
        model.fit(*harness.table_data(), verbose=0)
    assert_identical(model.get_weights(), before)


@pytest.mark.cuda
def test_keras_2_trains_in_the_stock_wrapper_that_compile_adds(mirrored):
    front, models = harness.LEGACY, []
    front.keras.mixed_precision.set_global_policy("mixed_float16")
    for strategy in (tf.distribute.get_strategy(), mirrored):
        with strategy.scope():
            models.append(harness.table_model(front))
            models[-1].compile(front.ours.SGD(0.1), "mse")
            models[-1].optimizer._loss_scale.current_loss_scale.assign(64.0)
        with pytest.warns(UserWarning, match="was wrapped"), soft_placement():
            models[-1].fit(*harness.table_data(), batch_size=16, shuffle=False, verbose=0)
    assert_close(models[1].get_weights(), models[0].get_weights(), slack=100)
    assert (models[1].get_weights()[0] != harness.table_model(front).get_weights()[0]).any()
    assert_replicas_identical(mirrored, models[1].weights)


def test_an_eager_overflow_that_the_stock_wrapper_misses_is_skipped(mirrored):
    def make():
        return harness.keras.optimizers.LossScaleOptimizer(tso.SGD(), initial_scale=1.0)

    run = Replicas(KERAS_3, mirrored, [np.ones(2)], make, traced=False)
    with mirrored.scope():
        run.optimizer.build(run.variables)
    assert_identical(run.step([[1, 1]], [[1, INF]]), [np.ones(2)])


@pytest.mark.filterwarnings("error:.*was wrapped")
@pytest.mark.parametrize("scaled", [False, True])
def test_a_multi_optimizer_is_not_taken_for_the_stock_wrapper(mirrored, scaled):
    def make():
        optimizer = multi(tso.SGD(0.25))
        return tso.LossScaleOptimizer(optimizer, initial_scale=1.0) if scaled else optimizer

    run = Replicas(KERAS_3, mirrored, [np.ones(2)], make)
    with mirrored.scope():
        run.optimizer.build(run.variables)
    assert_identical(run.step([sparse([1], [0])], [sparse([1], [0])]), [[0.5, 1]])


def test_outside_a_replica(front, mirrored):
    run = Replicas(front, mirrored, [[1.0]], front.ours.SGD)
    with mirrored.scope(), pytest.raises(RuntimeError, match=r"strategy\.run"):
        run.optimizer.apply_gradients([(tf.ones(1), run.variables[0])])


@pytest.mark.cuda
def test_one_device_strategy(front, device):
    with tf.distribute.OneDeviceStrategy(f"{device}:1").scope():
        model = harness.table_model(front)
        model.compile(front.ours.Adam(0.05), "mse")
    losses = model.fit(*harness.table_data(), epochs=10, verbose=0).history["loss"]
    assert losses[-1] < 0.5 * losses[0]
