"""Tables without rows, or with rows of no width, take steps as any other does."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.options import OPTIONS

shapes = pytest.mark.parametrize("shape", [(0, 4), (5, 0), (0, 0), (0,)], ids=str)
eager_paths = pytest.mark.parametrize("path", harness.EAGER_PATHS, ids=str)


def check(front, path, name, shape, **arguments):
    """A second table shares the norms and the step count, and shows any harm."""
    rng, ids = np.random.default_rng(0), [1, 1, 3] if shape[0] else []
    empty = [harness.sparse(np.zeros((len(ids), *shape[1:])), ids)] * 2 + [np.zeros(shape)]
    steps = [[gradient, harness.random_sparse(rng, (6, 2))] for gradient in empty]
    weights = [np.zeros(shape), rng.normal(size=(6, 2))]
    run = harness.check_against_reference(front, path, name, weights, steps, **arguments)
    assert all(np.isfinite(values).all() for values in run.everything())


@shapes
@eager_paths
def test_every_rule(path, shape):
    for name, arguments in harness.CASES:
        check(harness.KERAS_3, path, name, shape, **arguments)


@shapes
@eager_paths
def test_every_option(path, shape):
    for arguments in OPTIONS.values():
        check(harness.KERAS_3, path, "RowwiseAdagrad", shape, **arguments)


@pytest.mark.parametrize("shape", [(0, 4), (5, 0)], ids=str)
def test_traced(path, shape):
    check(harness.KERAS_3, path, "Adam", shape, **OPTIONS["together"])


@shapes
@pytest.mark.parametrize("path", [harness.FUSED_EAGER, harness.FUSED, harness.XLA], ids=str)
def test_a_lookup_and_a_scaled_step(path, shape):
    table, ids = tf.Variable(tf.zeros(shape)), tf.constant([1, 1] if shape[0] else [], tf.int64)
    optimizer = tso.LossScaleOptimizer(tso.Adam())
    optimizer.build([table])

    def step():
        with tf.GradientTape() as tape:
            rows = tso.gather(table, ids)
        optimizer.apply([tape.gradient(rows, table)], [table])
        return rows

    assert path.compile(step)().shape == (len(ids), *shape[1:])
    assert (int(optimizer.inner_optimizer.iterations), int(optimizer.skipped_steps)) == (1, 0)


@shapes
def test_ids_are_still_checked(shape):
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        tso.gather(tf.Variable(tf.zeros(shape)), [shape[0]])
