"""TensorFlow Recommenders Addons, which needs TensorFlow 2.16 and Keras 2."""

from __future__ import annotations

import zlib

import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow_recommenders_addons import dynamic_embedding

from contestants import RATE, Keyed


def make_keyed(name: str, capacity: int, width: int) -> Keyed:
    """Its table has no limit, so new keys evict none."""
    layer = dynamic_embedding.keras.layers.Embedding(
        width,
        initializer=tf_keras.initializers.RandomUniform(),
        init_capacity=2 * capacity,
        name=f"table_{zlib.crc32(name.encode())}",
    )
    adagrad = tf_keras.optimizers.legacy.Adagrad(RATE)
    optimizer = dynamic_embedding.DynamicEmbeddingOptimizer(adagrad)

    @tf.function
    def step(keys: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            bags = tf.reduce_sum(layer(keys), 1)
        variables = layer.trainable_variables
        gradients = tape.gradient(bags, variables, gradient)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return bags

    return Keyed(tf.constant, step, lambda: int(np.asarray(layer.params.size())))
