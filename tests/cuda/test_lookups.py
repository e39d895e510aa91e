"""Lookups by the CUDA kernels, beside the portable path, in all that a user may do with them."""

import gc
import re
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import cuda, gpu_kernels, harness
from support.harness import assert_close, each_cuda_path
from tf_sparse_opt.checks import MASKED

TABLE = np.random.default_rng(0).normal(size=(11, 6)).astype("float32")
IDS = np.array([[1, 0, 4], [4, 4, 9], [0, 0, 0], [2, 1, 0]])
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, IDS.shape).astype("float32")
traced_paths = pytest.mark.parametrize("path", [p for p in harness.CUDA_PATHS if p.traced], ids=str)


def on_both_paths(path, function, *inputs, specs=None):
    """`function` takes a bag's layer and the inputs. Its results are the same on both paths."""
    results = []
    for fused in (True, False):
        with tf.device(path.device):
            layer = tso.layers.EmbeddingBag(11, 6, mask_zero=True, weights=TABLE)
            tso.SGD(fused=fused).build(layer.weights)
            bound = lambda *inputs, layer=layer: function(layer, *inputs)  # noqa: E731
            if path.traced:
                bound = tf.function(bound, specs, jit_compile=path.name == "xla", autograph=False)
            results.append([dense(x) for x in bound(*map(tf.constant, inputs))])
            if path.traced:
                graph = bound._list_all_concrete_functions()[0].graph
                assert ("Pool" in cuda.kernels_in(graph)) == fused
    assert_close(*results)


def dense(result):
    if not isinstance(result, tf.IndexedSlices):
        return result.numpy()
    real = result.indices.numpy() != MASKED
    slices = result.values.numpy()[real], result.indices.numpy()[real], 0
    return harness.reference.densify(slices, TABLE.shape)[0]


def passes(layer, ids, weights, read=lambda layer, *inputs: layer(*inputs)):
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss = tf.reduce_sum(tf.sin(sums := read(layer, ids, weights)))
    return sums, *tape.gradient(loss, [layer.weights[0], weights])


@each_cuda_path
def test_a_gradient_of_a_gradient(path):
    def second(layer, ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            penalty = tf.reduce_sum(tf.square(passes(layer, ids, weights)[2]))
        return tape.gradient(penalty, [layer.weights[0], weights])

    on_both_paths(path, second, IDS, WEIGHTS)


READS = {
    "function": lambda layer, *inputs: tf.function(layer)(*inputs),
    "branch": lambda layer, ids, w: tf.cond(
        ids[0, 0] > 0, lambda: layer(ids, w), lambda: layer(ids[::-1], w)
    ),
    "ragged": lambda layer, *inputs: layer(
        *(
            tf.RaggedTensor.from_row_splits(
                tf.reshape(x, [-1]), [0, 0, 5, 5, 12, 12], validate=False
            )
            for x in inputs
        )
    ),
    "three_axes": lambda layer, *inputs: layer(*(tf.reshape(x, [2, 3, 2]) for x in inputs)),
    "one_bag": lambda layer, ids, weights: layer(ids[0], weights[0]),
}


@traced_paths
@pytest.mark.parametrize("read", READS)
def test_every_way_to_read(path, read):
    on_both_paths(path, lambda *inputs: passes(*inputs, READS[read]), IDS, WEIGHTS)


@traced_paths
@pytest.mark.parametrize("shape", [(4, 3), (0, 3), (4, 0)], ids=str)
def test_a_trace_for_bags_of_any_number_and_length(path, shape):
    specs = tf.TensorSpec([None, None], tf.int64), tf.TensorSpec([None, None])
    on_both_paths(path, passes, *(x[: shape[0], : shape[1]] for x in (IDS, WEIGHTS)), specs=specs)


@traced_paths
def test_a_number_of_bags_that_depends_on_values(path):
    def read(layer, ids, weights):
        kept = tf.where(ids[:, 0] > 1)[:, 0]
        return layer(tf.gather(ids, kept), tf.gather(weights, kept))

    def sums_and_gradients(*inputs):
        sums, of_table, of_weights = passes(*inputs, read)
        return sums, of_table, tf.convert_to_tensor(of_weights)

    on_both_paths(path, sums_and_gradients, IDS, WEIGHTS)


def late_gradient(read):
    def function(layer, ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            sums = read(layer, ids, weights)
        layer.weights[0].assign(2 * TABLE)
        return [tape.gradient(sums, weights)]

    return function


@each_cuda_path
def test_the_weights_get_no_gradient_from_a_table_that_has_changed(path):
    function = late_gradient(lambda layer, *inputs: layer(*inputs))
    if path.name == "xla":
        on_both_paths(path, function, IDS, WEIGHTS)
        with pytest.raises(AssertionError, match="nan"):
            on_both_paths(path, late_gradient(READS["function"]), IDS, WEIGHTS)
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="before you apply any"):
            on_both_paths(path, function, IDS, WEIGHTS)


def test_under_xla_an_id_out_of_range_gives_nan():
    def rows(layer, ids):
        with tf.GradientTape():
            results = tso.gather(layer.weights[0], ids), layer(ids)
        return [tf.where(tf.math.is_nan(each), 99.0, each) for each in results]

    on_both_paths(harness.CUDA_PATHS[0], rows, [[-1, 3], [11, 2**40], [0, 2]])


def bag_model(fused, jit_compile):
    keras.mixed_precision.set_global_policy("mixed_float16")
    ids, seeded = keras.Input((3,), dtype="int64"), keras.initializers.GlorotUniform(0)
    bags = tso.layers.EmbeddingBag(11, 6, mask_zero=True, weights=TABLE)(ids)
    first = tso.layers.Embedding(11, 6, weights=TABLE)(ids[:, 0])
    model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer=seeded)(bags * first))
    inner = tso.AdamW(0.01, epsilon=0.01, idle_rows="defer", fused=fused)
    model.compile(tso.LossScaleOptimizer(inner, 64.0), "mse", jit_compile=jit_compile)
    return model


@traced_paths
def test_fit_then_export_in_stock_ops(path, tmp_path):
    results = []
    for fused in (False, True):
        with harness.fitting_on(path.device):
            model = bag_model(fused, path.name == "xla")
            model.fit(IDS, IDS[:, :1] / 4, batch_size=3, epochs=3, shuffle=False, verbose=0)
        results.append(model.get_weights())
    assert_close(*results, slack=10)
    model.export(tmp_path, verbose=False)
    assert not re.search(b"XlaCallModule|Tso[A-Z]", (tmp_path / "saved_model.pb").read_bytes())
    loaded = tf.saved_model.load(tmp_path)
    assert_close([loaded.serve(IDS).numpy()], [model.predict(IDS, verbose=0)], slack=100)


OPTIMIZERS = {
    "stateless": lambda: tso.SGD(),
    "split": lambda: tso.SplitOptimizer(tso.LazyAdam(), tso.Adam()),
    "scaled": lambda: tso.LossScaleOptimizer(tso.Adam(idle_rows="defer")),
    "insisting": lambda: tso.SGD(fused=True),
    "legacy": lambda: tso.legacy.SGD(),
}


def kernels_of_fit(model):
    with cuda.traces_of(model, "train_step") as graphs:
        model.fit(IDS, IDS[:, :1], verbose=0)
    return cuda.kernels_in(graphs[-1])


def small_model(front=harness.KERAS_3):
    layers = front.ours.layers.EmbeddingBag(11, 6, combiner="mean"), front.keras.layers.Dense(1)
    return front.keras.Sequential([front.keras.Input((3,), dtype="int64"), *layers])


@traced_paths
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_fit_pools_in_the_kernel_whatever_other_optimizers_there_are(path, kind):
    model = small_model(harness.LEGACY if kind == "legacy" else harness.KERAS_3)
    model.compile(OPTIMIZERS[kind](), "mse", jit_compile=path.name == "xla")
    tso.SGD(fused=False).build([tf.Variable(0.0)])
    assert {"Pool", "Update"} <= kernels_of_fit(model)


@traced_paths
def test_fused_false_refuses_them_also_in_the_step_that_builds_the_optimizer(path, front):
    model = small_model(front)
    model.compile(front.ours.SGD(fused=False), "mse", jit_compile=path.name == "xla")
    assert kernels_of_fit(model) == set()
    with cuda.traces_of(model, "predict_step") as graphs:
        model.predict(IDS, verbose=0)
    assert cuda.kernels_in(graphs[-1]) == set()


@pytest.mark.parametrize("fused", [None, True])
def test_the_step_that_builds_the_optimizer_is_traced_once(fused):
    layer, optimizer = tso.layers.EmbeddingBag(11, 6, weights=TABLE), tso.LazyAdam(fused=fused)
    traces = []

    @tf.function(jit_compile=True, autograph=False)
    def step():
        traces.append(optimizer.built)
        optimizer.apply([passes(layer, IDS, tf.constant(WEIGHTS))[1]], layer.weights)

    assert {"Pool", "Update"} <= cuda.kernels_in(step.get_concrete_function().graph)
    assert traces == [False]


def test_a_loaded_model_takes_the_kernels(tmp_path):
    model = small_model()
    model.compile(tso.LazyAdam(fused=False), "mse", jit_compile=True)
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "m.keras")
    assert {"Pool", "Update"} <= kernels_of_fit(keras.saving.load_model(tmp_path / "m.keras"))


@traced_paths
def test_predict_takes_the_kernels_and_a_function_for_export_does_not(path, front):
    model = small_model(front)
    model.compile(front.ours.Adam(), "mse", jit_compile=path.name == "xla")
    with cuda.traces_of(model, "predict_step") as graphs:
        predicted = model.predict(IDS, verbose=0)
    assert cuda.kernels_in(graphs[-1]) == {"Pool"}
    serve = path.compile(lambda ids: model(ids)).get_concrete_function(tf.constant(IDS))
    assert cuda.kernels_in(serve.graph) == set()
    table, kernel, bias = (weight.astype("float64") for weight in model.get_weights())
    assert_close([predicted, serve(IDS)], [table[IDS].mean(axis=1) @ kernel + bias] * 2)


def test_replicas_that_build_their_optimizer_pool_in_the_kernel(mirrored):
    with mirrored.scope():
        layer, optimizer = tso.layers.EmbeddingBag(11, 6, weights=TABLE), tso.SGD(fused=True)

    def step():
        optimizer.apply([passes(layer, IDS, tf.constant(WEIGHTS))[1]], layer.weights)

    on_both = tf.function(lambda: mirrored.run(step), autograph=False).get_concrete_function()
    on_both()
    assert {"Pool", "Update"} <= cuda.kernels_in(on_both.graph)
    assert int(optimizer.iterations.numpy()) == 1


@pytest.mark.parametrize("read", ["function", "ragged"])
def test_without_xla_the_ops_around_the_kernels_run_on_a_gpu(read):
    layer = tso.layers.EmbeddingBag(11, 6, mask_zero=True, weights=TABLE)
    optimizer = tso.LossScaleOptimizer(tso.Adam(fused=True, idle_rows="defer"))
    optimizer.build(layer.weights)

    def step(ids, weights):
        optimizer.apply([passes(layer, ids, weights, READS[read])[1]])

    specs = tf.TensorSpec([None, None], tf.int64), tf.TensorSpec([None, None])
    graph = tf.function(step, autograph=False).get_concrete_function(*specs).graph
    unpinned = (op for op in graph.get_operations() if "CPU:0" not in op.device)
    assert gpu_kernels.missing(unpinned) == set()


def test_a_pooled_gradient_with_other_indices_is_refused():
    layer, optimizer = tso.layers.EmbeddingBag(11, 6, weights=TABLE), tso.SGD(fused=True)
    optimizer.build(layer.weights)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    def step(indices):
        gradient = passes(layer, IDS, tf.constant(WEIGHTS))[1]
        optimizer.apply([tf.IndexedSlices(gradient.values, indices)])

    with pytest.raises(tf.errors.InvalidArgumentError, match="an index for each row"):
        step(np.ones(IDS.size + 1, np.int64))
    harness.assert_identical(layer.get_weights(), [TABLE])


def test_audit_finds_the_kernels_flat():
    assert tso.audit(bag_model(True, False), IDS, IDS[:, :1]) == []


@each_cuda_path
def test_a_table_is_freed_after_its_steps(path):
    def train():
        with tf.device(path.device):
            layer, optimizer = tso.layers.EmbeddingBag(11, 6, weights=TABLE), tso.Adam(fused=True)
            optimizer.build(layer.weights)
            path.compile(lambda: optimizer.apply([passes(layer, IDS, tf.constant(WEIGHTS))[1]]))()
        return weakref.ref(layer.weights[0].value.handle)

    handle = train()
    for _ in range(3):
        gc.collect()
    assert handle() is None


def test_under_xla_a_masked_id_gives_zeros():
    """That is how a row penalty leaves out its spare entries."""

    def rows(layer, ids):
        with tf.GradientTape():
            return [tso.gather(layer.weights[0], ids)]

    on_both_paths(harness.CUDA_PATHS[0], rows, [MASKED, 3, 0])


@traced_paths
def test_a_traced_step_goes_into_a_saved_model_with_its_kernels(path, tmp_path):
    module = tf.Module()
    module.layer, module.optimizer = tso.layers.EmbeddingBag(11, 6, weights=TABLE), tso.SGD(3.0)
    module.optimizer.build(module.layer.weights)

    def step(ids):
        with tf.GradientTape() as tape:
            sums = module.layer(ids)
        module.optimizer.apply(tape.gradient(sums, module.layer.weights))
        return sums

    module.step = path.compile(step).get_concrete_function(ids := tf.constant([[1, 4, 4]]))
    assert "Pool" in cuda.kernels_in(module.step.graph)
    tf.saved_model.save(module, tmp_path)
    loaded, mean = tf.saved_model.load(tmp_path), (TABLE[[1]] + 2 * TABLE[[4]]) / 3
    assert_close([loaded.step(ids), loaded.step(ids)], [mean, mean - 5 / 3])
