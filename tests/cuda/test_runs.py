"""The sums of repeated ids, whatever their number, the width and the grid."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import cuda, harness
from support.cuda import checks
from support.harness import KERAS_3, Run, assert_close, assert_identical, each_cuda_path

eagerly = pytest.mark.parametrize("path", [p for p in harness.CUDA_PATHS if not p.traced], ids=str)
under_xla = pytest.mark.parametrize(
    "path", [p for p in harness.CUDA_PATHS if p.name == "xla"], ids=str
)


@each_cuda_path
def test_runs_of_any_length(path):
    checks.sums_of_runs(path)


@each_cuda_path
def test_an_overflow_changes_nothing(path):
    checks.overflow_changes_nothing(path)


@eagerly
@pytest.mark.parametrize("width", [1, 6, 64, 128, 132, 515])
def test_rows_of_any_width(path, width):
    checks.sums_of_runs(path, [1, 3, 70, 1100], width, "float32")


@eagerly
@given(
    lengths=st.lists(st.integers(1, 2200) | st.integers(1, 9), min_size=1, max_size=6),
    seed=st.integers(0, 99),
)
def test_drawn_runs(path, lengths, seed):
    checks.sums_of_runs(path, lengths + [1] * (6 - len(lengths)), seed=seed)


def test_the_bits_do_not_depend_on_the_grid():
    gradient = checks.gradient_with_runs(np.random.default_rng(0), checks.RUN_LENGTHS, 20)
    results = []
    for blocks in (1, 7):
        run = Run(KERAS_3, harness.CUDA_PATHS[0], "Adam", [np.ones((23, 20))], clipnorm=1.0)
        with cuda.most_blocks(blocks):
            results.append(run.step(gradient).everything())
    assert_identical(*results)


@under_xla
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_are_rounded_as_on_the_portable_path(path, dtype):
    rng = np.random.default_rng(0)
    weights, gradient = (
        [rng.normal(size=(9, 24))],
        harness.sparse(rng.normal(size=(3, 24)), [7, 0, 2]),
    )
    runs = (Run(KERAS_3, each, "SGD", weights, dtype=dtype) for each in (path, harness.XLA))
    assert_identical(*(run.step(gradient).step(gradient).weights for run in runs))


def traced_for_any_length(path, step, *specs):
    return tf.function(step, specs, jit_compile=path.name == "xla", autograph=False)


@pytest.mark.parametrize("path", [p for p in harness.CUDA_PATHS if p.traced], ids=str)
@pytest.mark.parametrize("by_value", [False, True], ids=["by_shape", "by_value"])
def test_one_trace_serves_every_length(path, by_value):
    """Under XLA, a length that depends on values leaves junk up to its bound."""
    rng, arguments = np.random.default_rng(0), {"clipnorm": 1.0, "use_ema": True}
    weights = [rng.normal(size=(9, 4))]
    run = Run(KERAS_3, path, "Adam", weights, **arguments).build()
    expected = harness.reference.Reference("Adam", weights, harness.RATE, **arguments)

    def step(values, ids):
        kept = tf.where(ids % 3 > 0)[:, 0]
        values, ids = (tf.gather(x, kept) if by_value else x for x in (values, ids))
        run.apply([tf.IndexedSlices(values, ids)])

    traced = traced_for_any_length(
        path, step, tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64)
    )
    for count in (5, 64, 65, *[0] * (not by_value), 1):
        values, ids, _ = harness.random_sparse(rng, (9, 4), count)
        with tf.device(path.device):
            traced(values.astype("float32"), ids)
        kept = (ids % 3 > 0) | (not by_value)
        expected.step([(values[kept], ids[kept], 0)])
        assert_close(run.weights, expected.weights)


@each_cuda_path
def test_a_step_writes_in_place(path):
    with tf.device(path.device):
        table, optimizer = tf.Variable(tf.ones([9, 4])), tso.Adam(idle_rows="skip", fused=True)
        optimizer.build([table])
        gradient = tf.IndexedSlices(tf.ones([2, 4]), tf.constant([1, 1]))
        step = path.compile(lambda: optimizer.apply([gradient], [table]))
        step()
        before = cuda.address_of(table)
        step()
    assert cuda.address_of(table) == before
    assert table.numpy()[1, 0] < 1


def test_replicas_without_xla_get_the_same_bits(device, mirrored):
    rng, arguments = np.random.default_rng(0), {"weight_decay": 0.25, "global_clipnorm": 1.0}
    initial = rng.normal(size=(30, 8)).astype("float32")
    with mirrored.scope():
        layer = tso.layers.EmbeddingBag(30, 8, combiner="sum", weights=initial)
        optimizer = tso.Adam(harness.RATE, idle_rows="defer", fused=True, **arguments)
        optimizer.build(layer.weights)
    expected = harness.reference.Reference(
        "Adam", [initial], harness.RATE, idle_rows="update", **arguments
    )

    def step(ids, pull):
        share = tf.distribute.get_replica_context().replica_id_in_sync_group
        with tf.GradientTape() as tape:
            sums = layer(ids[share])
        optimizer.apply(tape.gradient(sums, layer.weights, pull[share]))

    on_both = tf.function(lambda *batch: mirrored.run(step, batch), autograph=False)
    for first in (0, 10, 5):
        ids, pull = rng.integers(first, first + 9, (2, 20, 5)), rng.normal(size=(2, 20, 8))
        on_both(tf.constant(ids), tf.constant(pull, tf.float32))
        expected.step([(np.repeat(pull.reshape(-1, 8), 5, axis=0), ids.ravel(), 0)])
    copies = [copy.numpy() for copy in layer.weights[0].value.values]
    assert_identical(copies[:1], copies[1:])
    assert_close(copies[:1], expected.weights)
    assert {"Pool", "Update", "Measure", "CatchUp"} <= cuda.kernels_in(
        on_both._list_all_concrete_functions()[0].graph
    )
