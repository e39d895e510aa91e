"""A run with keyed layers, a loss scaler and a `SplitOptimizer` that has a stock part.

As a script, `format_2_runs.py FOLDER` writes the files that `tests/fixtures/v2/keras3` holds.
"""

import sys
from pathlib import Path

import keras
import numpy as np

import tf_sparse_opt as tso
from support import saved_runs

#: Some keys come once, and so are still being counted when the run is saved.
KEYS = np.int64([[7, 2**40], [7, -3], [2**40, 11], [0, 7], [-3, 2**50], [12, 7]])
TARGETS = np.sin(np.arange(12, dtype=np.float32)).reshape(6, 2, 1)


def build(seed=0):
    """The name of the tables' optimizer is that of another rule."""
    keras.utils.set_random_seed(seed)
    table = tso.layers.KeyedEmbedding(8, 3, min_count=2, mask_key=0, seed=seed, name="items")
    layers = [table, keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,), dtype="int64"), *layers])
    split = tso.SplitOptimizer(tso.Adam(0.1, name="adamax"), keras.optimizers.Adam(0.01))
    model.compile(tso.LossScaleOptimizer(split, 512.0, 2), "mse", run_eagerly=True)
    return model


def state(model):
    """In the variables' own dtypes, since float64 cannot hold every key."""
    model.optimizer.build(model.trainable_variables)
    return [np.asarray(v.numpy()) for v in model.weights + model.optimizer.variables]


def train(model):
    for batch in np.split(np.arange(6), 3):
        model.train_on_batch(KEYS[batch], TARGETS[batch])
    return state(model)


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), build()
    np.savez(folder / "state.npz", *train(model))
    saved_runs.save_all(model, folder)
    np.savez(folder / "resumed.npz", *train(model))
