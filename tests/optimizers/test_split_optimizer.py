"""`SplitOptimizer`: its step, its choice of tables and its learning rate."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness, reference, saved_runs, split_runs
from support.harness import KERAS_3, RATE, assert_close, assert_identical, random_sparse, sparse
from support.replicas import Replicas, assert_replicas_identical

SHAPES = [(9, 3), (3, 2), (7, 2), (4,)]
DENSE_RATE = RATE / 4
each_dense = pytest.mark.parametrize("dense", [tso, keras.optimizers], ids=["ours", "stock"])


def initial():
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in SHAPES]


def gradients(rng):
    """For a table, a dense variable, a table and a dense variable."""
    return [rng.normal(size=s) if i % 2 else random_sparse(rng, s) for i, s in enumerate(SHAPES)]


def split_run(path, dense, name="RowwiseAdagrad", scale=None, select=("w0", "w2"), **arguments):
    def wrap(tables):
        optimizer = tso.SplitOptimizer(tables, dense, select)
        return tso.LossScaleOptimizer(optimizer, scale) if scale else optimizer

    return harness.Run(KERAS_3, path, name, initial(), wrap=wrap, **arguments)


class Expected:
    """Two references, of which the second is Adam."""

    def __init__(self, name="RowwiseAdagrad", tables=(), dense=(), scale=1.0):
        weights, shared = initial(), {"loss_scale_factor": scale}
        self.parts = [
            reference.Reference(name, weights[::2], RATE, **shared, **dict(tables)),
            reference.Reference("Adam", weights[1::2], DENSE_RATE, **shared, **dict(dense)),
        ]

    def step(self, gradients):
        for i, part in enumerate(self.parts):
            part.step(gradients[i::2])
        return self.weights()

    def weights(self, final=False):
        each = [p.averages if final and p.o.use_ema else p.weights for p in self.parts]
        return [each[i % 2][i // 2] for i in range(4)]


OPTIONS = [
    {},
    {"global_clipnorm": 0.5},
    {"clipvalue": 0.25, "weight_decay": 0.25},
    {"gradient_accumulation_steps": 2},
    {"gradient_accumulation_steps": 3, "clipnorm": 0.5},
    {"use_ema": True, "ema_momentum": 0.75},
    {"idle_rows": "update", "l2": 0.125},
]


@given(
    case=st.sampled_from(harness.CASES),
    of_tables=st.sampled_from(OPTIONS),
    of_dense=st.sampled_from(OPTIONS),
    stock=st.booleans(),
    scale=st.sampled_from([None, 4.0]),
    path=st.sampled_from([harness.FUSED_EAGER, harness.PORTABLE_EAGER]),
    seed=st.integers(0, 99),
)
def test_each_part_equals_its_reference(case, of_tables, of_dense, stock, scale, path, seed):
    name, of_tables, rng = case[0], case[1] | of_tables, np.random.default_rng(seed)
    kind = keras.optimizers.Adam if stock and "l2" not in of_dense else tso.Adam
    run = split_run(path, kind(DENSE_RATE, **of_dense), name, scale, **of_tables)
    expected = Expected(name, of_tables, of_dense, scale)
    for _ in range(4):
        step = gradients(rng)
        assert_close(run.step(*step).weights, expected.step(step))
    run.finalize()
    assert_close(run.weights, expected.weights(final=True))
    assert int(run.optimizer.iterations) == 4


@each_dense
def test_an_overflow_in_either_part_skips_both(path, dense):
    with tf.device(path.device):
        run = split_run(path, dense.Adam(DENSE_RATE), scale=4.0)
    rng, expected = np.random.default_rng(1), Expected(scale=4.0)
    step = gradients(rng)
    assert_close(run.step(*step).weights, expected.step(step))
    inner = run.optimizer.inner_optimizer
    before = run.weights + [v.numpy() for v in inner.variables]
    for culprit in (2, 3):
        step = gradients(rng)
        (step[2][0] if culprit == 2 else step[3])[0] = np.inf
        assert_identical(run.step(*step).weights + [v.numpy() for v in inner.variables], before)
    assert (int(run.optimizer.skipped_steps), float(run.optimizer.dynamic_scale)) == (2, 1)


@each_dense
@pytest.mark.parametrize("path", [harness.FUSED, harness.PORTABLE_EAGER], ids=str)
def test_a_bad_id_in_either_part_changes_nothing(path, dense):
    run = split_run(path, dense.Adam(DENSE_RATE), select=["w0"]).build()
    before = run.everything()
    for culprit in (0, 2):
        step = gradients(np.random.default_rng(0))
        step[culprit][1][1] = 99
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"w{culprit}"):
            run.step(*step)
        assert_identical(run.everything(), before)


@each_dense
def test_replicas_take_one_step(mirrored, dense):
    def make():
        parts = tso.RowwiseAdagrad(RATE), dense.Adam(DENSE_RATE, global_clipnorm=0.5)
        return tso.SplitOptimizer(*parts, ["table"], loss_scale_factor=2.0)

    run, rng = Replicas(KERAS_3, mirrored, [], make), np.random.default_rng(2)
    with mirrored.scope():
        names = ["table_0", "kernel", "table_1", "bias"]
        run.variables = [KERAS_3.variable(w, name=n) for w, n in zip(initial(), names, strict=True)]
    expected = Expected(dense={"global_clipnorm": 0.5}, scale=2.0)
    for _ in range(2):
        first, second = gradients(rng), gradients(rng)
        total = [
            a + b if i % 2 else sparse(np.r_[a[0], b[0]], np.r_[a[1], b[1]])
            for i, (a, b) in enumerate(zip(first, second, strict=True))
        ]
        assert_close(run.step(first, second), expected.step(total))
    before = run.weights()
    second[0][1][1] = 99
    with pytest.raises(tf.errors.InvalidArgumentError, match="table_0"):
        run.step(first, second)
    assert_identical(run.weights(), before)


@each_dense
def test_the_scaled_step_is_fused_and_flat(dense):
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = harness.table_model(KERAS_3, rows=5003)
    model.compile(tso.LossScaleOptimizer(tso.SplitOptimizer(tso.Adam(), dense.Adam())), "mse")
    graph = harness.train_step_graph(model)
    types = [op.type for op in graph.get_operations()]
    assert "TsoApply" in types and harness.table_sized(graph, 5003) == []
    assert types.count("If") + types.count("StatelessIf") == (dense is not tso)


@pytest.mark.parametrize("mode", ["graph", "xla", "mirrored"])
def test_fit_under_mixed_precision(mode, mirrored):
    keras.mixed_precision.set_global_policy("mixed_float16")

    def fit(strategy, **arguments):
        with strategy.scope():
            model = harness.table_model(KERAS_3)
            optimizer = tso.SplitOptimizer(tso.Adagrad(0.1), keras.optimizers.SGD(0.1, 0.5))
            model.compile(tso.LossScaleOptimizer(optimizer, 64.0), "mse", **arguments)
        model.fit(*harness.table_data(), batch_size=16, shuffle=False, verbose=0)
        assert model.optimizer.iterations.numpy() == 4
        return model

    plain = tf.distribute.get_strategy()
    strategy = mirrored if mode == "mirrored" else plain
    # Keras itself fails with several steps in a call on mirrored CPUs.
    model = fit(strategy, jit_compile=mode == "xla", steps_per_execution=1 + (mode != "mirrored"))
    assert_close(model.get_weights(), fit(plain, run_eagerly=True).get_weights(), slack=200)
    if mode == "mirrored":
        assert_replicas_identical(mirrored, model.weights + model.optimizer.variables)


def test_the_stock_scaler_warns_and_is_refused_on_replicas(mirrored):
    keras.mixed_precision.set_global_policy("mixed_float16")

    def model():
        model = harness.table_model(KERAS_3)
        model.compile(tso.SplitOptimizer(tso.Adam(), tso.Adam()), "mse")
        return model

    with pytest.warns(UserWarning, match="Keras's own LossScaleOptimizer"):
        harness.train_step_graph(model())
    with mirrored.scope():
        replicated = model()
    with pytest.raises(ValueError, match="first replica only"):
        harness.train_step_graph(replicated)


def test_deferred_steps_and_exclusions_from_decay():
    def fit(idle_rows):
        model = split_runs.two_tables()
        tables = tso.SGD(0.1, 0.5, weight_decay=0.5, idle_rows=idle_rows)
        optimizer = tso.SplitOptimizer(tables, keras.optimizers.SGD(0.1, weight_decay=0.5))
        optimizer.exclude_from_weight_decay([model.weights[1]])
        model.compile(tso.LossScaleOptimizer(optimizer, 4.0), "mse")
        before = model.get_weights()
        for start in (0, 4):
            model.train_on_batch(np.arange(start, start + 4).reshape(2, 2), np.ones(2))
        assert np.array_equal(harness.stored(model.weights[0])[11], before[0][11]) == (
            idle_rows == "defer"
        )
        model.optimizer.flush()
        assert_identical([harness.stored(model.weights[1])[11]], [before[1][11]])
        return [harness.stored(weight) for weight in model.weights]

    assert_close(fit("defer"), fit("update"))


@pytest.mark.parametrize("averaged", [(True, True), (True, False), (False, True)])
def test_swapping_in_the_averages(averaged):
    ema = [{"use_ema": each, "ema_momentum": 0.5} for each in averaged]
    model, swap = split_runs.two_tables(), keras.callbacks.SwapEMAWeights()
    parts = tso.SGD(0.1, **ema[0]), keras.optimizers.SGD(0.1, **ema[1])
    model.compile(tso.SplitOptimizer(*parts, ["items"]), "mse", run_eagerly=True)
    for seed in range(3):
        model.train_on_batch(*harness.table_data(4, among=12, seed=seed))
    swap.set_model(model)
    trained = model.get_weights()
    swap.on_test_begin()
    swapped = model.get_weights()
    swap.on_test_end()
    assert_close(model.get_weights(), trained)
    model.optimizer.finalize_variable_values(model.trainable_weights)
    assert_close(swapped, model.get_weights())
    assert [not np.array_equal(swapped[i], trained[i]) for i in (1, 2)] == list(averaged)


@each_dense
def test_a_part_without_variables_or_gradients(dense):
    step = gradients(np.random.default_rng(0))
    run = split_run(harness.FUSED_EAGER, dense.Adam(use_ema=True), "SGD", select=["w"])
    expected = reference.Reference("SGD", initial(), RATE)
    expected.step(step)
    run.step(*step).finalize()
    assert_close(run.weights, expected.weights)

    run = split_run(harness.FUSED_EAGER, dense.Adam(use_ema=True), "SGD")
    with pytest.warns(UserWarning, match="do not exist.*w1.*w3"):
        run.step(step[0], None, step[2], None).finalize()
    assert_close(run.weights[::2], expected.weights[::2])
    assert_close(run.weights[1::2], initial()[1::2])

    run = split_run(harness.FUSED_EAGER, dense.SGD(RATE), scale=1.0, select=["w9"])
    with pytest.warns(UserWarning, match=r"\['w9'\].*match no trainable variable.*w3"):
        assert_close(run.step(*step).weights, expected.weights)


def test_the_tables_of_our_layers_are_the_default():
    class Lazy(keras.layers.Layer):
        """Its table is made in a symbolic build, where variables have no value."""

        def __init__(self):
            super().__init__()
            self.inner = tso.layers.Embedding(5, 2)

        def build(self, shape):
            pass

        def call(self, ids):
            return self.inner(ids)

    lazy, head, stock = Lazy(), tso.layers.PartialFC(5), keras.layers.Embedding(5, 2)
    half, early, late = (
        tso.layers.Embedding(5, 2, **each) for each in ({"dtype": "bfloat16"}, {"lora_rank": 1}, {})
    )
    lazy(keras.Input((), dtype="int32"))
    for layer in (head, stock, half, early, late):
        layer.build((None, 2))
    late.enable_lora(1)
    tso.gather(stock.embeddings, [0])
    tables = [*lazy.weights, head.centers, *half.weights]
    tables += [early.lora_embeddings_a, late.lora_embeddings_a]
    others = [stock.embeddings, late.lora_embeddings_b, tf.Variable([1.0])]
    optimizer = tso.SplitOptimizer(tso.SGD(), tso.SGD())
    for _ in ("before the build", "after it"):
        parts = [optimizer._part_for(variable) for variable in tables + others]
        assert parts == [optimizer.tables] * 5 + [optimizer.dense] * 3
        optimizer.build(tables + others)
    with pytest.warns(UserWarning, match="found no trainable table"):
        tso.SplitOptimizer(tso.SGD(), tso.SGD()).build(others)


def rates(optimizer):
    return [float(each.learning_rate) for each in (optimizer.tables, optimizer.dense)]


@each_dense
def test_the_rates_keep_their_proportion(dense):
    optimizer = tso.SplitOptimizer(tso.SGD(0.05), dense.SGD(0.001))
    start = rates(optimizer)
    for value in (0, 1e-44, 0.0, np.float32(0.3), tf.constant(0.7), keras.Variable(0.1), 0.001):
        optimizer.learning_rate = value
    assert rates(optimizer) == start
    optimizer.tables.learning_rate = 0.004
    optimizer.learning_rate = optimizer.learning_rate * 2
    assert rates(optimizer) == pytest.approx([0.008, 0.002])
    assert not hasattr(optimizer.learning_rate, "assign")


def test_the_callbacks_that_set_the_rate():
    model, optimizer = split_runs.two_tables(), tso.SplitOptimizer(tso.SGD(1.0), tso.SGD(0.25))
    model.compile(tso.LossScaleOptimizer(optimizer, 4.0), "mse")
    data, before = harness.table_data(8, among=12), saved_runs.state(model)[:4]
    warm_up = keras.callbacks.LearningRateScheduler(lambda epoch: epoch / 8)
    model.fit(*data, callbacks=[warm_up], verbose=0)
    assert_identical(model.get_weights(), before)
    model.fit(*data, initial_epoch=1, epochs=2, callbacks=[warm_up], verbose=0)
    assert rates(optimizer) == [0.5, 0.125]
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)
    history = model.fit(*data, epochs=2, callbacks=[plateau], verbose=0).history
    assert (history["learning_rate"], rates(optimizer)) == ([0.125, 0.125], [0.25, 0.0625])


def test_each_part_follows_its_schedule():
    halving, thirding = (keras.optimizers.schedules.ExponentialDecay(1.0, 1, r) for r in (0.5, 0.3))
    optimizer = tso.SplitOptimizer(tso.SGD(halving), keras.optimizers.SGD(thirding), ["table"])
    variables = [keras.Variable([0.0], name=name) for name in ("table", "bias")]
    for _ in range(2):
        optimizer.apply([tf.ones(1)] * 2, variables)
    assert_close([v.numpy() for v in variables], [[-1.5], [-1.3]])
    assert float(optimizer.learning_rate) == pytest.approx(0.09)


@pytest.mark.parametrize(
    "tables, dense, value, error, message",
    [
        (lambda: 0.5, 0.5, 0.1, TypeError, "`tables` follows a schedule"),
        (0.5, lambda: 0.5, 0.1, TypeError, "`dense` follows a schedule"),
        (0.5, 0.5, lambda: 0.5, TypeError, "only be set to a number"),
        (0.5, 0.5, -1.0, ValueError, "at least 0"),
        (0.5, 0.0, 0.1, ValueError, "no proportion"),
        (0.0, 0.0, 0.1, ValueError, "no proportion"),
    ],
)
def test_a_rate_that_cannot_be_set(tables, dense, value, error, message):
    optimizer = tso.SplitOptimizer(tso.SGD(tables), tso.SGD(dense))
    before = rates(optimizer)
    with pytest.raises(error, match=message):
        optimizer.learning_rate = value
    assert rates(optimizer) == before


def test_bad_arguments():
    same, built = tso.SGD(), tso.SGD()
    built.build([tf.Variable([1.0])])
    for arguments, error, message in [
        ({"select": "items"}, TypeError, "list of strings"),
        ({"select": [1]}, TypeError, "list of strings"),
        ({"select": []}, ValueError, "is empty"),
        ({"select": ["("]}, ValueError, "not a regular expression"),
        ({"tables": same, "dense": same}, ValueError, "same object"),
        ({"tables": keras.optimizers.SGD()}, TypeError, "one of this package's"),
        ({"dense": "adam"}, TypeError, "must be a Keras 3 optimizer"),
        ({"tables": tso.LossScaleOptimizer(tso.SGD())}, TypeError, "Wrap the whole"),
        ({"dense": tso.SplitOptimizer(tso.SGD(), tso.SGD())}, TypeError, "single optimizer"),
        ({"dense": tso.SGD(loss_scale_factor=2)}, ValueError, "share one loss"),
        ({"dense": built}, ValueError, "built already"),
        ({"loss_scale_factor": 0}, ValueError, "above 0"),
    ]:
        with pytest.raises(error, match=message):
            tso.SplitOptimizer(**{"tables": tso.SGD(), "dense": tso.SGD()} | arguments)


def test_bad_use():
    run = split_run(harness.FUSED_EAGER, keras.optimizers.SGD()).build()
    optimizer, bias = run.optimizer, run.variables[3]
    with pytest.raises(ValueError, match="passed twice"):
        optimizer.apply([tf.ones(4)] * 2, [bias, bias])
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.apply([tf.ones(4)] * 2, [bias, tf.Variable(tf.ones(4))])
    with pytest.raises(AttributeError, match="its own `clipnorm`"):
        optimizer.clipnorm = 1.0
    with pytest.raises(AttributeError, match="cannot be replaced"):
        optimizer.dense = tso.SGD()
    with pytest.raises(RuntimeError, match=r"in a `tf\.function`"):
        tf.function(lambda: setattr(optimizer, "learning_rate", 0.1), autograph=False)()
    assert_close(run.weights, initial())
