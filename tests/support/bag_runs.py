"""A run of `RowwiseAdam` on an `EmbeddingBag` with weights and padding.

As a script, `bag_runs.py FOLDER` writes the files that `tests/fixtures/v1/embedding_bag` holds.
"""

import sys
from pathlib import Path

import keras
import numpy as np

import tf_sparse_opt as tso
from support.released_runs import AFTER, BEFORE, FEATURES, IDS, TARGETS, save, state

#: The last id of each bag is padding, and its weight is not 0.
BAGS = np.pad(IDS, [(0, 0), (0, 1)])


def build():
    """The arguments are not the defaults, so that a file must hold them."""
    keras.utils.set_random_seed(0)
    ids, weights = keras.Input((3,), dtype="int32"), keras.Input((3,))
    rows = tso.layers.EmbeddingBag(16, 3, mask_zero=True, combiner="sqrtn", name="bag")(
        ids, weights
    )
    model = keras.Model([ids, weights], keras.layers.Dense(1)(rows))
    model.compile(tso.RowwiseAdam(0.02, beta_1=0.75, beta_2=0.875, epsilon=1e-3), "mse")
    return model


def train(model, starts):
    for start in starts:
        batch = slice(start, start + 4)
        model.train_on_batch([BAGS[batch], FEATURES[batch]], TARGETS[batch])
    return model


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()  # Fails if it exists: a fixture is never written again.
    model = train(build(), BEFORE)
    save(model, folder, "keras")
    np.savez(folder / "state.npz", *state(model))
    np.savez(folder / "resumed.npz", *state(train(model, AFTER)))
