"""A stock model with a shared table, a subclass, a nested model and a layer of KerasRS.

As a script, `converted_runs.py FOLDER` writes the files that `tests/fixtures/v1/row_penalty` holds.
Those in `converted` are of the same model, from when `convert` moved its L2 into the optimizer.
"""

import sys
from pathlib import Path

import keras
import keras_rs
import numpy as np

import tf_sparse_opt as tso
from support.released_runs import AFTER, BEFORE, IDS, TARGETS, save, state


@keras.saving.register_keras_serializable("tests")
class Scaled(keras.layers.Embedding):
    def call(self, inputs):
        return 2 * super().call(inputs)


def build(rows=16):
    keras.utils.set_random_seed(0)
    ids = keras.Input((2,), dtype="int64")
    shared = keras.layers.Embedding(rows, 3, embeddings_regularizer="l2")
    pooled = keras.Sequential([keras_rs.layers.EmbedReduce(rows, 3, combiner="sqrtn")])
    joined = shared(ids[:, 0]) * shared(ids[:, 1]) + Scaled(rows, 3)(ids[:, 0]) + pooled(ids)
    model = keras.Model(ids, keras.layers.Dense(1)(joined))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    return model


def batch(start):
    return IDS[start : start + 4].astype(np.int64), TARGETS[start : start + 4]


def train(model, starts):
    for start in starts:
        model.train_on_batch(*batch(start))
    return model


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()  # Fails if it exists: a fixture is never written again.
    model = train(tso.convert(build(), "skip"), BEFORE)
    model.optimizer.flush()
    save(model, folder, "keras")
    np.savez(folder / "state.npz", *state(model))
    np.savez(folder / "resumed.npz", *state(train(model, AFTER)))
