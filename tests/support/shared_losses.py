"""Models whose losses, logs and steps must be the same on any replicas as on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness

ROWS, LENGTH, BATCH = 12, 4, 5


def normal(seed):
    return keras.initializers.RandomNormal(stddev=0.5, seed=seed)


def dense(seed, name=None, **arguments):
    return keras.layers.Dense(1, kernel_initializer=normal(seed), name=name, **arguments)


def table(**arguments):
    return tso.layers.Embedding(ROWS, 3, normal(0), mask_zero=True, **arguments)


def padded():
    """Ids, targets and weights for batches of 5, 5 and 1. The last row of the table is idle.

    The last part of the first batch is all padding, and the last batch leaves replicas empty.
    """
    rng, lengths = np.random.default_rng(0), np.array([4, 1, 3, 0, 0, 1, 1, 2, 4, 4, 3])
    shape = len(lengths), LENGTH
    ids = rng.integers(1, ROWS - 1, shape) * (np.arange(LENGTH) < lengths[:, None])
    return ids, rng.normal(size=(*shape, 1)).astype("f4"), rng.uniform(0.5, 2, shape).astype("f4")


def flat(logs):
    return [float(np.squeeze(logs[name])) for name in sorted(logs)]


def fitted(model, inputs, targets=None, weights=None, **arguments):
    """The logs of each batch, of the epoch and of `evaluate`, and the weights after the epoch."""
    batches = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: batches.append(flat(logs))
    )
    common = {"batch_size": BATCH, "sample_weight": weights, "verbose": 0}
    history = model.fit(inputs, targets, callbacks=[record], shuffle=False, **common, **arguments)
    return {
        "batches": batches,
        "epoch": flat(history.history),
        "evaluate": flat(model.evaluate(inputs, targets, return_dict=True, **common)),
        "weights": model.get_weights(),
    }


def with_padding(strategy):
    """Masked losses of each reduction, penalties, and layers that make merge calls after them."""
    reductions = ["sum_over_batch_size", "mean_with_sample_weight", "sum"]
    with strategy.scope():
        ids = keras.Input((LENGTH,), dtype="int64")
        penalties = keras.regularizers.L2(0.1), keras.regularizers.L1(0.01)
        rows = keras.layers.Embedding(ROWS, 3, normal(0), penalties[0], mask_zero=True)(ids)
        rows = keras.layers.ActivityRegularization(l2=0.01)(rows)
        rows = keras.layers.BatchNormalization()(rows)
        outputs = [
            dense(i, name, kernel_regularizer=penalties[1])(rows)
            for i, name in enumerate(reductions)
        ]
        model = keras.Model(ids, outputs)
        losses = [keras.losses.MeanSquaredError(reduction=name) for name in reductions]
        model.compile(keras.optimizers.SGD(0.1), losses, [1.0, 0.5, 0.1], [["mae"], [], []])
        tso.convert(model, idle_rows="skip")
    ids, targets, weights = padded()
    results = fitted(model, ids, [targets] * 3, [weights] * 3)
    model.reset_metrics()
    batch = ids[:BATCH], [targets[:BATCH]] * 3
    results["on batch"] = [model.train_on_batch(*batch), *model.predict_on_batch(batch[0])]
    return results


def on_one_batch(cluster):
    """Workers refuse batches that differ. A step's counts and logs each take one collective."""
    with cluster.scope():
        ids = keras.Input((LENGTH,), dtype="int64")
        rows = table()(ids)
        model = keras.Model(ids, [dense(i, f"output_{i}")(rows) for i in range(2)])
        model.compile(tso.SGD(0.1), ["mse", "mae"], metrics=[["mae"], ["mse"]])
    ids, targets, _ = padded()
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match="got different batches"):
        model.train_on_batch(ids + cluster.cluster_resolver.task_id, [targets] * 2)
    harness.assert_identical(model.get_weights(), before)

    batch = tf.constant(ids), (tf.constant(targets),) * 2
    dealt = cluster.experimental_distribute_values_from_function(lambda _: batch)

    @tf.function(autograph=False)
    def step():
        return cluster.reduce("MEAN", cluster.run(model.test_step, (dealt,)), axis=0)

    operations = harness.all_operations(step.get_concrete_function().graph)
    assert sum(op.type.startswith("Collective") for op in operations) == 2
    return model.test_on_batch(ids, [targets] * 2)
