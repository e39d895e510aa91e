"""Steps whose results are compared between processes."""

import sys

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support.harness import FUSED_EAGER, KERAS_3, Run, random_sparse, sparse


def large_steps():
    """Steps big enough for many tasks, with gradients so small that their squares are denormal."""
    rng, results = np.random.default_rng(0), []
    for name, dtype, axis, options in [
        ("NovoGrad", "float32", 0, {"l2": 0.1, "clipnorm": 1.0}),
        ("RowwiseAdagrad", "bfloat16", 0, {"idle_rows": "update"}),
        ("Adam", "float32", 1, {}),
    ]:
        weights = [rng.normal(size=(3000, 100))]
        values, ids, _ = random_sparse(rng, (3000, 100), (5000, 150)[axis], axis)
        run = Run(KERAS_3, FUSED_EAGER, name, weights, dtype=dtype, **options)
        run.step(sparse(values, ids, axis)).step(rng.normal(size=(3000, 100)))
        fresh = Run(KERAS_3, FUSED_EAGER, name, weights, **options)
        results += run.everything() + fresh.step(sparse(values * 1e-19, ids, axis)).everything()
    return results + pooled_steps(rng)


def pooled_steps(rng):
    """Enough Zipf ids for many parts and tasks, under a norm, whose sum has an order."""
    layer = tso.layers.EmbeddingBag(
        5000, 37, keras.initializers.RandomNormal(seed=0), mask_zero=True
    )
    layer.build()
    optimizer, results = tso.RowwiseAdam(0.1, clipnorm=1.0, idle_rows="defer", fused=True), []
    for _ in range(3):
        ids = (rng.zipf(1.2, (3500, 20)) - 1) % 5000
        weights = tf.constant(rng.random(ids.shape), tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            bags = layer(ids, weights)
        of_table, of_weights = tape.gradient(bags, [layer.weights[0], weights], bags)
        optimizer.apply([of_table], layer.weights)
        results += [bags.numpy(), of_weights.numpy()]
    return results + layer.get_weights()


if __name__ == "__main__":
    np.savez(sys.argv[1], *large_steps())
