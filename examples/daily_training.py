"""The daily job of daily_retrieval.py. It trains on one day's clicks, saves and publishes.

Its last line is the path that it has published.

Usage: python daily_training.py FOLDER DAY STEPS [kill]
"""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import daily_stream
import tf_sparse_opt as tso

BATCH, WIDTH, CAPACITY = 512, 32, 200_000


def two_towers(day: int) -> keras.Model:
    """Scores each of some users against each of some items, by the features of that day."""
    inputs = {"user": keras.Input((), dtype="string", name="user")}
    inputs["item"] = keras.Input((), dtype="int64", name="item")
    users = tso.layers.KeyedEmbedding(CAPACITY, WIDTH, key_dtype="string", seed=0, name="users")
    items = tso.layers.KeyedEmbedding(CAPACITY, WIDTH, max_idle_steps=1000, seed=1, name="items")
    of_users, of_items = users(inputs["user"]), items(inputs["item"])
    if day >= daily_stream.DAY_OF_CATEGORIES:
        inputs["category"] = keras.Input((), dtype="int64", name="category")
        of_items += tso.layers.Embedding(100, WIDTH, "zeros", name="categories")(inputs["category"])
    model = keras.Model(inputs, keras.ops.matmul(of_users, keras.ops.transpose(of_items)))
    model.compile(tso.Adagrad(0.3, 1e-6), keras.losses.SparseCategoricalCrossentropy(True))
    return model


def batches(day: int, steps: int) -> tf.data.Dataset:
    """The items of the other clicks in a batch are a click's negatives."""
    clicks = daily_stream.log(day, steps * BATCH), np.tile(np.arange(BATCH), steps)
    return tf.data.Dataset.from_tensor_slices(clicks).batch(BATCH)


def kill(batch: int, logs: object = None) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def main(folder: Path, day: int, steps: int, is_killed: bool) -> None:
    model = two_towers(day)
    manager = tso.CheckpointManager(model, folder / "run")
    if day == daily_stream.DAY_OF_CATEGORIES:
        report = tso.warm_start(model, folder / "run")
        print(f"  A warm start keeps {report.loaded}, and adds {report.fresh}.")
    else:
        manager.restore()

    callbacks = [tso.callbacks.IncrementalCheckpoint(manager, label=f"day {day}")]
    if is_killed:
        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=kill))
    history = model.fit(batches(day, steps), shuffle=False, verbose=0, callbacks=callbacks)

    # A model that knows nothing has the loss log(BATCH). After day 1, a worse one is a bad log.
    if day > 1 and (loss := history.history["loss"][0]) > np.log(BATCH):
        manager.restore(f"day {day - 1}")
        manager.save(label=f"day {day}", metadata={"undone_for_loss": loss})
        print(f"  Day {day} had a loss of {loss:.1f}, and is undone.")
    print(tso.Publisher(model, folder / "published").publish())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:] == ["kill"])
