"""Only a trace that is declared never to run may leave out what a lookup needs."""

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support.harness import assert_close
from support.keyed import ints, keys_of


def test_a_function_with_the_name_of_keras_graphs_gets_keys_and_pending_steps():
    keyed, plain = tso.layers.KeyedEmbedding(9, 1), tso.layers.Embedding(9, 1, "zeros")
    keyed.assign([5], [[3.0]])
    optimizer = tso.SGD(1.0, momentum=0.5, idle_rows="defer")
    for row in (5, 6):
        with tf.GradientTape() as tape:
            loss = plain(ints([row]))
        optimizer.apply(tape.gradient(loss, plain.trainable_weights), plain.trainable_weights)

    @tf.function
    def scratch_graph(keys):
        return keyed(keys), plain(keys)

    assert_close([rows.numpy() for rows in scratch_graph(ints([5]))], [[[3]], [[-1.5]]])


def test_a_function_that_is_first_traced_while_keras_infers_shapes_gives_real_rows():
    layer = tso.layers.KeyedEmbedding(9, 1)
    layer.assign([5], [[3.0]])
    look_up = tf.function(layer, input_signature=[tf.TensorSpec([None], tf.int64)])

    class Block(keras.layers.Layer):
        def call(self, keys):
            return look_up(keys)

    assert Block()(keras.Input((), dtype="int64")).shape == (None, 1)
    assert look_up(ints([5])).numpy().tolist() == [[3]]


def test_an_audit_admits_nothing_and_leaves_the_next_step_alone():
    layer = tso.layers.KeyedEmbedding(9, 1)
    model, data = keras.Sequential([keras.Input((), dtype="int64"), layer]), (np.arange(2),) * 2
    model.compile(tso.SGD(), "mse")
    assert tso.audit(model, *data) == [] and not keys_of(layer)
    model.train_on_batch(*data)
    assert keys_of(layer) == {0, 1}
