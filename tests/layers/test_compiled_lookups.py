"""Lookups on a GPU in a step that XLA does not compile. Each is one compiled call for each device.

Without a GPU, the first CPU is the host and the two others play GPUs.
"""

import collections
import functools
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import as_on_gpus, cuda, gpu_kernels, harness, reference
from support.harness import assert_close
from tf_sparse_opt import gathering
from tf_sparse_opt.backends import compact_gradients
from tf_sparse_opt.checks import MASKED
from tf_sparse_opt.core.slices import Slices
from tf_sparse_opt.storage import variables
from tf_sparse_opt.tables.stores.protocol import Preparation
from tf_sparse_opt.tf_compat import tf_private

ROWS, WIDTH = 11, 6
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
IDS = np.array([[1, 0, 4], [4, 4, 10], [0, 0, 0], [2, 1, 0]])
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, IDS.shape).astype("float32")
#: Ops that make the host wait for a GPU.
WAITS = {"Where", "Unique", "If", "StatelessIf", "DynamicStitch", "DynamicPartition"}


class Gpus(NamedTuple):
    kind: str
    fused: bool

    def __str__(self):
        return f"{'cuda' if self.fused else 'portable'}_{self.kind}"

    @property
    def devices(self):
        return ("CPU:1", "CPU:2") if self.kind == "CPU" else ("GPU:0", "GPU:1")


@pytest.fixture(
    params=[Gpus(harness.DEVICES[-1], False), *(Gpus(d, True) for d in harness.CUDA_DEVICES)],
    ids=str,
)
def gpus(request):
    with as_on_gpus.scope():
        yield request.param


@functools.cache
def strategy_on(devices):
    return tso.distribute.MirroredStrategy(list(devices))


def layer_on(gpus, kind=tso.layers.EmbeddingBag, placement="replicated", **arguments):
    """Only a placed table is made under the strategy."""
    is_plain = placement == "replicated"
    with tf.device(gpus.devices[0]) if is_plain else strategy_on(gpus.devices).scope():
        initial = keras.initializers.Constant(TABLE)
        layer = kind(ROWS, WIDTH, embeddings_initializer=initial, placement=placement, **arguments)
        layer.build()
        tso.SGD(fused=None if gpus.fused else False).build(layer.weights)
    return layer


def traced(gpus, function, *specs):
    def on_gpu(*inputs):
        with tf.device(gpus.devices[0]):
            return function(*inputs)

    return tf.function(on_gpu, autograph=False).get_concrete_function(*specs)


def passes(layer, ids, weights=None):
    """The rows; the table's exact gradient; its compact one; and the gradient of the weights."""
    flat = [getattr(weights, "values", weights)] * (weights is not None)
    with tf.GradientTape() as tape:
        tape.watch(flat)
        rows = layer(ids) if weights is None else layer(ids, weights)
        loss = tf.reduce_sum(tf.sin(rows))
    slices, *of_weights = tape.gradient(loss, [layer.weights[0], *flat])
    (compact,) = compact_gradients.parts_of(Slices(slices.values, slices.indices, 0))
    assert compact.is_checked
    return rows, (slices.values, slices.indices), compact[:4], of_weights


def spread_out(ids, rows, picks, scales):
    """The values and the ids of a compact gradient."""
    kept = ids.numpy() != MASKED
    picks = np.arange(len(kept)) if picks is None else picks.numpy()
    scales = np.ones(len(kept)) if scales is None else scales.numpy()
    return rows.numpy()[picks[kept]] * scales[kept, None], ids.numpy()[kept]


def assert_right(results, bags, weights=None, combiner="sum", mask_zero=False):
    rows, exact, compact, of_weights = results
    given = [np.ones(len(ids)) for ids in bags] if weights is None else weights
    pool = functools.partial(reference.pool, TABLE, bags, given, combiner, mask_zero)
    pooled = pool(np.zeros((len(bags), WIDTH)))[0]
    _, (values, ids, _), by_weight = pool(np.cos(pooled))
    assert_close([np.reshape(rows, (-1, WIDTH))], [pooled])
    for theirs in (exact, spread_out(*compact)):
        np.testing.assert_array_equal(theirs[1], ids)
        assert_close([theirs[0]], [values])
    assert_close(map(np.ravel, of_weights), [by_weight] * (weights is not None))


def live_ops(tensors):
    """The ops that these tensors or ops need."""
    seen, waiting = set(), [getattr(x, "op", x) for x in tf.nest.flatten(tensors) if x is not None]
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [*(x.op for x in op.inputs), *op.control_inputs]
    return seen


def checked_passes(gpus, layer, *specs):
    """Traces `passes`, and checks the ops that a step would need."""

    def function(*inputs):
        rows, _, compact, _ = results = passes(layer, *inputs)
        live = live_ops([rows, compact])
        calls = list(filter(as_on_gpus.is_compiled_call, live))
        devices = gpus.devices[: 1 + (layer.placement == "sharded")]
        assert sorted(op.device[-5:] for op in calls) == list(devices)
        assert not WAITS & {op.type for op in live}
        # TensorFlow would move the picks to the host for any other op.
        assert compact[2] is None or compact[2].op in calls
        assert sum(op.type == "Assert" and op.inputs[-2].op in calls for op in live) == 1
        return results

    function = traced(gpus, function, *specs)
    assert ("Pool" in cuda.kernels_in(function.graph)) == gpus.fused
    if tf.test.is_built_with_cuda():
        on_gpus = filter(as_on_gpus.is_off_host, function.graph.get_operations())
        assert gpu_kernels.missing(on_gpus) == set()
    return function


@pytest.mark.parametrize(
    "shape, combiner, mask_zero, is_weighted, placement",
    [
        ((None, 3), "mean", True, True, "replicated"),
        ((4, 3), "mean", False, False, "replicated"),
        ((4, 3), "sum", True, True, "sharded"),
        ((None, None), "sqrtn", False, True, "replicated"),
        ((None, 2, 3), "sqrtn", True, False, "sharded"),
        ((3,), "sum", False, False, "replicated"),
    ],
    ids=str,
)
def test_dense_bags(gpus, shape, combiner, mask_zero, is_weighted, placement):
    layer = layer_on(gpus, placement=placement, combiner=combiner, mask_zero=mask_zero)
    specs = [tf.TensorSpec(shape, tf.int64), tf.TensorSpec(shape)][: 1 + is_weighted]
    function = checked_passes(gpus, layer, *specs)
    for count in (4, 0) if shape[0] is None else (4 if shape[1:] else 1,):
        ids, weights = IDS[:count], WEIGHTS[:count]
        if mask_zero:
            weights = np.where(ids == 0, np.float32("nan"), weights)
        sizes = [-1, *(size or 3 for size in shape[1:])]
        inputs = [tf.constant(x.reshape(sizes)) for x in (ids, weights)][: len(specs)]
        results = function(*inputs)
        assert results[0].shape == (*inputs[0].shape[:-1], WIDTH)
        assert_right(results, ids, WEIGHTS[:count] if is_weighted else None, combiner, mask_zero)


def test_weights_whose_shape_is_better_known_than_that_of_the_ids(gpus):
    specs = tf.TensorSpec([None, 3], tf.int64), tf.TensorSpec(WEIGHTS.shape)
    function = checked_passes(gpus, layer_on(gpus), *specs)
    assert_right(function(tf.constant(IDS), tf.constant(WEIGHTS)), IDS, WEIGHTS, "mean")


def ragged(bags, dtype):
    with tf.device("CPU:0"):
        values = tf.constant([x for bag in bags for x in bag], dtype)
        lengths = tf.constant(list(map(len, bags)), tf.int64)
        return tf.RaggedTensor.from_row_lengths(values, lengths)


def ragged_spec(dtype):
    return tf.RaggedTensorSpec([None, None], dtype, ragged_rank=1)


@pytest.mark.parametrize(
    "combiner, mask_zero, is_weighted, placement",
    [("mean", False, False, "replicated"), ("sqrtn", True, True, "sharded")],
)
def test_drawn_ragged_bags(gpus, combiner, mask_zero, is_weighted, placement):
    layer = layer_on(gpus, placement=placement, combiner=combiner, mask_zero=mask_zero)
    specs = [ragged_spec(tf.int64), ragged_spec(tf.float32)][: 1 + is_weighted]
    function = checked_passes(gpus, layer, *specs)

    @settings(max_examples=20)
    @given(st.lists(st.lists(st.integers(0, ROWS - 1), max_size=6), max_size=10))
    def check(bags):
        weights = [np.linspace(0.5, 2, len(bag)) for bag in bags]
        results = function(*[ragged(bags, tf.int64), ragged(weights, tf.float32)][: len(specs)])
        assert_right(results, bags, weights if is_weighted else None, combiner, mask_zero)

    check()
    # The ids fill their padded length, and the splits fill theirs.
    check.hypothesis.inner_test([[3]] * 62 + [[5, 1]])


@pytest.mark.parametrize(
    "shape, placement",
    [((None, 3), "sharded"), ((4, 3), "replicated"), ((None, None), "replicated")],
    ids=str,
)
def test_rows_without_pooling(gpus, shape, placement):
    layer = layer_on(gpus, tso.layers.Embedding, placement)
    function = checked_passes(gpus, layer, tf.TensorSpec(shape, tf.int64))
    for ids in (IDS, IDS[:0]) if shape[0] is None else (IDS,):
        results = function(tf.constant(ids))
        assert results[0].shape == (*ids.shape, WIDTH)
        assert_right(results, ids.reshape(-1, 1))


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_a_bad_id_raises_before_anything_changes(gpus, placement):
    layer = layer_on(gpus, placement=placement, mask_zero=True)
    with tf.device(gpus.devices[0]):
        seen = tf.Variable(0.0)

    def step(ids):
        with tf.GradientTape():
            seen.assign_add(tf.reduce_sum(tf.minimum(layer(ids), 1.0)))

    function = traced(gpus, step, tf.TensorSpec([None, 2], tf.int64))
    for bad in (ROWS, -1, MASKED, 2**40):
        message = rf"\[Index\] \[{bad}\] \[is out of range for .*, which has {ROWS} rows"
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            function(tf.constant([[1, 0], [bad, 2]], tf.int64))
    assert seen.numpy() == 0


def test_pending_steps_are_applied(gpus):
    layer = layer_on(gpus, combiner="sum")
    function = checked_passes(gpus, layer, tf.TensorSpec(IDS.shape, tf.int64))
    expected = reference.Reference("SGD", [TABLE], harness.RATE, momentum=0.5, idle_rows="update")
    with tf.device(gpus.devices[0]):
        optimizer = tso.SGD(harness.RATE, 0.5, idle_rows="defer", fused=False)
        for row in (1, 2, 2):
            gradient = harness.sparse(np.ones((1, WIDTH)), [row])
            optimizer.apply([harness.to_tensorflow(gradient, "float32")], layer.weights)
            expected.step([gradient])
    assert_close([function(tf.constant(IDS))[0]], [expected.weights[0][IDS].sum(axis=1)])


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
@pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "eager"])
def test_a_prepared_lookup_writes_first_and_has_no_check(gpus, placement, is_traced):
    table, in_xla = layer_on(gpus, placement=placement).weights[0], []

    def double(variable):
        in_xla.append(tf_private.in_xla())
        variables.assign(variable, 2 * variables.read(variable))

    def step(ids):
        preparation = Preparation(ids_are_valid=True, first=double)
        with tf.GradientTape():
            rows = gathering.gather_prepared(table, ids, preparation)
            with tf.control_dependencies([rows]):
                return rows, gathering.pool(table, ids, None, "sum", False, preparation)

    if is_traced:
        step = traced(gpus, step, tf.TensorSpec(IDS.shape, tf.int64))
        assert "Assert" not in {op.type for op in step.graph.get_operations()}
    with tf.device(gpus.devices[0]):
        assert_close(step(tf.constant(IDS)), [2 * TABLE[IDS], 4 * TABLE[IDS].sum(axis=1)])
    assert in_xla == [is_traced] * (4 if placement == "sharded" else 2)


def jacobians(layer, ids, weights):
    with tf.GradientTape() as tape:
        tape.watch(weights)
        rows = layer(ids, weights)
    return tape.jacobian(rows, [layer.weights[0].value, weights])


def of_gradients(layer, ids, weights):
    with tf.GradientTape() as outer:
        outer.watch(weights)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.reduce_sum(tf.sin(layer(ids, weights)))
        slices, of_weights = tape.gradient(loss, [layer.weights[0], weights])
        penalty = tf.reduce_sum(slices.values**2) + tf.reduce_sum(of_weights**2)
    return outer.gradient(penalty, [layer.weights[0], weights])


def through(read):
    def gradients(layer, ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.reduce_sum(tf.sin(read(layer, ids, weights)))
        return tape.gradient(loss, [layer.weights[0], weights])

    return gradients


def in_a_loop(layer, ids, weights):
    def body(total):
        return [total + layer(ids) * layer(ids, weights)]

    return tf.while_loop(lambda _: True, body, [tf.zeros([4, WIDTH])], maximum_iterations=2)[0]


def in_a_branch(layer, ids, weights):
    return tf.cond(ids[0, 0] > 0, lambda: layer(ids, weights), lambda: layer(ids))


def forward_mode(layer, ids, weights):
    with tf.GradientTape(), tf.autodiff.ForwardAccumulator(weights, weights**2) as forward:
        rows = layer(ids, weights)
    return [forward.jvp(rows)]


DERIVATIVES = {
    "jacobian": jacobians,
    "second": of_gradients,
    "function": through(lambda layer, *inputs: tf.function(layer, autograph=False)(*inputs)),
    "branch": through(in_a_branch),
    "loop": through(in_a_loop),
    "forward": forward_mode,
}


@pytest.mark.parametrize("how", DERIVATIVES)
def test_derivatives_are_those_of_stock_ops_on_the_host(gpus, how):
    def dense(layer, *inputs):
        return list(map(tf.convert_to_tensor, DERIVATIVES[how](layer, *inputs)))

    results, host = [], mock.Mock(devices=["CPU:0"], fused=False)
    for where in (gpus, host):
        function = functools.partial(dense, layer_on(where))
        inputs = tf.constant(IDS), tf.constant(WEIGHTS)
        with gpu_kernels.soft_placement():
            results.append(traced(where, function, *inputs)(*inputs))
    assert_close(*results)


def test_an_eager_tape_around_a_traced_lookup(gpus):
    layer, weights = layer_on(gpus, mask_zero=True), tf.constant(WEIGHTS)
    with tf.device(gpus.devices[0]), tf.GradientTape() as tape, gpu_kernels.soft_placement():
        tape.watch(weights)
        specs = tf.TensorSpec([None, 3], tf.int64), tf.TensorSpec([None, 3])
        function = traced(gpus, layer, *specs)
        rows = function(tf.constant(IDS), weights)
    assert len(as_on_gpus.compiled_calls_of(function.graph)) == 1
    with gpu_kernels.soft_placement():
        slices, of_weights = tape.gradient(rows, [layer.weights[0], weights])
    expected = reference.pool(TABLE, IDS, WEIGHTS, "mean", True, np.ones(rows.shape))
    np.testing.assert_array_equal(slices.indices, expected[1][1])
    assert_close([slices.values, np.ravel(of_weights)], [expected[1][0], expected[2]])


@pytest.mark.parametrize("kind", [tso.layers.Embedding, tso.layers.EmbeddingBag])
@pytest.mark.parametrize(
    "placement, jit_compile", [("replicated", False), ("replicated", True), ("sharded", False)]
)
def test_an_eager_tape_around_a_lookup_that_masks_nothing(gpus, kind, placement, jit_compile):
    """The gradient then has the very ids of the forward pass, which is another function."""
    layer = layer_on(gpus, kind, placement)
    look_up = tf.function(lambda ids: layer(ids), jit_compile=jit_compile, autograph=False)
    with tf.device(gpus.devices[0]):
        with tf.GradientTape() as tape:
            rows = look_up(tf.constant(IDS))
        gradient = tf.convert_to_tensor(tape.gradient(rows, layer.embeddings))
    counts = np.bincount(IDS.ravel(), minlength=ROWS) / (1 if rows.shape.rank == 3 else 3)
    assert_close([gradient], [np.repeat(counts[:, None], WIDTH, 1)])


def test_the_weights_get_no_gradient_from_a_table_that_has_changed(gpus):
    layer = layer_on(gpus)

    def late(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            rows = layer(ids, weights)
        variables.assign(layer.weights[0].value, tf.constant(2 * TABLE))
        return tape.gradient(rows, weights)

    inputs = tf.constant(IDS), tf.constant(WEIGHTS)
    with pytest.raises(tf.errors.InvalidArgumentError, match="before you apply any"):
        traced(gpus, late, *inputs)(*inputs)


def test_200_ragged_batches_take_few_compilations(gpus):
    layer, rng = layer_on(gpus), np.random.default_rng(0)
    with as_on_gpus.counting_programs() as programs:
        function = traced(gpus, lambda ids: passes(layer, ids)[0], ragged_spec(tf.int64))
    for _ in range(200):
        lengths = rng.integers(0, rng.integers(1, 9), int(2 ** rng.uniform(0, 8)))
        function(ragged([rng.integers(0, ROWS, length) for length in lengths], tf.int64))
    (shapes,) = programs
    assert 2 <= len(shapes) <= 12


def test_no_lookup_waits_for_the_check_of_another(gpus):
    layers = [layer_on(gpus), layer_on(gpus)]

    found = []

    def both(ids):
        with tf.GradientTape():
            found.extend(layer(ids) for layer in layers)

    traced(gpus, both, tf.TensorSpec([None, 3], tf.int64))
    assert [sum(op.type == "Assert" for op in live_ops(rows)) for rows in found] == [1, 1]


def ops_of_gradients(gpus, tables, batch):
    """Counts the ops of a model's loss and gradients, dead ones too."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    with tf.device(gpus.devices[0]):
        inputs = [keras.Input((8,), dtype="int64") for _ in range(tables)]
        joined = keras.layers.Concatenate()([tso.layers.EmbeddingBag(99, 16)(x) for x in inputs])
        model = keras.Model(inputs, keras.layers.Dense(1)(joined))
        tso.SGD(fused=None if gpus.fused else False).build(model.trainable_variables)

    def gradients(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(ids))
        tape.gradient(loss, model.trainable_variables)

    graph = traced(gpus, gradients, [tf.TensorSpec([batch, 8], tf.int64)] * tables).graph
    return collections.Counter(op.type for op in as_on_gpus.counted_ops(graph))


@pytest.mark.parametrize("batch, most", [(64, 15), (None, 31)])
def test_a_further_table_adds_few_ops(gpus, batch, most):
    added = ops_of_gradients(gpus, 3, batch) - ops_of_gradients(gpus, 2, batch)
    assert added.total() <= most, added
    assert added["StatefulPartitionedCall"] == added["Assert"] == 1


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("combiner, mask_zero", [("sum", False), ("sqrtn", True)])
def test_a_host_table_sends_only_its_bags(gpus, replicas, combiner, mask_zero):
    strategy, bags, length = strategy_on(gpus.devices[:replicas]), 4, 7
    with strategy.scope():
        layer = tso.layers.EmbeddingBag(
            ROWS, WIDTH, combiner=combiner, mask_zero=mask_zero, placement="host"
        )
        model = keras.Sequential([keras.Input((length,), dtype="int64"), layer])
        model.add(keras.layers.Dense(1))
        model.compile(tso.LossScaleOptimizer(tso.Adam()), "mse", jit_compile=False)
        model.optimizer.build(model.trainable_variables)

    def step(data):
        return strategy.run(model.train_step, (data,))

    batch = bags * replicas
    specs = tf.TensorSpec([batch, length], tf.int64), tf.TensorSpec([batch, 1])
    graph = tf.function(step, autograph=False).get_concrete_function(specs).graph
    live = live_ops([*graph.outputs, *graph.control_outputs])
    assert {"TsoPool", "TsoGroup", "TsoApply"} <= {op.type for op in live}
    crossing = {
        tensor.ref(): tensor
        for op in live
        for tensor in op.inputs
        if tensor.op.device and tensor.op.type != "Const" and tensor.dtype != tf.resource
        if as_on_gpus.is_off_host(op) != as_on_gpus.is_off_host(tensor.op) and op.device
    }.values()
    shapes = [x.shape for x in crossing if x.shape.num_elements() not in (1, 2)]
    # The gradient of a combiner also takes the divisor of each bag.
    assert [shape for shape in shapes if shape != [bags, 1]] == [[bags, WIDTH]] * 2 * replicas
