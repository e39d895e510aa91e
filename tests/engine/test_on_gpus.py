"""Outside XLA, each GPU's part of a step is one or two compiled calls."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import as_on_gpus, cuda, harness, placed, reference
from support.as_on_gpus import compiled_calls_of, counted_ops, each_path, two_gpus, waits_in_a_row
from support.gpu_kernels import missing, needs_registry
from support.harness import KERAS_3, LEGACY, RATE, assert_close, assert_identical, random_sparse
from support.options import OPTIONS, drawn_options
from support.replicas import Replicas, assert_replicas_identical

ROWS, WIDTH = 20_000, 16
ONE_GPU = tf.distribute.OneDeviceStrategy("CPU:1")
ONE_CALL = [("tso_write", "1"), ("tso_write", "2")]
TWO_CALLS = [("tso_measure", "1"), ("tso_measure", "2"), *ONE_CALL]


@pytest.fixture(autouse=True)
def _gpus():
    with as_on_gpus.scope():
        yield


def calls_of_step(graph):
    return [call for call in compiled_calls_of(graph) if call[0] in ("tso_measure", "tso_write")]


def scaled(inner):
    return tso.LossScaleOptimizer(inner, 8)


def bag_model(tables, fused, length=8, rows=ROWS, **arguments):
    ids = [keras.Input((length,), dtype="int64", ragged=length is None) for _ in range(tables)]
    bags = [tso.layers.EmbeddingBag(rows, WIDTH, **arguments)(each) for each in ids]
    joined = keras.layers.Concatenate()(bags) if bags[1:] else bags[0]
    model = keras.Model(ids, keras.layers.Dense(1)(joined))
    model.compile(tso.LossScaleOptimizer(tso.Adam(fused=fused)), "mse", jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    return model


def graph_of(model, batch=64):
    ids = tuple(tf.TensorSpec([batch, 8], tf.int64) for _ in model.inputs)
    step = tf.function(
        lambda data: model.distribute_strategy.run(model.train_step, (data,)), autograph=False
    )
    return step.get_concrete_function((ids, tf.TensorSpec([batch, 1]))).graph


@each_path
def test_a_step_has_few_ops_and_a_further_table_adds_little(fused):
    keras.mixed_precision.set_global_policy("mixed_float16")
    with ONE_GPU.scope():
        graphs = [graph_of(bag_model(tables, fused)) for tables in (1, 2, 3)]
    one, two, three = (len(counted_ops(graph)) for graph in graphs)
    assert one <= 110
    assert three - two <= 15 and three - one <= 30
    assert [len(compiled_calls_of(graph)) for graph in graphs] == [2, 3, 4]
    assert calls_of_step(graphs[-1]) == ONE_CALL[:1]
    assert ("Update" in cuda.kernels_in(graphs[0])) == (fused is None)


@needs_registry
@each_path
@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_the_host_waits_once_and_no_id_gets_a_row_of_gradient(fused, placement):
    with two_gpus().scope():
        graph = graph_of(bag_model(2, fused, placement=placement, mask_zero=True), batch=None)
    assert calls_of_step(graph) == (ONE_CALL if placement == "replicated" else TWO_CALLS)
    assert waits_in_a_row(graph) == 1
    calls = [op for op in counted_ops(graph) if as_on_gpus.is_compiled_call(op)]
    assert not [x for op in calls for x in op.inputs if "tso_picks" in x.name]
    assert harness.table_sized(graph, ROWS // 2) == []
    assert missing(filter(as_on_gpus.is_off_host, counted_ops(graph))) == set()


@each_path
def test_200_ragged_batches_compile_few_programs(fused):
    """Each table's number of ids varies on its own."""
    rng = np.random.default_rng(0)

    def batches():
        for size in [1, *rng.integers(1, 200, 199)]:
            lengths = (rng.integers(0, rng.integers(1, 12), size) for _ in range(3))
            bags = (
                tf.RaggedTensor.from_row_lengths(rng.integers(0, 9, n.sum()), n) for n in lengths
            )
            yield tuple(bags), tf.ones([size, 1])

    with ONE_GPU.scope():
        model = bag_model(3, fused, length=None, rows=9)
    spec = (tf.RaggedTensorSpec([None, None], tf.int64),) * 3, tf.TensorSpec([None, 1])
    step = tf.function(model.train_step, input_signature=[spec], autograph=False)
    with as_on_gpus.counting_programs() as programs:
        for batch in batches():
            step(batch)
    assert int(model.optimizer.iterations) + int(model.optimizer.skipped_steps) == 200
    assert len(programs) == 4
    assert all(2 <= len(shapes) <= 12 for shapes in programs)


@each_path
@pytest.mark.parametrize(
    "placement, name, option, calls",
    [
        ("replicated", "NovoGrad", "together", ONE_CALL),
        ("sharded", "Adam", "clipnorm", TWO_CALLS),
        ("sharded", "NovoGrad", "global_clipnorm", TWO_CALLS),
        ("sharded", "Adam", "ema", TWO_CALLS),
        ("host", "Adam", "global_clipnorm", TWO_CALLS),
        ("host", "Adam", "together", []),
    ],
)
def test_overflows_bad_ids_and_short_batches(fused, placement, name, option, calls):
    arguments = OPTIONS[option] | {"fused": fused}
    loop = placed.Loop(two_gpus(), placement, name, arguments, True, scaled)
    loop.step([0, 1, 2, 4])
    loop.step([0, 1, 2, 5], factor=np.inf)
    before = placed.state(loop.optimizer)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Index\W+13\W.*has 13 rows"):
        loop.step([0, 1, 2, placed.ROWS])
    assert_identical(placed.state(loop.optimizer), before)
    loop.run()
    assert int(loop.optimizer.skipped_steps.numpy()) == 1
    assert_replicas_identical(two_gpus(), loop.variables[placement != "replicated" :])
    assert calls_of_step(loop.function.get_concrete_function().graph) == calls


@each_path
def test_shards_that_share_no_scalar_take_one_call(fused):
    arguments = {"idle_rows": "defer", "weight_decay": 0.25, "fused": fused}
    loop = placed.Loop(two_gpus(), "sharded", "Adam", arguments, traced=True)
    loop.run()
    assert calls_of_step(loop.function.get_concrete_function().graph) == ONE_CALL


def halves(rng, counts, axis=0):
    """Each replica's gradients, and their sum."""
    parts = [[random_sparse(rng, (9, 7), count, axis), rng.normal(size=5)] for count in counts]
    (first, one), (second, other) = parts
    rows = np.concatenate([first[0], second[0]], axis), np.r_[first[1], second[1]], axis
    return parts, [rows, one + other]


WEIGHTS = [np.random.default_rng(0).normal(size=shape) for shape in [(9, 7), (5,)]]


@each_path
@settings(max_examples=4)
@given(drawn_options(), st.sampled_from([0, 1]), st.integers(0, 700))
def test_drawn_options_on_two_gpus(fused, options, axis, count):
    options, rng = {"idle_rows": "skip"} | options, np.random.default_rng(count)
    run = Replicas(KERAS_3, two_gpus(), WEIGHTS, lambda: tso.Adam(RATE, fused=fused, **options))
    run.build()
    expected = reference.Reference("Adam", WEIGHTS, RATE, **options)
    for _ in range(3):
        parts, total = halves(rng, (count, 3), axis)
        expected.step(total)
        assert_close(run.step(*parts), expected.weights)
    assert calls_of_step(run.graph(*parts)) == ONE_CALL


class WithHook(tso.legacy.SGD):
    def _resource_apply_dense(self, grad, var, apply_state=None):
        return super()._resource_apply_dense(grad, var, apply_state)


@each_path
@pytest.mark.parametrize("kind, calls", [(tso.legacy.SGD, ONE_CALL), (WithHook, [])])
def test_keras_2_takes_the_same_way_unless_a_hook_is_overridden(fused, kind, calls):
    def make():
        return tso.legacy.LossScaleOptimizer(kind(RATE, fused=fused), initial_scale=1.0)

    run, expected = (
        Replicas(LEGACY, two_gpus(), WEIGHTS, make),
        reference.Reference("SGD", WEIGHTS, RATE),
    )
    run.build()
    parts, total = halves(np.random.default_rng(0), (4, 3))
    expected.step(total)
    assert_close(run.step(*parts), expected.weights)
    assert calls_of_step(run.graph(*parts)) == calls
    parts[1][1][0] = np.inf
    assert_close(run.step(*parts), expected.weights)
    assert (int(run.optimizer.iterations.numpy()), int(run.optimizer.skipped_steps.numpy())) == (
        2,
        1,
    )


@each_path
@pytest.mark.parametrize("bad", [-1, 9, tso.checks.MASKED])
def test_a_bad_index_in_a_gradient_raises_and_changes_nothing(fused, bad):
    run = Replicas(KERAS_3, two_gpus(), WEIGHTS, lambda: scaled(tso.Adam(RATE, fused=fused)))
    run.build()
    before = [harness.as_array(v) for v in (*run.variables, *run.optimizer.variables)]
    parts, _ = halves(np.random.default_rng(0), (4, 3))
    parts[1][0][1][1] = bad
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"\[{bad}\].*has 9 rows"):
        run.step(*parts)
    assert_identical(map(harness.as_array, (*run.variables, *run.optimizer.variables)), before)


@each_path
def test_a_bad_id_changes_nothing_though_the_gradient_needs_no_row(fused):
    with ONE_GPU.scope():
        layer = tso.layers.EmbeddingBag(9, 7, weights=WEIGHTS[0])
        optimizer = tso.SGD(RATE, fused=fused)
        optimizer.build(layer.weights)

    @tf.function(autograph=False)
    def step(ids):
        with tf.GradientTape() as tape:
            rows = layer(ids)
        optimizer.apply(tape.gradient(rows, layer.weights, tf.ones([1, 7])), layer.weights)

    for _ in range(20):
        with pytest.raises(tf.errors.InvalidArgumentError, match="has 9 rows"):
            step(tf.constant([[1, 9]]))
    assert_close(layer.get_weights(), WEIGHTS[:1])
    assert int(optimizer.iterations) == 0


@each_path
def test_a_step_in_a_branch_takes_the_gradient_of_a_lookup_outside_it(fused):
    with ONE_GPU.scope():
        layer = tso.layers.EmbeddingBag(9, 7, combiner="sum", weights=WEIGHTS[0])
        optimizer = tso.SGD(1.0, fused=fused)
        optimizer.build(layer.weights)

    @tf.function(autograph=False)
    def step(ids, is_due):
        with tf.GradientTape() as tape:
            rows = layer(ids)
        gradients = tape.gradient(rows, layer.weights)
        tf.cond(is_due, lambda: optimizer.apply(gradients, layer.weights), lambda: None)

    with pytest.raises(tf.errors.InvalidArgumentError, match="has 9 rows"):
        step(tf.constant([[1, 1, 9]]), tf.constant(True))
    for is_due in (False, True):
        step(tf.constant([[1, 1, 4]]), tf.constant(is_due))
    assert_close(layer.get_weights(), [WEIGHTS[0] - np.bincount([1, 1, 4], minlength=9)[:, None]])


def test_a_constraint_that_xla_cannot_compile_leaves_out_only_its_variable():
    class Halved(keras.constraints.Constraint):
        def __call__(self, w):
            return tf.ensure_shape(tf.numpy_function(lambda w: w / 2, [w], w.dtype), w.shape)

    with ONE_GPU.scope():
        constraints = Halved(), keras.constraints.NonNeg()
        weights = [KERAS_3.variable([4.0, 0.0], constraint=each) for each in constraints]
        optimizer = scaled(tso.SGD(1.0, fused=False))
        optimizer.build(weights)
    step = tf.function(lambda: optimizer.apply([tf.fill([2], 8.0)] * 2, weights), autograph=False)
    step()
    assert [w.numpy().tolist() for w in weights] == [[1.5, -0.5], [3.0, 0.0]]
    assert calls_of_step(step.get_concrete_function().graph) == TWO_CALLS[::2]


@each_path
def test_a_stock_optimizer_for_the_dense_weights_skips_with_the_tables(fused):
    def make():
        tables = tso.SGD(RATE, fused=fused)
        return tso.LossScaleOptimizer(tso.SplitOptimizer(tables, keras.optimizers.SGD(RATE)), 2)

    loop = placed.Loop(two_gpus(), "replicated", "SGD", {}, True, lambda _: make())
    loop.step([0, 1, 2, 5], factor=np.inf)
    loop.run()
    assert calls_of_step(loop.function.get_concrete_function().graph) == TWO_CALLS
