"""Published folders, and servers that follow them as the manual says.

As a script, `serving.py FOLDER` writes the files that `tests/fixtures/v*/published` hold.
"""

import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import increments

IDS = np.arange(increments.ROWS)


def assert_serves(served, model, inputs=IDS, atol=1e-7):
    answers = (np.asarray(x, np.float64) for x in (served.serve(inputs), model(inputs)))
    np.testing.assert_allclose(*answers, 2e-6, atol)


def tower(model):
    return keras.Sequential([keras.Input((), dtype="int64"), model.layers[0]])


def names_in(folder):
    return sorted(tf.io.gfile.listdir(str(folder)))


def number_of(path):
    return int(os.path.basename(path).removesuffix(".npz"))


def sent_rows(path, place=0):
    with np.load(path) as file:
        return file[f"ids_{place}"].tolist()


def step(optimizer, layer, ids, seed=0):
    """An eager step of one table, which costs no trace."""
    table, rng = layer.embeddings, np.random.default_rng(seed)
    values = tf.cast(rng.normal(size=(len(ids), table.shape[1])), table.dtype)
    optimizer.apply([tf.IndexedSlices(values, np.int64(ids), table.shape)], [table])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()  # Fails if it exists: a fixture is never written again.
    model = increments.make(increments.deferring())
    publisher = tso.Publisher(model, folder / "entries")
    for day in range(3):
        increments.train(model, day), publisher.publish()
    np.savez_compressed(folder / "weights.npz", *model.get_weights())
