"""Keyed tables on GPUs, tried on CPUs. The first CPU is the host, and two others are GPUs."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import as_on_gpus, harness
from support.as_on_gpus import compiled_calls_of, counted_ops, each_path, is_off_host
from support.gpu_kernels import missing, needs_registry
from support.keyed import WIDTH, Loop, ints, layer_of
from support.options import EMA
from support.replicas import assert_replicas_identical
from tf_sparse_opt.keras3.keyed_tables import key_map_of
from tf_sparse_opt.storage import variables

DEFER = {"momentum": 0.75, "idle_rows": "defer", "weight_decay": 0.25}
OPTIONS = {"momentum": 0.75, "idle_rows": "skip", "gradient_accumulation_steps": 2}
OPTIONS |= {**EMA, "ema_overwrite_frequency": 2}
LOOKUP = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, WIDTH])


@pytest.fixture(autouse=True)
def _gpus():
    with as_on_gpus.scope():
        yield


@functools.cache
def gpus(count):
    devices = [f"CPU:{1 + i}" for i in range(count)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def loop_on(count, arguments, **more):
    """A loop with one traced step, of two lookups of any lengths."""
    loop = Loop(4, "SGD", arguments, gpus(count), **more)
    loop.function = tf.function(loop._run, input_signature=[[(LOOKUP, LOOKUP)] * count])
    return loop


@each_path
@pytest.mark.parametrize(
    "count, placement, arguments, policy",
    [
        (1, None, DEFER, {"evict": "lfu", "min_count": 2}),
        (2, None, OPTIONS, {}),
        (2, "sharded", DEFER, {}),
    ],
    ids=["one", "replicated", "sharded"],
)
def test_keys_are_evicted_and_come_back_as_on_the_host(count, placement, arguments, policy, fused):
    loop = loop_on(count, arguments | {"fused": fused}, placement=placement, **policy)
    loop.run()
    if placement is None and count > 1:
        assert_replicas_identical(gpus(count), [loop.layer.embeddings, *loop.optimizer.variables])


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_a_key_comes_back_whichever_lookups_are_traced(placement):
    """The lookups are outside the replicas, and so read only one copy. The stash has to grow."""
    with gpus(2).scope():
        layer = layer_of(200, placement=placement)
        layer.build()
    eager, old = functools.partial(layer, training=True), np.arange(200)
    traced = tf.function(lambda keys: eager(keys), input_signature=LOOKUP[:1], autograph=False)
    for evict, bring_back, count in ((traced, eager, 70), (eager, traced, 40)):
        layer.remove(layer.items()[0])
        layer.assign(old, np.repeat(old[:, None], WIDTH, 1))
        evict(ints(np.arange(1000, 1020))), evict(ints(np.arange(1020, 1000 + count)))
        gone = np.setdiff1d(old, layer.items()[0])
        assert len(gone) == count and (gone == bring_back(ints(gone)).numpy().T).all()
        if placement == "replicated":
            assert_replicas_identical(gpus(2), [layer.embeddings])


def test_new_rows_do_not_wait_for_the_check_of_a_bag_s_weights():
    with gpus(1).scope():
        layer = tso.layers.KeyedEmbeddingBag(4, WIDTH, "ones")
        layer.build()

    @tf.function(input_signature=[tf.TensorSpec([1, None])], autograph=False)
    def look_up(weights):
        with tf.GradientTape():
            return layer(ints([[1, 2]]), weights, training=True)

    assert look_up([[1.0, 2.0]]).numpy().tolist() == [[1.0] * WIDTH]
    graph = look_up.get_concrete_function().graph
    assert [name for name, _ in compiled_calls_of(graph)] == ["tso_new_rows", "tso_lookup"]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("placement, other", [("replicated", "replicated"), ("sharded", "host")])
def test_a_bad_id_of_another_table_leaves_no_key_without_its_row(placement, other, is_first):
    with gpus(2).scope():
        keyed = tso.layers.KeyedEmbeddingBag(9000, WIDTH, "ones", placement=placement)
        plain = tso.layers.EmbeddingBag(10, WIDTH, placement=other)
        keyed.build(), plain.build(None)
        optimizer, tables = tso.SGD(0.0, fused=False), [keyed.embeddings, plain.embeddings]
        optimizer.build(tables)

    def on_replica(keys, ids):
        lookups = [lambda: keyed(keys, training=True), lambda: plain(ids)]
        with tf.GradientTape() as tape:
            loss = sum(look_up() for look_up in lookups[:: 1 if is_first else -1])
        optimizer.apply(tape.gradient(loss, tables), tables)

    step = tf.function(lambda *batch: gpus(2).run(on_replica, batch), autograph=False)
    for first in range(0, 8000, 1000):
        with pytest.raises(tf.errors.InvalidArgumentError, match="has 10 rows"):
            step(ints([range(first, first + 1000)]), ints([[10]]))
    keys, rows = keyed.items()
    assert len(keys) == 8000 and (rows == 1).all()
    assert optimizer.iterations.numpy() == 0
    if placement == "replicated":
        assert_replicas_identical(gpus(2), [keyed.embeddings])


def trainer(strategy, fused=False, capacity=6, **arguments):
    """Returns a bag of keys, its optimizer, and a step that takes keys and a factor of the loss."""
    with strategy.scope():
        initial = keras.initializers.RandomNormal()
        layer = tso.layers.KeyedEmbeddingBag(
            capacity, WIDTH, initial, mask_key=0, seed=0, **arguments
        )
        layer.build()
        inner = tso.Adam(0.1, idle_rows="defer", fused=fused)
        optimizer = tso.LossScaleOptimizer(inner, 2)
        optimizer.build([layer.embeddings])

    def on_replica(keys, factor):
        with tf.GradientTape() as tape:
            rows = layer(keys, training=True)
            loss = optimizer.scale_loss(tf.reduce_sum(rows * rows) * factor)
        optimizer.apply([tape.gradient(loss, layer.embeddings)])

    @tf.function(
        input_signature=[tf.TensorSpec([None, 2], tf.int64), tf.TensorSpec([])], autograph=False
    )
    def step(keys, factor):
        count = strategy.num_replicas_in_sync
        parts = [keys[i::count] for i in range(count)]
        own = strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group]
        )
        strategy.run(on_replica, (own, factor))

    return layer, optimizer, step


@each_path
def test_overflows_and_short_batches_leave_what_the_host_has(fused):
    """A key gets the row of another in a step that is skipped, and must not inherit its state."""
    batches = [[[1, 2], [3, 0]], [[4, 5], [6, 6]], [[7, 8]], [[7, 1], [9, 0]], [], [[2, 8]]]
    results = []
    for strategy in (tf.distribute.get_strategy(), gpus(2)):
        layer, optimizer, step = trainer(strategy, fused)
        for number, batch in enumerate(batches):
            step(np.array(batch, np.int64).reshape(-1, 2), np.inf if number == 2 else 1.0)
        assert optimizer.skipped_steps.numpy() == 1 and layer.stats()["evicted"] == 5
        results.append([*layer.get_weights(), *map(harness.as_array, optimizer.variables)])
    harness.assert_identical(results[1][1:6], results[0][1:6])
    harness.assert_close(*results)
    assert_replicas_identical(gpus(2), [layer.embeddings, *optimizer.variables])


@needs_registry
@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_a_step_has_no_further_call_and_the_host_needs_no_value_of_a_gpu(placement):
    graph = trainer(gpus(2), None, 100_000, placement=placement)[2].get_concrete_function().graph
    names = {name for name, _ in compiled_calls_of(graph)}
    assert names - {"tso_measure"} == {"tso_lookup", "tso_write"}
    # The host's branch that can move state between shards comes after their lookups.
    assert as_on_gpus.waits_in_a_row(graph) == (placement == "sharded")
    assert "Assert" not in {op.type for op in counted_ops(graph)}
    assert harness.table_sized(graph, 40_000) == []
    branches = [op for op in counted_ops(graph) if op.type == "If" and is_off_host(op)]
    assert len(branches) == 2  # Each enlarges a stash.
    for branch in branches:
        name = branch.get_attr("then_branch").name
        assert missing(graph._get_function(name).graph.get_operations()) == set()


def test_200_batches_compile_few_programs():
    rng, shapes = np.random.default_rng(0), set()
    layer, _, step = trainer(gpus(1), capacity=5000)
    (stash,) = key_map_of(layer.embeddings)._writer._stashes
    with as_on_gpus.counting_programs() as programs:
        for _ in range(200):
            keys = rng.integers(0, 2 ** rng.integers(1, 20), (rng.integers(1, 1000), 2))
            step(keys, 1.0)
            shapes.add(tuple(variables.read(stash).shape))
    assert layer.stats()["evicted"] > 5000 and len(programs) == 2
    # Each size of the stash may need one more program.
    assert all(len(each) + len(shapes) - 1 <= 12 for each in programs)
