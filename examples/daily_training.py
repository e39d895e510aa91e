"""The trainer of daily_retrieval.py. It prints the path that it publishes after each day.

Usage: python daily_training.py FOLDER DAYS STEPS [DAY_OF_THE_KILL]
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


def two_towers() -> keras.Model:
    """Scores each of some users against each of some items."""
    users, items = keras.Input((), dtype="string"), keras.Input((), dtype="int64")
    of_users = tso.layers.KeyedEmbedding(CAPACITY, WIDTH, key_dtype="string", seed=0)(users)
    of_items = tso.layers.KeyedEmbedding(CAPACITY, WIDTH, max_idle_steps=1000, seed=1)(items)
    model = keras.Model([users, items], keras.ops.matmul(of_users, keras.ops.transpose(of_items)))
    model.compile(tso.Adagrad(0.3, 1e-6), keras.losses.SparseCategoricalCrossentropy(True))
    return model


def main(folder: Path, days: int, steps: int, day_of_the_kill: int = -1) -> None:
    model = two_towers()
    manager = tso.CheckpointManager(model, folder / "checkpoints")
    publisher = tso.Publisher(model, folder / "published")
    manager.restore()
    for day in range(int(model.optimizer.iterations) // steps, days):
        # The items of the other clicks in a batch are a click's negatives.
        clicks = daily_stream.clicks(day, steps * BATCH), np.tile(np.arange(BATCH), steps)
        model.fit(tf.data.Dataset.from_tensor_slices(clicks).batch(BATCH), shuffle=False, verbose=0)
        if day == day_of_the_kill:
            os.kill(os.getpid(), signal.SIGKILL)
        print(day, publisher.publish(), flush=True)
        manager.save()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
