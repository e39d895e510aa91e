"""Which keys get rows, in tables that are too large to be searched whole."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.harness import assert_identical
from support.keyed import ints, keys_of
from tf_sparse_opt import kernels
from tf_sparse_opt.core import keys as layout


def trainer(capacity, fused=True, **arguments):
    layer = tso.layers.KeyedEmbedding(capacity, 1, seed=0, **arguments)
    layer.build()
    optimizer = tso.SGD(fused=fused)
    optimizer.build(layer.trainable_weights)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    def step(keys):
        with tf.GradientTape() as tape:
            loss = layer(keys, training=True)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights))

    return layer, step


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* has no room")
@pytest.mark.parametrize(
    "policy",
    [
        {},
        {"evict": "lfu", "min_count": 2, "mask_key": 1 << 22},
        {"max_idle_steps": 9, "min_count": 3},
        {"evict": None, "max_idle_steps": 12},
    ],
    ids=["lru", "lfu", "expiry", "fixed"],
)
def test_every_kernel_writes_the_bits_of_the_portable_path(policy, monkeypatch):
    """The counters overflow, and the last batch has more keys than the table has rows."""
    rng, results = np.random.default_rng(0), []
    batches = [rng.integers(0, 3000, 5000) + 1500 * i << 22 for i in range(40)]
    batches[20] = rng.integers(2**40, 2**62, 90_000)
    batches += [np.zeros(0, int), np.arange(19_900).repeat(3), np.arange(21_000).repeat(3)]
    for fused, threads in ((False, 1), (True, 1), (True, 3)):
        monkeypatch.setattr(kernels, "threads", lambda threads=threads: threads)
        layer, step = trainer(20_000, fused, **policy)
        for batch in batches:
            step(batch)
        results.append(layer.get_weights())
    assert layer.stats()["evicted"] and layer.stats()["turned_away"]
    assert_identical(results[1][1:], results[0][1:])
    harness.assert_close(results[1][:1], results[0][:1])
    assert_identical(results[2], results[1])


@pytest.mark.parametrize("stride", [1, 2**22, 2**32, -(2**44)])
def test_keys_in_a_pattern_fill_the_table_and_spread_over_the_index(stride):
    layer, step = trainer(200_000, evict=None)
    keys = np.arange(200_000) * stride
    for batch in np.split(keys, 8):
        step(batch)
    np.testing.assert_array_equal(layer.items()[0], np.sort(keys))
    assert np.mean(np.all(layer.get_weights()[4] != 0, axis=1)) < 0.001


@pytest.mark.parametrize("evict", ["lru", None])
def test_no_key_is_lost_while_a_fifth_of_the_rows_is_vacant(evict):
    layer, step = trainer(100_000, evict=evict, max_idle_steps=77)
    for start in range(0, 400_000, 1000):
        step(np.arange(start, start + 1000))
    assert keys_of(layer) == set(range(400_000 - 78_000, 400_000))


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_full_table_keeps_its_batch_and_the_keys_that_it_values(evict):
    layer, step = trainer(50_000, evict=evict)
    step(np.arange(50_000))
    step(np.arange(0, 50_000, 10).repeat(3))
    for start in range(50_000, 80_000, 500):
        step(np.r_[start : start + 500, 1:100])
        assert keys_of(layer) >= {*range(start, start + 500), *range(100)}
    assert keys_of(layer) >= set(range(0, 50_000, 10)) and layer.stats()["evicted"] == 30_000


def test_a_batch_that_nearly_fills_the_table_finds_the_last_rows():
    layer, step = trainer(50_000)
    step(np.arange(50_000))
    step(np.arange(10, 50_010))
    assert keys_of(layer) == set(range(10, 50_010))


def test_counts_are_exact_for_many_keys_and_survive_a_resize():
    layer, step = trainer(20_000, min_count=3)
    keys, model = np.arange(10_000) << 22, keras.Sequential([keras.Input((), dtype="int64"), layer])
    step(keys), step(keys)
    for capacity in (90_000, 20_000):
        tso.resize(model, {layer: capacity})
    assert not keys_of(layer)
    layer(keys[::2], training=True)
    assert keys_of(layer) == set(keys[::2].tolist())


def test_a_flood_of_rare_keys_admits_none_and_leaves_room_to_count():
    layer, step = trainer(10_000, min_count=3)
    for start in range(0, 200_000, 1000):
        step(np.arange(start, start + 1000))
    for _ in range(4):
        step(-np.arange(1, 101))
    assert keys_of(layer) == set(range(-100, 0))


@pytest.mark.parametrize("traced", [False, True])
def test_a_full_table_that_evicts_nothing_warns_once(traced):
    layer, step = trainer(2, evict=None)
    step = step if traced else step.python_function
    step(ints([1, 2]))
    unknown = layer(ints([3, 4, 5]))
    with pytest.warns(UserWarning, match="has no room.*evict=None") as warnings:
        step(ints([3, 1])), step(ints([4]))
    assert len(warnings) == 1 and keys_of(layer) == {1, 2}
    np.testing.assert_allclose(layer(ints([3, 4, 5])) - unknown, [[-0.02]] * 3, rtol=1e-6)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])
def test_every_kernel_turns_a_key_away_whose_buckets_are_full(fused):
    layer, step = trainer(4, fused)
    weights = layer.get_weights()
    weights[4][:] = 2**31 - 1
    layer.set_weights(weights)
    with pytest.warns(UserWarning, match="has no room"):
        step([5, 5])
    assert not keys_of(layer) and layer.stats()["unknown"] == 2


@pytest.mark.filterwarnings("ignore:Layer .* has no room")
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])
@pytest.mark.parametrize("evict", ["lru", None])
def test_every_kernel_keeps_the_count_of_a_key_that_it_turns_away(evict, fused):
    """Key 3 has a counter when it is turned away, key 4 has none, and key 5 is not yet due."""
    layer, step = trainer(3, fused, min_count=3, evict=evict)
    step([0, 1, 2] * 3 + [3])
    step([0, 1, 2, 3, 3, 4, 4, 4, 4, 5])
    assert keys_of(layer) == {0, 1, 2} and layer.stats()["turned_away"] == 2
    layer.remove([0, 1, 2])
    step([3, 4, 5])
    assert keys_of(layer) == {3, 4}


@pytest.mark.filterwarnings("ignore:Layer .* has no room")
def test_every_kernel_stays_within_weights_that_are_no_map():
    layer, step = trainer(300, min_count=2, evict="lfu", max_idle_steps=3)
    rng, weights = np.random.default_rng(0), layer.get_weights()
    noise = [rng.integers(-(2**63), 2**63, w.shape).astype(w.dtype) for w in weights[1:]]
    layer.set_weights([weights[0], *noise])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not the weights of a map"):
        step([1])
    layer.set_weights([*weights[:2], *noise[1:]])
    for _ in range(3):
        step(rng.integers(0, 200, 1000))
    assert layer.stats()["steps"] == 3


@pytest.mark.parametrize("capacity", [10_000, 2**16 * 9, 50_000_000])
def test_the_map_takes_at_most_32_bytes_a_row(capacity):
    pairs = zip(layout.shapes(capacity, min_count=3), layout.DTYPES, strict=True)
    assert sum(np.prod(shape) * dtype.size for shape, dtype in pairs) <= 32 * capacity


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])
def test_an_error_elsewhere_in_the_function_leaves_no_admission_half_done(fused):
    layer, _ = trainer(50_000, fused, embeddings_initializer="ones")

    @tf.function(autograph=False)
    def failing(keys, delay):
        with tf.GradientTape():
            rows = layer(keys, training=True)
        return rows, tf.debugging.check_numerics(tf.reduce_sum(tf.sort(tf.range(delay))) / 0, "")

    for number in range(20):
        with pytest.raises(tf.errors.InvalidArgumentError):
            failing(ints(np.arange(2000) + 2000 * number), tf.constant(1.7**number))
        assert layer.stats()["admitted"] == layer.stats()["keys"] and layer.items()[1].all()


def test_a_step_has_no_tensor_of_the_table_s_size():
    layer, step = trainer(100_000, min_count=2)
    assert harness.table_sized(step.get_concrete_function().graph, 10_000) == []
    assert layer.embeddings.shape == (100_002, 1)


@pytest.mark.parametrize(
    "initializer",
    [
        "uniform",
        "random_normal",
        "truncated_normal",
        "glorot_uniform",
        "he_normal",
        keras.initializers.VarianceScaling(3.0, distribution="untruncated_normal", seed=0),
        keras.initializers.RandomNormal(2.0, 0.5, seed=0),
    ],
)
def test_new_rows_have_the_initializer_s_distribution(initializer):
    keras.utils.set_random_seed(0)
    layer = tso.layers.KeyedEmbedding(1000, 128, initializer, seed=0)
    rows = layer(np.arange(128) << 32, training=True).numpy()
    stock = np.asarray(keras.initializers.get(initializer)((128, 128)))
    shares = np.searchsorted(np.sort(stock, None), np.sort(rows, None)) / rows.size
    assert abs(shares - np.linspace(0, 1, rows.size)).max() < 0.018  # Kolmogorov-Smirnov, at 1%.
    for each in (rows, rows.T):
        assert abs(np.corrcoef(each) - np.eye(128)).max() < 0.45


def test_a_new_row_depends_on_the_seed():
    def row(seed):
        layer = tso.layers.KeyedEmbedding(9, 4, seed=seed)
        return layer(ints([3]), training=True).numpy().tobytes()

    assert row(1) == row(1) and len({row(1), row(2), row(None), row(None)}) == 4
