"""The strategies, sharded bags and the building of shards, within one process."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness, placed
from support.clusters import fits
from tf_sparse_opt.cluster import routing
from tf_sparse_opt.cluster.workers import Parcel
from tf_sparse_opt.storage import rows


@functools.cache
def mirrored(count):
    return tso.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["with_weights", "with_stock_optimizer", "with_ragged_strings"])
def test_fit_equals_one_device(case):
    fits.assert_same(fits.CASES[case](mirrored(3)), fits.on_one_device(case))


def test_strategies_of_several_sizes_and_tensorflows_own_keep_apart():
    """The tests give TensorFlow's own class fresh keys, which these must not rely on."""
    strategies = [
        tso.distribute.MirroredStrategy([f"CPU:{i}" for i in range(n)]) for n in (2, 3, 2)
    ]
    for size, strategy in enumerate(strategies, 1):
        total = tf.function(strategy.run)(
            lambda size=size: tf.distribute.get_replica_context().all_reduce("SUM", tf.ones(size))
        )
        count = strategy.num_replicas_in_sync
        assert strategy.experimental_local_results(total)[0].numpy().tolist() == [count] * size
        assert "_collective_key_base" in vars(strategy)
    assert isinstance(strategies[0], tf.distribute.MirroredStrategy)


def test_reduce_gives_means_where_there_are_any():
    strategy = mirrored(2)

    def values(context):
        i = context.replica_id_in_sync_group
        return {
            "floats": tf.constant([1.0, 3.0]) * i,
            "count": tf.constant(i),
            "ids": tf.constant([i + 4]),
            "uneven": tf.ones([i + 1]),
            "text": tf.constant([str(i)]),
        }

    nest = strategy.experimental_distribute_values_from_function(values)
    means = {key: x.numpy().tolist() for key, x in strategy.reduce("MEAN", nest, None).items()}
    assert means == {"floats": [0.5, 1.5], "count": 0.5, "ids": [4], "uneven": [1], "text": [b"0"]}
    assert strategy.reduce("MEAN", nest["ids"], None).numpy().tolist() == [4.5]
    assert float(strategy.reduce("MEAN", nest["count"], axis=0)) == 0.5
    assert float(strategy.reduce(tf.distribute.ReduceOp.SUM, nest["uneven"], axis=0)) == 3


def test_a_train_step_of_your_own_is_not_weighed():
    class Summing(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.optimizer.scale_loss(tf.reduce_sum(self(data[0])))
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    with mirrored(2).scope():
        model = Summing([keras.Input((), dtype="int64"), tso.layers.Embedding(3, 1, "zeros")])
        model.compile(tso.SGD(1.0))
    model.fit(np.arange(3), np.zeros(3), verbose=0)
    assert model.get_weights()[0].tolist() == [[-1]] * 3


BAGS = st.lists(st.lists(st.integers(0, placed.ROWS - 1), max_size=5), max_size=5)


@given(bags=BAGS, count=st.integers(2, 5))
def test_runs_bring_each_id_to_its_worker_with_its_bag(bags, count):
    pairs = [(i, number) for number, bag in enumerate(bags) for i in bag]
    ids, numbers = (np.array([pair[i] for pair in pairs], int) for i in range(2))
    entries = routing.Entries(tf.constant(ids, tf.int64), tf.constant(numbers, tf.int32), None)
    ((coded, counts),), runs = routing.as_segments(entries, count)
    arrived = []
    for worker, (part, own_bags) in enumerate(
        zip(tf.split(coded, counts), tf.split(*runs), strict=True)
    ):
        own, (length,) = routing.from_segments([Parcel(part, tf.shape(part))])
        assert length == len(own_bags) == len(set(own_bags.numpy()))
        arrived += zip(own.ids.numpy() * count + worker, own_bags.numpy()[own.bags], strict=True)
    assert sorted(arrived) == sorted(pairs)


@functools.cache
def sharded_bag(mask_zero):
    table = np.random.default_rng(0).normal(size=(placed.ROWS, 3)).astype("f4")
    with placed.strategy_of(3).scope():
        arguments = {"combiner": "sum", "mask_zero": mask_zero, "placement": "sharded"}
        return tso.layers.EmbeddingBag(*table.shape, weights=table, **arguments), table


@given(bags=BAGS, mask_zero=st.booleans())
def test_sharded_bags_and_their_gradients(bags, mask_zero):
    (layer, table), rng = sharded_bag(mask_zero), np.random.default_rng(0)
    lengths = np.array(list(map(len, bags)), np.int64)
    flat = np.array([i for bag in bags for i in bag], np.int64)
    ids = tf.RaggedTensor.from_row_lengths(flat, lengths)
    weights, pull = (
        tf.constant(rng.normal(size=len(flat)), tf.float32),
        rng.normal(size=(len(bags), 3)),
    )
    with tf.GradientTape() as tape:
        tape.watch(weights)
        sums = layer(ids, ids.with_values(weights))
        loss = tf.reduce_sum(sums * pull)
    of_table, of_weights = tape.gradient(loss, [layer.embeddings, weights])

    bag_of, kept = np.repeat(np.arange(len(bags)), lengths), (flat != 0) | (not mask_zero)
    matrix = np.zeros((len(bags), placed.ROWS))
    np.add.at(matrix, (bag_of, flat), weights.numpy() * kept)
    harness.assert_close(
        [sums, tf.convert_to_tensor(of_table), of_weights],
        [matrix @ table, matrix.T @ pull, kept * np.sum(table[flat] * pull[bag_of], 1)],
    )
    assert sorted(of_table.indices.numpy()) == sorted(flat[kept])


def test_a_sharded_bag_is_pooled_and_stepped_without_a_row_for_each_id():
    model = placed.model_on(3, "sharded", tso.Adam, layer=tso.layers.EmbeddingBag)
    graph = harness.train_step_graph(model)
    pools = [op for op in graph.get_operations() if op.type == "TsoPool"]
    assert sorted(op.device[-1] for op in pools) == list("000111222")
    needed, waiting = set(), list(graph.control_outputs)
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    gathers = (op for op in needed if op.type in ("GatherV2", "ResourceGather"))
    assert [op.name for op in gathers if op.outputs[0].shape[1:] == [placed.WIDTH]] == []


@pytest.mark.parametrize(
    "initializer, dtype",
    [
        (keras.initializers.RandomUniform(-1, 2, seed=1), "float32"),
        (keras.initializers.RandomUniform(seed=1), "float64"),
        (keras.initializers.RandomNormal(1, 2, seed=2), "bfloat16"),
        (keras.initializers.RandomNormal(seed=2), "float64"),
        (keras.initializers.TruncatedNormal(seed=3), "float64"),
        (keras.initializers.HeNormal(seed=4), "float32"),
        (keras.initializers.GlorotUniform(seed=5), "float16"),
        (keras.initializers.Constant([1.0, 2.0, 3.0]), "float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_shards_are_built_in_parts_with_the_values_of_one_table(monkeypatch, initializer, dtype):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 20)
    parts, in_chunks = [], rows.in_chunks
    monkeypatch.setattr(rows, "in_chunks", lambda shape: parts.append(shape[0]) or in_chunks(shape))
    with placed.strategy_of(2).scope():
        layer = tso.layers.Embedding(101, 3, initializer, dtype=dtype, placement="sharded")
        layer.build()
    assert sum(parts) == 101 and max(parts) <= 28
    expected = harness.as_array(initializer((101, 3), dtype))
    harness.assert_close([harness.as_array(layer.embeddings)], [expected])


def test_an_initializer_with_a_seed_generator_draws_once(monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 20)
    ours, theirs = (
        keras.initializers.RandomNormal(seed=keras.random.SeedGenerator(0)) for _ in range(2)
    )
    for _ in range(2):
        with placed.strategy_of(2).scope():
            layer = tso.layers.Embedding(101, 3, ours, placement="sharded")
            layer.build()
        harness.assert_close([layer.embeddings.numpy()], [theirs((101, 3)).numpy()])
