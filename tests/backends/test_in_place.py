"""Under XLA no step copies a table or a slot. `make test-gpu-compile` has many more cases."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, processes
from support.options import OPTIONS
from tf_sparse_opt.backends.portable import gradient

ROWS = 20_011
SUMS = {"gradient_accumulation_steps": 2, "clipnorm": 1.0}


def copies(function, *arguments):
    module = function.experimental_get_compiler_ir(*arguments)("optimized_hlo")
    return re.findall(rf"\w+\[(?:{ROWS}|{ROWS + 1})\b\S* copy\(", module)


@pytest.mark.parametrize(
    "idle_rows, options",
    [
        ("skip", OPTIONS["together"]),
        ("defer", {}),
        ("defer", SUMS),
        ("update", {}),
        ("update", OPTIONS["together"]),
    ],
    ids=str,
)
def test_a_train_step_copies_nothing(idle_rows, options):
    model = harness.table_model(harness.KERAS_3, ROWS, 16)
    model.compile(tso.Adam(idle_rows=idle_rows, **options), "mse")
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, jit_compile=True, autograph=False)
    assert copies(step, tuple(map(tf.constant, harness.table_data()))) == []


LOOKUPS = {
    "plain": lambda read, ids: read(ids),
    "function": lambda read, ids: tf.function(read)(ids),
    "branches": lambda read, ids: tf.cond(ids[0] > 0, lambda: read(ids), lambda: read(ids + 1)),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_nor_if_the_gradient_does_not_depend_on_the_lookup(lookup):
    table, optimizer = keras.Variable(tf.ones([ROWS, 4])), tso.SGD(0.5, 0.5, idle_rows="defer")
    optimizer.build([table])

    @tf.function(jit_compile=True)
    def step(ids):
        untaped = tso.gather(table, ids + 2)
        with tf.GradientTape() as tape:
            rows = LOOKUPS[lookup](lambda ids: tso.gather(table, ids), ids)
        optimizer.apply(tape.gradient(rows, [table]))
        return tf.reduce_sum(rows, axis=1) / 4, untaped[:, 0]

    ids = tf.constant([3, 5, 3])
    assert copies(step, ids) == []
    results = [[rows.numpy().tolist() for rows in step(ids)] for _ in range(2)]
    assert results == [[[1, 1, 1], [1, 1, 1]], [[0, 0.5, 0], [0.5, 1, 0.5]]]


def test_the_check_sees_a_copy():
    table = tf.Variable(tf.ones([ROWS, 4]))

    @tf.function(jit_compile=True)
    def step(ids):
        before = table.sparse_read(ids + 1)
        table.scatter_update(tf.IndexedSlices(tf.zeros([1, 4]), ids))
        return before

    assert copies(step, tf.constant([3]))


@pytest.mark.parametrize("name", ["RowwiseAdam", "NovoGrad"])
@pytest.mark.parametrize("options", [{"l2": 0.25}, OPTIONS["together"]], ids=["l2", "together"])
def test_a_pass_over_the_table_in_parts(monkeypatch, name, options):
    """Eleven rows in parts of four, with sparse gradients and a dense one."""
    monkeypatch.setattr(gradient, "_CHUNK_ELEMENTS", 12)
    rng = np.random.default_rng(0)
    steps = [[harness.random_sparse(rng, (11, 3))] for _ in range(3)] + [[rng.normal(size=(11, 3))]]
    weights = [rng.normal(size=(11, 3))]
    harness.check_against_reference(
        harness.KERAS_3, harness.XLA, name, weights, steps, idle_rows="update", **options
    )


CLUSTERED = """
import tensorflow as tf, tf_sparse_opt as tso
from tensorflow.python.eager import context
w, optimizer = tf.Variable(tf.ones([99, 4])), tso.Adam(idle_rows="skip", fused=False)
optimizer.build([w])
step = tf.function(lambda ids: optimizer.apply([tf.IndexedSlices(tf.ones([3, 4]), ids)]))
context.enable_run_metadata()
step(tf.constant([1, 2, 1]))
graphs = context.export_run_metadata().function_graphs[0].partition_graphs
nodes = [node for graph in graphs for node in graph.node]
print(*(sum(node.op == op for node in nodes) for op in ("_XlaRun", "ResourceScatterUpdate")))
"""


@pytest.mark.slow
def test_automatic_clusters_leave_out_the_writes_of_rows():
    flags = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"
    clusters, scatters = map(int, processes.python("-c", CLUSTERED, TF_XLA_FLAGS=flags).split())
    assert clusters > 0
    assert scatters == 3
