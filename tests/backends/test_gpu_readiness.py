"""What can be known about GPUs on a machine without one."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.gpu_kernels import missing, needs_registry
from support.harness import KERAS_3, Run, random_sparse
from support.options import OPTIONS
from tf_sparse_opt.core.slices import Slices
from tf_sparse_opt.engine import replicas
from tf_sparse_opt.storage.parameter import Parameter

ROWS = 5003
#: Ops that make a GPU wait for the host, or the host for a GPU.
WAITS = {"If", "StatelessIf", "While", "StatelessWhile", "Unique", "Where", "PrintV2"}
#: On a GPU they add with atomics, in no fixed order.
UNORDERED = {"UnsortedSegmentSum", "ScatterNd", "TensorScatterAdd", "ResourceScatterAdd"}


def portable_ops(front, name, dtype="float32", axis=0, **arguments):
    """The ops of a lookup and a loss-scaled step, in the form that they take on a GPU."""
    weights, wrap = [np.ones((9, 4)), np.ones(3)], front.ours.LossScaleOptimizer
    run = Run(front, harness.STATIC, name, weights, dtype=dtype, wrap=wrap, **arguments).build()
    gradients = run.tensors([random_sparse(np.random.default_rng(0), (9, 4), axis=axis), [1, 1, 1]])

    def step(gradients):
        with tf.GradientTape():
            tso.gather(run.variables[0], gradients[0].indices, axis)
        run.optimizer.scale_loss(1.0)
        run.apply(gradients)

    with run.path.scope():
        return list(
            harness.all_operations(
                tf.function(step, autograph=False).get_concrete_function(gradients).graph
            )
        )


def scatters_on_host(ops):
    """TensorFlow registers GPU kernels for these that copy the variable to the host and back."""
    return [op.name for op in ops if "Scatter" in op.type and op.inputs[-1].dtype.is_integer]


def unordered(ops):
    return [op.name for op in ops if op.type in UNORDERED and op.outputs[0].dtype.is_floating]


def assert_flat_on_a_gpu(graph):
    ops = list(harness.all_operations(graph))
    assert missing(ops) == set()
    assert scatters_on_host(ops) == []
    assert harness.table_sized(graph, ROWS) == []


def softmax_model(kind):
    ids, labels = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
    table = tso.layers.Embedding(ROWS, 4, mask_zero=True)
    head = tso.layers.PartialFC(ROWS, 0.01, logits="arcface")
    head = head if kind == "PartialFC" else tso.layers.SampledSoftmax(table, 8, kind)
    return keras.Model([ids, labels], head(table(ids), labels)), [[tf.ones(4, tf.int64)] * 2]


def bag_model(kind):
    ids = {
        "padded": tf.constant([[1, 0], [2, 3]], tf.int64),
        "ragged": tf.ragged.constant([[1], [2, 3]], tf.int64),
    }[kind]
    inputs = keras.Input((None,), dtype="int64")
    bags = tso.layers.EmbeddingBag(ROWS, 4, mask_zero=True, combiner="sqrtn")(inputs)
    return keras.Model(inputs, bags), [ids, tf.ones([2, 4])]


def traced_step(model, data, **arguments):
    optimizer = tso.LossScaleOptimizer(tso.Adam(fused=False, **{"idle_rows": "skip"} | arguments))
    model.compile(optimizer, "mse" if len(data) == 2 else None)
    with harness.STATIC.scope():
        optimizer.build(model.trainable_variables)
        step = tf.function(lambda: model.train_step(tuple(data)), autograph=False)
        return step.get_concrete_function().graph


@needs_registry
@harness.each_case
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_rule_has_gpu_kernels_and_no_round_trip(front, name, arguments, dtype):
    ops = portable_ops(front, name, dtype, **arguments)
    assert missing(ops) == set()
    assert not {op.type for op in ops} & WAITS
    assert unordered(ops) == []


@needs_registry
@pytest.mark.parametrize("option", ["clipvalue", "clipnorm", "update", "together"])
@pytest.mark.parametrize(
    "dtype, master_weights", [("float32", False), ("float16", True), ("bfloat16", False)]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_every_option_has_gpu_kernels(option, dtype, master_weights, axis):
    options = OPTIONS[option] | {"master_weights": master_weights}
    ops = portable_ops(KERAS_3, "NovoGrad", dtype, axis, **options)
    assert missing(ops) == set()
    assert not {op.type for op in ops} & WAITS
    assert scatters_on_host(ops) == []


@needs_registry
def test_the_check_sees_an_op_without_a_gpu_kernel():
    graph = tf.function(lambda: tf.strings.as_string(1.0)).get_concrete_function().graph
    assert missing(graph.get_operations()) == {"AsString ['float32']"}


@needs_registry
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("kind", ["PartialFC", "uniform", "log_uniform", "padded", "ragged"])
def test_the_step_of_each_layer_stays_on_the_gpu(kind, policy):
    keras.mixed_precision.set_global_policy(policy)
    model, data = (bag_model if kind in ("padded", "ragged") else softmax_model)(kind)
    arguments = {"idle_rows": "defer"} if policy == "float32" else OPTIONS["together"]
    assert_flat_on_a_gpu(traced_step(model, data, **arguments))


@needs_registry
@pytest.mark.parametrize("name, arguments", [("SGD", {"momentum": 0.5}), ("RowwiseAdam", {})])
def test_deferred_steps_stay_on_the_gpu(name, arguments):
    ops = portable_ops(KERAS_3, name, idle_rows="defer", **arguments)
    assert missing(ops) == set()
    assert not {op.type for op in ops} & WAITS
    assert scatters_on_host(ops) == unordered(ops) == []


@needs_registry
@pytest.mark.parametrize("axis", [0, 1])
def test_the_exchange_between_workers_has_gpu_kernels(axis):
    parameter = Parameter("w", tf.Variable(tf.ones([4, 4])))

    def exchange(values, ids):
        sent = replicas._outgoing(Slices(values, ids, axis), parameter, fill=True)
        return replicas._incoming([sent, sent], axis, filled=True).values

    specs = tf.TensorSpec([4, None] if axis else [None, 4]), tf.TensorSpec([None], tf.int32)
    graph = tf.function(exchange, autograph=False).get_concrete_function(*specs).graph
    assert missing(graph.get_operations()) == set()


@needs_registry
def test_sums_for_a_stock_optimizer_have_a_fixed_order():
    variable, optimizer = (
        keras.Variable(np.ones((4, 2))),
        tso.LossScaleOptimizer(keras.optimizers.SGD(1.0), 1.0),
    )
    gradient = tf.IndexedSlices(
        tf.constant([[1, 2], [3, 4], [5, 6]], variable.dtype), tf.constant([3, 1, 3])
    )
    optimizer.build([variable])
    step = tf.function(lambda: optimizer.apply([gradient], [variable]), autograph=False)
    with harness.STATIC.scope():
        step()
    assert variable.numpy().tolist() == [[1, 1], [-2, -3], [1, 1], [-5, -7]]
    assert unordered(step.get_concrete_function().graph.get_operations()) == []


@harness.each_optimizer
def test_the_mixed_precision_train_step_compiles_under_xla(front, device, name, arguments):
    front.keras.mixed_precision.set_global_policy("mixed_float16")
    with harness.fitting_on(device):
        model = harness.table_model(front)
        inner = getattr(front.ours, name)(**arguments)
        model.compile(
            front.ours.LossScaleOptimizer(inner, initial_scale=8.0), "mse", jit_compile=True
        )
        before = model.get_weights()[0]
        model.train_on_batch(*harness.table_data())
    assert model.jit_compile
    assert (model.get_weights()[0] != before).any()


@pytest.mark.parametrize("count", [255, 256, 257, 3000])
def test_no_sum_without_xla_adds_more_than_256_entries_in_turn(monkeypatch, count):
    longest, segment_sum = [], tf.sparse.segment_sum

    def watched(values, order, segments, num_segments):
        longest.append(np.bincount(segments).max())
        return segment_sum(values, order, segments, num_segments=num_segments)

    monkeypatch.setattr(tf.sparse, "segment_sum", watched)
    rng = np.random.default_rng(0)
    ids = rng.choice([0, 3, 4, 7], count, p=[0.6, 0.3, 0.09, 0.01])
    steps, path = [[harness.sparse(rng.normal(size=(count, 3)), ids)]], harness.EAGER_PATHS[1]
    harness.check_against_reference(KERAS_3, path, "SGD", [np.ones((9, 3))], steps, "float64")
    assert 0 < max(longest) <= 256
