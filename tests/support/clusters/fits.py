"""Runs of `fit` that take a strategy, and must give on any what they give on one device."""

import functools
import warnings

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.shared_losses import with_padding

#: Neither 2, 3 nor 4 divides the rows. The last batch has one example, so most replicas get none.
ROWS, WIDTH, BATCH, EXAMPLES = 7001, 3, 7, 22
ONE_DEVICE = tf.distribute.get_strategy()


class WithTracedStep(keras.Sequential):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


def normal(seed):
    return keras.initializers.RandomNormal(seed=seed)


def data(count=EXAMPLES, seed=0):
    """Bags of ids that repeat. Those of the second batch all lie in the first shard."""
    rng = np.random.default_rng(seed)
    ids = rng.choice([0, 1, 2, 3, 5, 8, 12, 24, ROWS - 1], (count, 4))
    ids[BATCH : 2 * BATCH] = 12 * rng.integers(0, 3, ids[BATCH : 2 * BATCH].shape)
    return ids, (ids.sum(axis=1, keepdims=True) % 2).astype("float32")


def head(*rows):
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(each) for each in rows])
    return keras.layers.Dense(1, kernel_initializer=normal(9))(joined)


def outcome(model, history, inputs, targets):
    """Of three replicas, one gets no part of the first batch to evaluate."""
    return {
        "weights": model.get_weights(),
        "history": [history.history[name] for name in sorted(history.history)],
        "evaluate": np.ravel(model.evaluate(inputs, targets, batch_size=4, verbose=0)),
        "predict": [model.predict(inputs, batch_size=BATCH, verbose=0)],
    }


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        harness.assert_close(actual[name], expected[name])


def of_ids(strategy, optimizer):
    """A pooled and a plain sharded table, one too short to be sharded, and a replicated one."""
    with strategy.scope():
        ids = keras.Input((4,), dtype="int64")
        bag = tso.layers.EmbeddingBag(ROWS, WIDTH, normal(0), mask_zero=True, placement="sharded")
        plain = tso.layers.Embedding(ROWS, WIDTH, normal(1), placement="sharded")
        short = tso.layers.Embedding(1, WIDTH, normal(2), placement="sharded")
        replicated = tso.layers.EmbeddingBag(ROWS, WIDTH, normal(3))
        model = keras.Model(ids, head(bag(ids), plain(ids), short(ids * 0), replicated(ids)))
        metrics = ["mae", keras.metrics.AUC(from_logits=True, name="auc")]
        model.compile(optimizer(), "mse", metrics=metrics)
    return model


def with_validation(strategy):
    model = of_ids(strategy, lambda: tso.AdamW(0.05, weight_decay=0.1, global_clipnorm=0.5))
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10),
        keras.callbacks.EarlyStopping(patience=2, min_delta=10, restore_best_weights=True),
        keras.callbacks.TerminateOnNaN(),
    ]
    history = model.fit(
        *data(), BATCH, 5, 0, callbacks, validation_data=data(9, seed=1), shuffle=False
    )
    assert len(history.epoch) == 3
    return outcome(model, history, *data())


def with_weights(strategy):
    """The weights of the ids are learned, the loss is a scaled sum, and steps run in a loop."""
    with strategy.scope():
        ids = keras.Input((4,), dtype="int64")
        weights = keras.layers.Reshape((4,))(tso.layers.Embedding(ROWS, 1, "ones")(ids))
        bag = tso.layers.EmbeddingBag(ROWS, WIDTH, normal(0), combiner="sqrtn", placement="sharded")
        model = keras.Model(ids, head(bag(ids, weights)))
        loss = keras.losses.MeanSquaredError(reduction="sum")
        optimizer = tso.LossScaleOptimizer(tso.SGD(0.5 / BATCH, momentum=0.5))
        model.compile(optimizer, loss, steps_per_execution=3)
    model.fit(*data(), BATCH, 2, 0, shuffle=False)
    return {"weights": model.get_weights()}


def with_stock_optimizer(strategy):
    """Its batches come from a generator, which cannot start over."""
    with strategy.scope():
        ids = keras.Input((4,), dtype="int64")
        model = keras.Model(ids, head(keras.layers.Embedding(ROWS, WIDTH, normal(0))(ids)))
        model.compile(keras.optimizers.SGD(0.5), "mse")
    batches = zip(*(np.split(array, range(5, EXAMPLES, 5)) for array in data()), strict=True)
    history = model.fit((batch for batch in batches), shuffle=False, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 5
    return outcome(model, history, *data())


class Keyed(keras.Model):
    """`fit` builds it. Its table is so small that keys are evicted."""

    def __init__(self):
        super().__init__()
        self.bag = tso.layers.KeyedEmbeddingBag(
            10, WIDTH, key_dtype="string", min_count=2, seed=0, placement="sharded"
        )
        self.dense = keras.layers.Dense(1, kernel_initializer=normal(9))

    def call(self, inputs, training=None):
        return self.dense(self.bag(inputs["tags"], training=training))


def with_ragged_strings(strategy):
    rng = np.random.default_rng(0)
    tags = [[f"tag {i // 3 + rng.integers(4)}" for _ in range(i % 4)] for i in range(2 * EXAMPLES)]
    examples = {"tags": tf.ragged.constant(tags)}, rng.normal(size=(len(tags), 1)).astype("f4")
    batches = tf.data.Dataset.from_tensor_slices(examples).batch(BATCH)
    with strategy.scope():
        model = Keyed()
        model.compile(tso.Adam(0.05), "mse")
    history = model.fit(batches, validation_data=batches, epochs=2, verbose=0, shuffle=False)
    stats = model.bag.stats()
    assert stats["evicted"] > 0
    keys, rows = model.bag.items()
    return {
        "items": [keys % 1000, rows, list(stats.values())],
        "history": list(history.history.values()),
        "predict": [model.predict(batches, verbose=0)],
    }


def with_ragged_outputs(strategy):
    """In bfloat16, which TensorFlow's collectives cannot gather."""
    with strategy.scope():
        table = tso.layers.Embedding(ROWS, WIDTH, normal(0), placement="sharded", dtype="bfloat16")
        model = keras.Sequential([keras.Input((None,), dtype="int64"), table])
    ids = tf.ragged.constant([[1, 2], [], [ROWS - 1], [3, 3, 4], [5]])
    rows = model.predict(tf.data.Dataset.from_tensor_slices(ids).batch(3), verbose=0)
    return {"rows": [rows.values.numpy().astype("f4"), rows.row_splits.numpy()]}


def with_classes(strategy):
    with strategy.scope():
        inputs = keras.Input((4,)), keras.Input((), dtype="int64")
        classes = tso.layers.PartialFC(
            13, 1.0, centers_initializer=normal(0), chunk_size=5, placement="sharded"
        )
        model = keras.Model(inputs, classes(*inputs))
        model.compile(tso.SGD(0.1))
    examples = [np.sin(data()[0]).astype("f4"), data()[0][:, 0] % 13]
    history = model.fit(examples, batch_size=BATCH, verbose=0, shuffle=False)
    return {
        "weights": [classes.centers.numpy(), *map(np.array, classes.top_k(examples[0], 3))],
        "losses": [history.history["loss"], model.predict(examples, verbose=0)],
    }


CASES = {
    case.__name__: case
    for case in (
        with_validation,
        with_weights,
        with_stock_optimizer,
        with_ragged_strings,
        with_ragged_outputs,
        with_classes,
        with_padding,
    )
}


@functools.cache
def on_one_device(case):
    """Its few steps take less time than tracing them would."""
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not apply to tf.data")
            return CASES[case](ONE_DEVICE)
    finally:
        tf.config.run_functions_eagerly(False)
