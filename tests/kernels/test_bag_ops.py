"""The ops of a pooled lookup: large inputs, and no trust in any."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from support.kernel_ops import group
from tf_sparse_opt import kernels


@given(
    count=st.sampled_from([0, 1, 2048, 2049, 9000, 70_000]),
    rows=st.sampled_from([1, 50, 2**40]),
    threads=st.integers(1, 5),
)
def test_grouping_on_all_threads(count, rows, threads):
    rng = np.random.default_rng(count)
    ids = (rng.zipf(1.1, count) % 2**20 * 2**20 + 7) % rows
    bags, scales = rng.integers(0, 3, count, np.int32), np.arange(count, dtype=np.float64)
    distinct, starts, order, entries = group(
        ids, tf.zeros([3, 1]), [rows, 1], bags, scales, threads
    )
    entries, sizes = entries.numpy().astype(int), np.diff(starts)
    np.testing.assert_array_equal(distinct, np.unique(ids))
    np.testing.assert_array_equal(np.sort(entries), np.arange(count))
    np.testing.assert_array_equal(ids[entries], np.repeat(distinct, sizes))
    np.testing.assert_array_equal(order, bags[entries])
    assert (np.diff(entries)[np.diff(ids[entries]) == 0] > 0).all()  # Each keeps its order.


@pytest.mark.parametrize("lengths", ["equal", "one huge"])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_pooling_over_many_tasks(lengths, dtype):
    rng = np.random.default_rng(0)
    sizes = (
        np.full(3000, 9) if lengths == "equal" else np.r_[0, 20_000, rng.integers(0, 4, 3000), 0]
    )
    # Small integers are exact in every dtype, and so are their sums.
    table, ids = rng.integers(-4, 5, (500, 70)), rng.integers(0, 500, sizes.sum())
    variable, wide = (
        tf.Variable(tf.cast(table, dtype)),
        "float64" if dtype == "float64" else "float32",
    )
    splits = [np.r_[0, sizes.cumsum()]]
    sums = kernels.ops().tso_pool(
        [variable.handle], ids, splits, [], wide, dtype, True, "w", table.shape, 4
    )
    expected = np.zeros((len(sizes), 70))
    np.add.at(expected, np.repeat(np.arange(len(sizes)), sizes), table[ids] * (ids != 0)[:, None])
    np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize(
    "fault",
    [
        {"ids": np.array([0, 3])},
        {"ids": np.array(0)},
        {"splits": [np.array([0, 3])]},
        {"splits": [np.array([0, 2, 1, 2])]},
        {"splits": [np.array([0, 2], np.int32)]},
        {"splits": [np.zeros(0, np.int64)]},
        {"weights": [tf.ones(1)]},
        {"weights": [tf.ones(2, tf.float64)]},
        {"T": tf.float64},
        {"variable_shape": [4, 2]},
    ],
    ids=lambda fault: "-".join(fault),
)
def test_the_pool_checks_its_inputs(fault):
    table = tf.Variable(tf.ones([3, 2]))
    arguments = {"ids": np.array([0, 2]), "splits": [], "weights": []}
    arguments |= {"T": tf.float32, "stored_as": tf.float32, "mask_zero": False, "threads": 0}
    arguments |= {"variable_name": "w", "variable_shape": [3, 2]}
    assert kernels.ops().tso_pool([table.handle], **arguments).numpy().tolist() == [2, 2]
    with pytest.raises(tf.errors.InvalidArgumentError):
        kernels.ops().tso_pool([table.handle], **arguments | fault)


@pytest.mark.parametrize(
    "fault",
    [
        {"indices": [0, 3]},
        {"indices": [0]},
        {"bags": [0, 1]},
        {"bags": [0, -1]},
        {"values": tf.ones([1, 3])},
        {"scales": tf.ones(1)},
        {"scales": tf.ones(2, tf.int32)},
    ],
    ids=lambda fault: "-".join(fault),
)
def test_the_grouping_checks_its_inputs(fault):
    arguments = {"indices": [2, 2], "values": tf.ones([1, 2]), "shape": [3, 2], "bags": [0, 0]}
    assert group(**arguments)[0].numpy().tolist() == [2]
    with pytest.raises(tf.errors.InvalidArgumentError):
        group(**arguments | fault)
