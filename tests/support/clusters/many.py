"""The tasks of a large cluster, as the children of one process: `many.py FOLDER`."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.clusters import fits
from support.clusters.launch import fork, own_folder, record
from support.speed import speed_up

#: There is one batch, as each size costs a trace. The last of twelve workers gets none of it.
ROWS, EXAMPLES = 29, 21
IDS = np.random.default_rng(0).integers(0, ROWS - 3, EXAMPLES)
TARGETS = np.sin(np.arange(EXAMPLES, dtype="f4"))


def model_on(strategy):
    with strategy.scope():
        ids = keras.Input((), dtype="int64")
        tables = [
            tso.layers.Embedding(ROWS, 2, fits.normal(0), placement="sharded"),
            tso.layers.Embedding(ROWS, 2, fits.normal(1)),
            tso.layers.KeyedEmbedding(2 * ROWS, 2, seed=0, placement="sharded"),
        ]
        model = keras.Model(ids, fits.head(*(table(ids) for table in tables)))
        model.compile(tso.Adagrad(0.5), "mse")
    return model


def train(strategy, folder):
    model = model_on(strategy)
    checkpoint = tso.callbacks.IncrementalCheckpoint(folder, save_freq=100)
    history = model.fit(IDS, TARGETS, epochs=2, callbacks=[checkpoint], shuffle=False, verbose=0)
    weights, predictions = model.get_weights(), model.predict(IDS, verbose=0)
    model.set_weights([np.zeros_like(each) for each in weights])
    assert tso.CheckpointManager(model, folder).restore() == 1

    numbers = strategy.run(lambda: [tf.distribute.get_replica_context().replica_id_in_sync_group])
    if (count := strategy.num_replicas_in_sync) > 1:
        numbers = strategy.run(lambda number: tf.fill([1, number % 3], number), numbers)
        expected = [number for number in range(count) for _ in range(number % 3)]
        assert strategy.gather(numbers, 1).numpy().tolist() == [expected]
    return {
        "trained": [*weights, history.history["loss"], predictions],
        "restored": state(model),
    }


def state(model):
    return [*model.get_weights(), model.optimizer.iterations.numpy()]


def watch(strategy, folder):
    """It tries all that the workers do, and then restores their save."""
    model, own = model_on(strategy), own_folder() / "written"
    manager, before = tso.CheckpointManager(model, folder), model.get_weights()
    tower = keras.Model(model.input, model.layers[1].output)  # Outside the scope.
    with strategy.scope():
        traced = fits.WithTracedStep([model])
        traced.compile(tso.SGD(), "mse")
    for refused in (
        lambda: traced.fit(IDS, TARGETS, verbose=0),
        lambda: model.fit(IDS, TARGETS, callbacks=[tso.callbacks.IncrementalCheckpoint(own)]),
        lambda: model.train_on_batch(IDS, TARGETS),
        manager.save,
        tso.Publisher(model, own).publish,
        tso.Publisher(tower, own).publish,
    ):
        with pytest.raises(RuntimeError, match=f"'{strategy.cluster_resolver.task_type}' task"):
            refused()
    assert not any(own.glob("*"))
    np.testing.assert_equal(model.get_weights(), before)
    while manager.restore() is None:
        time.sleep(0.5)
    return {"restored": state(model), "loss": [model.evaluate(IDS, TARGETS, verbose=0)]}


def main():
    strategy = tso.distribute.MultiWorkerMirroredStrategy()
    work = train if strategy.cluster_resolver.task_type in ("chief", "worker") else watch
    record("outcome", work, strategy, own_folder().parent / "run")


if __name__ == "__main__":
    speed_up()
    fork(main)
