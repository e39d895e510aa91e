"""Small runs whose tables are large enough to be saved by rows.

As a script, `increments.py FOLDER` writes the files that `tests/fixtures/v*/increments` hold.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, keyed

ROWS, WIDTH, TOUCHED = 1200, 4, 12


def make(optimizer=None, rows=ROWS, seed=0, table=tso.layers.Embedding, **arguments):
    keras.utils.set_random_seed(seed)
    layers = [table(rows, WIDTH, **arguments), keras.layers.Dropout(0.25, seed=seed)]
    model = keras.Sequential([keras.Input((), dtype="int64"), *layers, keras.layers.Dense(1)])
    if optimizer is not None:
        model.compile(optimizer, "mse")
    return model


def deferring(**arguments):
    return tso.AdamW(0.01, weight_decay=0.1, beta_1=0.5, idle_rows="defer", **arguments)


def batches(day, steps=3):
    """Each day has its own few rows, which repeat."""
    rng = np.random.default_rng(day)
    ids = day * TOUCHED + rng.integers(0, TOUCHED, (steps, 16))
    return ids, rng.normal(size=(steps, 16, 1)).astype("f4")


def train(model, day, steps=3):
    """It leaves steps pending."""
    for batch in zip(*batches(day, steps), strict=True):
        model.train_on_batch(*batch)
    return model


def fit(model, day, steps=3, **arguments):
    data = tf.data.Dataset.from_tensor_slices(batches(day, steps))
    return model.fit(data, shuffle=False, verbose=0, **arguments)


def state(model):
    optimizer = getattr(model, "optimizer", None)
    variables = [*model.variables, *(optimizer.variables if optimizer else [])]
    return [harness.as_array(variable) for variable in variables]


def assert_same(actual, expected, exact=True):
    for ours, theirs in zip(actual, expected, strict=True):
        if exact or theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
        else:
            np.testing.assert_allclose(ours, theirs, 2e-5, 2e-6 * np.abs(theirs).max() + 1e-30)


def path_of(folder, number):
    return Path(folder) / f"save-{number:08d}.npz"


def numbers(folder):
    return sorted(int(path.stem[5:]) for path in Path(folder).iterdir())


def manifest(folder, number):
    with np.load(path_of(folder, number)) as file:
        return json.loads(file["manifest.json"])


def saved_rows(folder, number, place=0):
    """The rows that a save holds of one variable; None if it holds all."""
    name = manifest(folder, number)["changes"][place]["ids"]
    with np.load(path_of(folder, number)) as file:
        return name and file[name].tolist()


def of_fixture():
    """A keyed and a plain table under deferral, weight decay and loss scaling."""
    keras.utils.set_random_seed(0)
    ids = keras.Input((), dtype="int64")
    rows = tso.layers.Embedding(ROWS, WIDTH)(ids), tso.layers.KeyedEmbedding(1400, keyed.WIDTH)(ids)
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Concatenate()(rows)))
    model.compile(tso.LossScaleOptimizer(deferring()), "mse")
    return model


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()  # Fails if it exists: a fixture is never written again.
    model = of_fixture()
    manager = tso.CheckpointManager(model, folder / "run")
    for day in range(3):
        train(model, day), manager.save(f"day {day}", {"day": day}, pin=day == 1)
    np.savez_compressed(folder / "state.npz", *state(model))
    np.savez_compressed(folder / "resumed.npz", *state(train(model, 3)))
