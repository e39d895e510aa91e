"""The ops beside a thread that assigns or checkpoints their variables.

An assignment frees a variable's buffer, and a checkpoint makes it leave copy-on-read mode.
"""

import faulthandler
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso

ROWS, WIDTH, STEPS = 20_000, 16, 50
IDS = tf.constant([[1, 1, ROWS - 1]], tf.int64)
ZEROS = tf.zeros([ROWS, WIDTH])


def checkpoint_read(variable):
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


#: Each keeps the variable's value. Adding zeros does so under the lock, and in new memory.
DISTURBANCES = {
    "assign": lambda v: tf.raw_ops.AssignAddVariableOp(resource=v.handle, value=ZEROS),
    "checkpoint": checkpoint_read,
}
each_disturbance = pytest.mark.parametrize("disturb", DISTURBANCES.values(), ids=DISTURBANCES)


def beside(disturb, variables, step):
    """Runs the step for as long as another thread disturbs the variables. Returns how often."""

    def disturb_each(count, total):
        reads = [x for x in map(disturb, variables) if tf.is_tensor(x)]
        return count + 1, sum((x[0, 0] for x in reads), total)

    def take_step(count):
        step()
        return [count + 1]

    disturbances, steps = (
        tf.function(loop, autograph=False).get_concrete_function()
        for loop in (
            lambda: tf.while_loop(lambda count, _: count < 3000, disturb_each, [0, 0.0]),
            lambda: tf.while_loop(lambda count: count < STEPS, take_step, [0]),
        )
    )
    assert b"Tso" in steps.graph.as_graph_def().SerializeToString()
    thread, count = threading.Thread(target=disturbances, daemon=True), 0
    # No exception gets out of a deadlock.
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    thread.start()
    try:
        while not count or thread.is_alive():
            steps()
            count += STEPS
    finally:
        thread.join()
        faulthandler.cancel_dump_traceback_later()
    return count


@pytest.mark.slow
@each_disturbance
def test_no_step_is_lost(disturb):
    table, optimizer = tf.Variable(ZEROS), tso.SGD(1.0, momentum=0.5, fused=True)
    optimizer.build([table])
    gradient = tf.IndexedSlices(tf.ones([3, WIDTH]), IDS[0])
    variables = [table, optimizer.variables[-1].value]
    count = beside(disturb, variables, lambda: optimizer.apply([gradient], [table]))
    # With a momentum of one half, n steps move a weight by 2 n - 2 times its gradient.
    expected = np.zeros([ROWS, WIDTH])
    expected[1], expected[-1] = -2 * (2 * count - 2), -(2 * count - 2)
    np.testing.assert_allclose(table.numpy(), expected, rtol=0, atol=0.5)


@pytest.mark.slow
@each_disturbance
def test_a_pooled_lookup_reads_live_memory(disturb):
    layer = tso.layers.EmbeddingBag(ROWS, WIDTH, "ones", combiner="sum")
    layer.build()
    errors = tf.Variable(0.0)

    def look_up():
        with tf.GradientTape():
            errors.assign_add(tf.reduce_sum(tf.abs(layer(IDS) - 3)))

    beside(disturb, [layer.weights[0].value], look_up)
    assert errors.numpy() == 0
