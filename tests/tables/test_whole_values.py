"""A placed table is never whole on an accelerator. The second and third CPU stand in for those."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

import tf_sparse_opt as tso

ROWS, WIDTH = 2**17, 32
TABLE = np.arange(ROWS * WIDTH, dtype=np.float32).reshape(ROWS, WIDTH)
DEVICES = ["CPU:1", "CPU:2"]


@contextlib.contextmanager
def no_large_results():
    found = []

    def watch(kind, inputs, attributes, outputs, *_, **__):
        large = (x for x in outputs if (x.shape.num_elements() or 0) >= TABLE.size // 2)
        found.extend(kind for x in large if x.device.endswith(tuple(DEVICES)))

    op_callbacks.add_op_callback(watch)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(watch)
    assert found == []


@pytest.mark.parametrize("placement", ["host", "sharded"])
def test_whole_values_stay_on_the_host(placement, tmp_path):
    with tf.distribute.MirroredStrategy(DEVICES).scope(), tf.device(DEVICES[0]):
        layer = tso.layers.Embedding(ROWS, WIDTH, placement=placement, weights=-TABLE)
        head = tso.layers.PartialFC(ROWS, placement=placement)
        head.build((None, WIDTH))
        with no_large_results():
            layer.set_weights([TABLE])
            head.assign_kernel(TABLE.T)
            checkpoint = tf.train.Checkpoint(table=layer.embeddings)
            checkpoint.read(checkpoint.write(str(tmp_path / "checkpoint")))
            values = [layer.get_weights()[0], head.centers.numpy()]
    for value in values:
        np.testing.assert_array_equal(value, TABLE)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_rows_of_a_16_bit_table_can_be_sent_to_other_workers(dtype):
    class WithPeers(tf.distribute.MirroredStrategy):
        num_replicas_in_sync = 4

    strategy = WithPeers(DEVICES)
    with strategy.scope():
        layer = tso.layers.Embedding(5, 2, embeddings_initializer="ones", dtype=dtype)
        layer.build()
        optimizer = tso.SGD(0.125)
        optimizer.build(layer.weights)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(tf.constant([1, 1, 3])))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    tf.function(lambda: strategy.run(step), autograph=False)()
    assert layer.get_weights()[0][:, 0].tolist() == [1, 0.5, 1, 0.75, 1]
