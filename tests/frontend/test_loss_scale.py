"""Loss scaling and 16-bit training on one device."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, reference
from support.harness import KERAS_3, Run, assert_close, assert_identical, random_sparse, sparse
from support.loss_scaling import INF, scale_of, scaled_run
from support.options import OPTIONS


def inner_state(run):
    """Weights and all the inner optimizer's variables, except Keras 2's count of calls."""
    state = run.front.state(run.optimizer.inner_optimizer)[run.front.is_legacy :]
    return run.weights + [harness.as_array(variable) for variable in state]


def test_it_is_the_keras_class_so_compile_leaves_it(front, recwarn):
    front.keras.mixed_precision.set_global_policy("mixed_float16")
    optimizer = front.ours.LossScaleOptimizer(front.ours.Adam())
    model = harness.table_model(front)
    model.compile(optimizer, "mse")
    model.train_on_batch(*harness.table_data())
    assert isinstance(optimizer, front.keras.mixed_precision.LossScaleOptimizer)
    assert model.optimizer is optimizer
    assert not [w for w in recwarn if "LossScaleOptimizer" in str(w.message)]


@pytest.mark.parametrize(
    "name, options", [("NovoGrad", OPTIONS["together"]), ("RowwiseAdagrad", {}), ("Adam", {})]
)
def test_a_skipped_step_leaves_no_trace(front, path, name, options):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(9, 2)), rng.normal(size=2)]
    run = scaled_run(front, path, name, weights, scale=1024.0, **options)
    expected = reference.Reference(name, weights, harness.RATE, front.is_legacy, **options)
    for step in range(8):
        (values, ids, _), dense = gradients = random_sparse(rng, (9, 2)), rng.normal(size=2)
        scale = scale_of(run.optimizer)
        if step in (1, 4):
            before = inner_state(run)
            run.step(sparse(values * scale, ids), [scale, INF if step == 1 else np.nan])
            assert_identical(inner_state(run), before)
            assert scale_of(run.optimizer) == scale / 2
            if front.is_legacy and not options:
                expected.calls += 1  # Keras 2 counts it, and so Adam's bias correction does.
        else:
            expected.step(gradients)
            assert_close(
                run.step(sparse(values * scale, ids), dense * scale).weights, expected.weights
            )
    assert int(run.optimizer.skipped_steps) == 2
    counted = 8 if front.is_legacy else 6 // options.get("gradient_accumulation_steps", 1)
    assert int(run.optimizer.iterations.numpy()) == counted


@pytest.mark.parametrize("values", [[INF, 1], [2e38, 2e38], [INF, -INF]])
@pytest.mark.parametrize("stock", [False, True])
def test_finiteness_is_that_of_the_sum(front, path, values, stock):
    run = scaled_run(front, path, "Adam", scale=1.0, stock=stock, build_in_trace=values == [INF, 1])
    run.step(sparse(values, [0, 0]))
    assert run.weights[0].tolist() == [1, 1, 1]
    assert int(run.optimizer.skipped_steps) == 1


@pytest.mark.parametrize("dtype, large", [("float32", 1e30), ("float64", 1e200)])
def test_a_large_finite_gradient_is_not_skipped(path, dtype, large):
    run = scaled_run(KERAS_3, path, dtype=dtype, clipvalue=1.0).step(sparse([large], [0]))
    assert run.weights[0].tolist() == [1 - harness.RATE, 1, 1]


def test_the_scale_stops_at_1_and_says_so_once(front, path):
    run = scaled_run(front, path, scale=2.0**15)
    with pytest.warns(UserWarning, match="skipped with the loss scale at its floor") as caught:
        for _ in range(142):
            run.step(sparse([INF], [0]))
    assert len([w for w in caught if "floor" in str(w.message)]) == 1
    assert (scale_of(run.optimizer), int(run.optimizer.skipped_steps)) == (1, 142)
    assert run.step(sparse([1], [0])).weights[0].tolist() == [1 - harness.RATE, 1, 1]


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_says_when_it_is_stuck(front, steps_per_execution):
    model = harness.table_model(front)
    optimizer = front.ours.LossScaleOptimizer(front.ours.SGD(), initial_scale=2.0)
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    x, y = harness.table_data(128)
    with pytest.warns(UserWarning, match="at its floor"):
        model.fit(x, y * np.nan, batch_size=1, verbose=0)


def test_the_scale_grows_and_stays_finite(front, path):
    run = scaled_run(front, path, growth=2, build_in_trace=True)
    scales = [scale_of(run.step(sparse([g], [0])).optimizer) for g in (0, 0, 0, INF, 0, 0)]
    assert scales == [4, 8, 8, 4, 4, 8]
    run = scaled_run(front, path, scale=2.0**15, growth=1)
    for _ in range(113):
        run.step(sparse([0], [0]))
    assert scale_of(run.optimizer) == 2**32


def test_a_stock_optimizer_gets_summed_indexed_slices(front):
    seen = []

    class Spy(front.stock.SGD):
        def update_step(self, gradient, *_):
            seen.append((gradient.values.numpy().tolist(), gradient.indices.numpy().tolist()))

        def _resource_apply_sparse_duplicate_indices(self, values, _, indices, **__):
            self.update_step(tf.IndexedSlices(values, indices))

    optimizer = front.ours.LossScaleOptimizer(Spy(), initial_scale=4.0)
    optimizer.scale_loss(1.0)
    gradient = harness.to_tensorflow(sparse([4, 8, 4], [2, 0, 2]), "float32")
    optimizer.apply_gradients([(gradient, front.variable(np.ones(3)))])
    assert seen == [([2, 2], [2, 0])]


@pytest.mark.parametrize("loop", ["keras 3", "keras 2", "only looks"])
def test_every_way_to_write_a_loop_unscales_once(front, path, loop):
    w = front.variable(np.ones(3))
    optimizer = front.ours.LossScaleOptimizer(front.ours.SGD(0.25))

    def step():
        with tf.GradientTape() as tape:
            scale = optimizer.get_scaled_loss if loop == "keras 2" else optimizer.scale_loss
            loss = scale(tf.reduce_sum(tso.gather(w, [0])))
        gradients = tape.gradient(loss, [w])
        if loop != "keras 3":
            unscaled = optimizer.get_unscaled_gradients([*gradients, None])
            assert isinstance(unscaled[0], tf.IndexedSlices) and unscaled[1] is None
            gradients = unscaled[:1] if loop == "keras 2" else gradients
        optimizer.apply_gradients(zip(gradients, [w], strict=True))

    for run in (step, path.compile(step)):
        run()
    assert w.numpy().tolist() == [0.5, 1, 1]


def test_gradients_that_went_through_get_unscaled_gradients_are_recognised(front):
    run = scaled_run(front, harness.FUSED_EAGER, weights=[[1], [1]], learning_rate=0.25)
    gradients = [tf.constant([4.0]), tf.constant([4.0])]
    run.optimizer.get_unscaled_gradients(gradients[:1])
    run.apply(gradients)
    unscaled = run.optimizer.get_unscaled_gradients(gradients)
    run.optimizer.scale_loss(1.0)
    run.apply(unscaled)
    with pytest.raises(ValueError, match="all of them scaled or all of them unscaled"):
        run.apply([unscaled[0], gradients[1]])
    assert_identical(run.weights, [[0.5], [0.5]])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("loop", ["keras 3", "keras 2", "looks", "looks first", "unscales"])
def test_a_loop_that_changes_its_gradients(front, loop, traced):
    w = front.variable(np.ones(3))
    optimizer = front.ours.LossScaleOptimizer(front.ours.SGD(0.25))

    def step(**told):
        if loop == "looks first":
            optimizer.get_unscaled_gradients([tf.ones(3)])
        with tf.GradientTape() as tape:
            scale = optimizer.get_scaled_loss if loop == "keras 2" else optimizer.scale_loss
            loss = scale(tf.reduce_sum(tso.gather(w, [0])))
        gradients = tape.gradient(loss, [w])
        if loop not in ("keras 3", "looks first"):
            unscaled = optimizer.get_unscaled_gradients(gradients)
            gradients = gradients if loop == "looks" else unscaled
        optimizer.apply_gradients([(tf.clip_by_norm(gradients[0], 1e9), w)], **told)

    wrap, told = functools.partial(tf.function, autograph=False) if traced else lambda f: f, {}
    if not loop.startswith("keras"):
        with pytest.raises(ValueError, match="`scaled=True`"):
            wrap(step)()
        told = {"scaled": loop != "unscales"}
    step = wrap(step)
    for _ in range(2):
        step(**told)
    assert_close([w.numpy()], [[0.5, 1, 1]])


def fit_mixed(front, policy, optimizer, **compile_arguments):
    front.keras.mixed_precision.set_global_policy(policy)
    model = harness.table_model(front, 7001)
    model.compile(optimizer, "mse", **compile_arguments)
    model.fit(*harness.table_data(), batch_size=16, shuffle=False, verbose=0)
    return model


@functools.cache
def weights_in_float32(front, device):
    with harness.fitting_on(device):
        return fit_mixed(front, "float32", front.ours.SGD(0.1)).get_weights()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_mixed_precision_end_to_end(front, device, policy, jit_compile):
    expected = weights_in_float32(front, device)
    with harness.fitting_on(device):
        optimizer = front.ours.LossScaleOptimizer(front.ours.SGD(0.1), initial_scale=256.0)
        model = fit_mixed(front, policy, optimizer, jit_compile=jit_compile)
        graph = harness.train_step_graph(model, jit_compile)
    assert model.get_weights()[0].dtype == np.float32
    assert_close(model.get_weights(), expected, slack=500)
    assert harness.table_sized(graph, 7001) == []


def test_the_stock_wrapper_that_compile_adds_scales_once_and_warns_once(front):
    expected = weights_in_float32(front, "CPU")
    with pytest.warns(UserWarning, match=r"Fix: `model.compile\(optimizer=tso\.") as caught:
        model = fit_mixed(front, "mixed_float16", front.ours.SGD(0.1))
    assert len([w for w in caught if "LossScaleOptimizer" in str(w.message)]) == 1
    assert_close(model.get_weights(), expected, slack=500)


@pytest.mark.filterwarnings("ignore:SGD was wrapped")
def test_an_overflow_that_the_stock_wrapper_misses_is_not_applied(front):
    def wrap(inner):
        return front.keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=1.0)

    run = Run(front, harness.FUSED, "SGD", [np.ones(2)], wrap=wrap)
    run.function([tf.IndexedSlices(tf.fill([2], 2e38), tf.constant([0, 0]), tf.constant([2]))])
    assert run.weights[0].tolist() == [1, 1]


def test_around_a_multi_optimizer():
    def wrap(inner):
        mapping = keras.optimizers.OptimizerMap(inner, {"w1": keras.optimizers.SGD(0.5)})
        return tso.LossScaleOptimizer(keras.optimizers.MultiOptimizer(mapping), initial_scale=4.0)

    run = Run(KERAS_3, harness.FUSED, "SGD", [np.ones(2)] * 2, 0.25, wrap=wrap)
    run.step(sparse([4], [0]), sparse([INF], [0])).step(sparse([2], [0]), sparse([2], [0]))
    assert [w.tolist() for w in run.weights] == [[0.75, 1], [0.5, 1]]


@pytest.mark.parametrize("arguments", [{"initial_scale": 0.5}, {"dynamic_growth_steps": 0}])
def test_bad_arguments(front, arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` must be"):
        front.ours.LossScaleOptimizer(front.ours.SGD(), **arguments)


def test_keras_2_with_a_fixed_scale():
    w = tf.Variable([1.0])
    optimizer = tso.legacy.LossScaleOptimizer(tso.legacy.SGD(0.25), False, 8.0)
    optimizer.minimize(lambda: tf.reduce_sum(tso.gather(w, [0])), [w])
    assert (w.numpy().tolist(), int(optimizer.skipped_steps)) == ([0.75], 0)


ON_ONE_DEVICE = {
    "mirrored": lambda: tso.distribute.MirroredStrategy(["CPU:0"]),
    "one_device": lambda: tf.distribute.OneDeviceStrategy("CPU:0"),
}


class Hooked(tso.legacy.SGD):
    def _resource_apply_dense(self, grad, var, apply_state=None):
        return super()._resource_apply_dense(grad, var, apply_state)


#: Those that write in a branch, where Keras then asks the strategy for a merge.
IN_A_BRANCH = {
    "stock": (KERAS_3, lambda: keras.optimizers.SGD(1.0)),
    "split": (KERAS_3, lambda: tso.SplitOptimizer(tso.SGD(1.0), keras.optimizers.SGD(1.0))),
    "legacy_stock": (harness.LEGACY, lambda: harness.LEGACY.stock.SGD(1.0)),
    "legacy_hooked": (harness.LEGACY, lambda: Hooked(1.0)),
}


@pytest.mark.parametrize("inner", IN_A_BRANCH)
@pytest.mark.parametrize("strategy", ON_ONE_DEVICE)
def test_a_strategy_of_one_device_trains_an_optimizer_in_a_branch(strategy, inner):
    front, make = IN_A_BRANCH[inner]
    with ON_ONE_DEVICE[strategy]().scope():
        model = harness.table_model(front)
        model.compile(front.ours.LossScaleOptimizer(make(), initial_scale=8.0), "mse")
    table, kernel, bias = before = [w.astype(np.float64) for w in model.get_weights()]
    ids, targets = harness.table_data(4)
    rows = table[ids].reshape(4, -1)
    slope = (rows @ kernel + bias - targets) / 2
    expected = reference.Reference("SGD", before, 1.0)
    of_rows = harness.sparse((slope @ kernel.T).reshape(8, -1), ids.ravel())
    expected.step([of_rows, rows.T @ slope, slope.sum(0)])
    overflowing = np.r_[ids, ids], np.r_[targets * INF, targets]
    model.fit(*overflowing, batch_size=4, shuffle=False, verbose=0)
    assert_close(model.get_weights(), expected.weights)
    assert scale_of(model.optimizer) == 4
