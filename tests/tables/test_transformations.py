"""Lookups under forward mode, higher derivatives and `tf.vectorized_map`."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, reference
from tf_sparse_opt.tf_compat import tf_private

TABLE, TANGENT = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")
IDS = np.array([[1, 2], [1, 0]])
COUNTS = np.bincount(IDS.ravel(), minlength=5)[:, None]

traced_or_not = pytest.mark.parametrize("path", [harness.FUSED, harness.FUSED_EAGER], ids=str)


@pytest.fixture
def layer(front):
    layer = front.ours.layers.Embedding(5, 3)
    layer.build((None,))
    layer.set_weights([TABLE])
    return layer


def table_of(layer):
    return tf_private.local_copy(getattr(layer.weights[0], "_value", layer.weights[0]))


def check(path, function, expected):
    harness.assert_close([tf.convert_to_tensor(path.compile(function)()).numpy()], [expected])


def gradient_of_cubes(layer):
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(layer(IDS) ** 3)
    return tf.convert_to_tensor(tape.gradient(total, table_of(layer)))


@traced_or_not
def test_forward_mode(layer, path):
    def tangent():
        with tf.autodiff.ForwardAccumulator(table_of(layer), tf.constant(TANGENT)) as forward:
            squares = layer(IDS) ** 2
        return forward.jvp(squares)

    check(path, tangent, (2 * TABLE * TANGENT)[IDS])


@traced_or_not
def test_a_hessian_times_a_vector(layer, path):
    def product():
        with tf.autodiff.ForwardAccumulator(table_of(layer), tf.constant(TANGENT)) as forward:
            gradient = gradient_of_cubes(layer)
        return forward.jvp(gradient)

    check(path, product, 6 * COUNTS * TABLE * TANGENT)


@traced_or_not
def test_the_hessian(layer, path):
    def hessian():
        with tf.GradientTape() as tape:
            gradient = gradient_of_cubes(layer)
        return tape.jacobian(gradient, table_of(layer))

    check(path, hessian, np.diag((6 * COUNTS * TABLE).ravel()).reshape(5, 3, 5, 3))


@traced_or_not
@pytest.mark.parametrize("training", [False, True])
def test_partial_fc_forwards_and_backwards_agree(path, training):
    head = tso.layers.PartialFC(5, 1.0, chunk_size=3)
    head.assign_kernel(TABLE.T)
    features, labels = TANGENT[:2], np.array([4, 1])

    def tangent():
        with tf.autodiff.ForwardAccumulator(head.centers.value, tf.constant(TANGENT)) as forward:
            losses = head(features, labels, training=training)
        return forward.jvp(losses)

    odds = np.exp(features.astype(float) @ TABLE.T)
    errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(5)[labels]
    check(path, tangent, (errors * (features @ TANGENT.T)).sum(axis=1))


@traced_or_not
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_while_forward_mode_watches_the_table(layer, front, path, fused):
    optimizer = front.ours.Adam(harness.RATE, clipnorm=1, l2=0.5, idle_rows="skip", fused=fused)
    front.build(optimizer, layer.weights)
    gradient = harness.sparse(TANGENT[:4], IDS.ravel())

    def step():
        with tf.autodiff.ForwardAccumulator(table_of(layer), tf.constant(TANGENT)):
            optimizer.apply_gradients(
                [(harness.to_tensorflow(gradient, "float32"), layer.weights[0])]
            )

    path.compile(step)()
    expected = reference.Reference("Adam", [TABLE], harness.RATE, clipnorm=1, l2=0.5)
    expected.step([gradient])
    harness.assert_close(layer.get_weights(), expected.weights)


@traced_or_not
@pytest.mark.parametrize("converts", [False, True], ids=["old_tensorflow", "new_tensorflow"])
def test_vectorized_map_keeps_the_gradient_sparse(layer, path, converts):
    def gradient():
        with tf.GradientTape() as tape:
            squares = tf.vectorized_map(lambda ids: layer(ids) ** 2, tf.constant(IDS))
        slices = tape.gradient(squares, table_of(layer))
        assert isinstance(slices, tf.IndexedSlices)
        return slices

    with mock.patch.object(tf_private, "vectorizes_sparse_reads", lambda: converts):
        check(path, gradient, 2 * COUNTS * TABLE)


def test_vectorized_map_checks_the_ids(layer):
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range for variable"):
        tf.vectorized_map(layer, tf.constant([[1], [-1]]))
