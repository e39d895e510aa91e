"""Tests that need minutes or more than 10 GB of memory. `make stress` runs them."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso


@pytest.mark.parametrize("idle_rows", ["skip", "update"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_of_more_than_2_to_the_31_elements(axis, idle_rows):
    rows = 2**25 + 1000
    table = tf.Variable(tf.ones([rows, 64], tf.bfloat16))
    optimizer = tso.SGD(0.25, fused=True, idle_rows=idle_rows)
    if axis == 0:
        ids = tf.constant([rows - 1, 5, rows - 1], tf.int32)
        optimizer.apply([tf.IndexedSlices(tf.ones([3, 64], tf.bfloat16), ids)], [table])
        expected = np.repeat([[1], [0.75], [1], [0.5]], 64, axis=1)
    else:
        optimizer.apply([tso.ColumnSlices(tf.ones([rows, 2], tf.bfloat16), [63, 63])], [table])
        expected = [[1] * 63 + [0.5]] * 4
    # Row 999 is where the last row would land if offsets lost their top bit.
    result = tf.cast(tso.gather(table, [999, 5, rows - 2, rows - 1]), tf.float32)
    np.testing.assert_array_equal(result, expected)


def resident_bytes():
    return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def test_100000_steps_with_no_growth_in_memory():
    table = keras.Variable(np.ones((20_000, 16), np.float32))
    optimizer = tso.LossScaleOptimizer(tso.AdamW(idle_rows="defer", clipnorm=1.0, fused=True))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            rows = tso.gather(table, tf.random.uniform([256], 0, 20_000, tf.int64))
            loss = optimizer.scale_loss(tf.reduce_mean(rows**2))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    sizes = []
    for steps in (5_000, 100_000):
        for _ in range(steps):
            step()
        sizes.append(resident_bytes())
    assert int(optimizer.iterations) + int(optimizer.skipped_steps) == 105_000
    assert sizes[1] - sizes[0] < 2**20  # A leak of 16 bytes a step would show.
