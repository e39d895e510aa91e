"""What a step needs on GPUs, tried on CPUs. The first CPU is the host, and two others are GPUs."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import as_on_gpus, cuda, harness, reference
from support.as_on_gpus import each_path, is_off_host, two_gpus
from support.clusters import fits
from support.gpu_kernels import missing, needs_registry
from support.harness import KERAS_3, LEGACY, RATE, assert_close, random_sparse
from support.replicas import Replicas, assert_replicas_identical

WEIGHTS = [np.random.default_rng(0).normal(size=shape) for shape in [(9, 7), (5,)]]


@pytest.fixture(autouse=True)
def _gpus():
    with as_on_gpus.scope():
        yield


def without_kernels(graph):
    """XLA's own ops, which launch the CUDA kernels, need none."""
    ops = filter(is_off_host, harness.all_operations(graph))
    return missing(op for op in ops if not op.type.startswith("Xla"))


def assert_runs_on_gpus(graph, fused):
    assert without_kernels(graph) == set()
    assert ("Update" in cuda.kernels_in(graph)) == (fused is None)


def train(front, make, expected):
    """Two steps on two replicas, whose copies must keep the same bits. Returns the step's graph."""
    run, rng = Replicas(front, two_gpus(), WEIGHTS, make), np.random.default_rng(1)
    run.build()
    for _ in range(2):
        halves = [[random_sparse(rng, (9, 7), count), rng.normal(size=5)] for count in (4, 3)]
        (first, _), (second, _) = halves
        joined = harness.sparse(np.r_[first[0], second[0]], np.r_[first[1], second[1]])
        expected.step([joined, halves[0][1] + halves[1][1]])
        assert_close(run.step(*halves), expected.weights)
    return run.graph(*halves)


class ByRows:
    def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
        return super()._resource_apply_sparse(grad, var, indices, apply_state)


class AllAtOnce:
    def _transform_gradients(self, pairs):
        return super()._transform_gradients(pairs)


@each_path
@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
def test_copies_keep_the_same_bits_though_only_the_first_is_measured(option, fused):
    def make():
        return tso.NovoGrad(RATE, idle_rows="skip", fused=fused, **{option: 0.5})

    train(KERAS_3, make, reference.Reference("NovoGrad", WEIGHTS, RATE, **{option: 0.5}))


@needs_registry
@each_path
@pytest.mark.parametrize("mixin", [ByRows, AllAtOnce])
def test_a_subclass_with_hooks_trains(mixin, fused):
    def make():
        kind = type("Hooked", (mixin, tso.legacy.NovoGrad), {})
        inner = kind(RATE, idle_rows="skip", fused=fused, clipnorm=0.5)
        return tso.legacy.LossScaleOptimizer(inner)

    expected = reference.Reference("NovoGrad", WEIGHTS, RATE, True, clipnorm=0.5)
    assert_runs_on_gpus(train(LEGACY, make, expected), fused)


@each_path
@pytest.mark.parametrize("mixin", [ByRows, AllAtOnce])
def test_a_hook_takes_a_gradient_of_unknown_shape(mixin, fused):
    with tf.device("CPU:1"):
        table = LEGACY.variable(WEIGHTS[0])
    optimizer = type("Hooked", (mixin, tso.legacy.SGD), {})(RATE, fused=fused, clipnorm=0.5)

    @tf.function(input_signature=[tf.TensorSpec(None), tf.TensorSpec([None], tf.int64)])
    def step(values, ids):
        optimizer.apply_gradients([(tf.IndexedSlices(values, ids), table)])

    gradient = random_sparse(np.random.default_rng(0), (9, 7))
    step(gradient[0].astype(np.float32), gradient[1])
    expected = reference.Reference("SGD", WEIGHTS[:1], RATE, True, clipnorm=0.5)
    expected.step([gradient])
    assert_close([table], expected.weights)


@needs_registry
def test_the_scaler_gives_a_stock_optimizer_no_op_without_a_kernel(front):
    def make():
        optimizer = front.ours.LossScaleOptimizer(front.stock.SGD(RATE), initial_scale=1.0)
        optimizer.scale_loss(1.0)
        return optimizer

    expected = reference.Reference("SGD", WEIGHTS, RATE, front.is_legacy)
    assert without_kernels(train(front, make, expected)) == set()


@needs_registry
def test_a_row_penalty_has_no_op_without_a_kernel():
    with two_gpus().scope():
        model = harness.table_model(
            KERAS_3, layer=keras.layers.Embedding, embeddings_regularizer=keras.regularizers.L2(0.2)
        )
        model.compile(keras.optimizers.SGD(), "mse")
        tso.convert(model, "skip").optimizer.fused = False
    assert without_kernels(harness.train_step_graph(model)) == set()


@each_path
def test_the_host_evicts_keys_from_a_table_that_lies_elsewhere(fused):
    tables = []
    for device, path in (("CPU:0", None), ("CPU:1", fused)):
        with tf.device(device):
            layer = tso.layers.KeyedEmbedding(4, 2, seed=0)
            layer.build()
            optimizer = tso.SGD(RATE, 0.5, idle_rows="defer", fused=path)
            optimizer.build([layer.embeddings])

        @tf.function(autograph=False)
        def step(keys, layer=layer, optimizer=optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(keys, training=True) ** 2)
            optimizer.apply([tape.gradient(loss, layer.embeddings)])

        for first in (0, 2, 4, 0):
            step(tf.range(first, first + 2, dtype=tf.int64))
        assert layer.stats()["evicted"] == 4
        tables.append(layer.items())
    assert_close(*tables)


@needs_registry
@pytest.mark.slow
@each_path
def test_keyed_and_sharded_tables_train_as_on_the_host(fused):
    def fitted(strategy, fused):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            ids = keras.Input((2,), dtype="int64")
            keyed = tso.layers.KeyedEmbedding(12, 4)
            sharded = tso.layers.EmbeddingBag(40, 4, placement="sharded")
            model = keras.Model(ids, fits.head(keyed(ids), sharded(ids)))
            model.compile(tso.SGD(0.1, 0.5, idle_rows="defer", clipnorm=0.1, fused=fused), "mse")
        model.fit(*harness.table_data(16), batch_size=4, shuffle=False, verbose=0)
        assert keyed.stats()["evicted"]
        return model, [*model.get_weights(), model.predict(harness.table_data(4)[0], verbose=0)]

    model, results = fitted(two_gpus(), fused)
    assert_close(results, fitted(fits.ONE_DEVICE, None)[1])
    assert_replicas_identical(two_gpus(), [model.weights[0]])
    assert_runs_on_gpus(harness.train_step_graph(model), fused)


@each_path
def test_a_function_on_the_host_reads_a_deferred_table_that_lies_elsewhere(fused):
    with tf.device("CPU:1"):
        layer = tso.layers.Embedding(9, 7, weights=WEIGHTS[0])
        optimizer = tso.SGD(RATE, 0.5, idle_rows="defer", fused=fused)
    expected = reference.Reference("SGD", WEIGHTS[:1], RATE, momentum=0.5, idle_rows="update")
    for row in (1, 2):
        gradient = harness.sparse(np.ones((1, 7)), [row])
        optimizer.apply([harness.to_tensorflow(gradient, "float32")], [layer.embeddings])
        expected.step([gradient])

    @tf.function(autograph=False)
    def read():
        with tf.device("CPU:0"):
            return layer(tf.range(9))

    assert_close([read()], expected.weights)
