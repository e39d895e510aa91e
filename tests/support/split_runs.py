"""A run of a `SplitOptimizer` with every kind of state, and the ways to resume it.

As a script, `split_runs.py FOLDER` writes the files that `tests/fixtures/v1/split` holds.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import saved_runs

LOADERS = ["keras", "weights", "weights_unbuilt", "checkpoint", "checkpoint_unbuilt"]


def two_tables(seed=0):
    """The tables have one shape, so that the slots of either would fit the other."""
    keras.utils.set_random_seed(seed)
    ids = keras.Input((2,), dtype="int32")
    rows = [tso.layers.Embedding(12, 3, name=name)(ids) for name in ("users", "items")]
    flat = keras.layers.Flatten()(keras.layers.Concatenate()(rows))
    return keras.Model(ids, keras.layers.Dense(1)(flat))


def build(stock=True, scaled=True, seed=0, **arguments):
    """An epoch ends in the midst of an accumulation."""
    model = two_tables(seed)
    tables = tso.RowwiseAdagrad(0.3, gradient_accumulation_steps=3, use_ema=True)
    dense = (keras.optimizers if stock else tso).Adam(0.01)
    optimizer = tso.SplitOptimizer(tables, dense, ["users", "items"])
    if scaled:
        optimizer = tso.LossScaleOptimizer(optimizer, 512.0, dynamic_growth_steps=4)
    model.compile(optimizer, "mse", **arguments)
    return model


def fit(model, epochs=2, callbacks=(), **arguments):
    """The rate is 0 in the first epoch's last step, so a file must hold the parts' proportion."""

    class Rates(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.02 * (4 - batch) / 4

    scaled = isinstance(model.optimizer, tso.LossScaleOptimizer)
    targets = saved_runs.TARGETS if scaled else np.nan_to_num(saved_runs.TARGETS, posinf=0)
    arguments |= {"batch_size": 4, "shuffle": False, "verbose": 0}
    model.fit(saved_runs.IDS, targets, epochs=epochs, callbacks=[Rates(), *callbacks], **arguments)
    return saved_runs.state(model)


def load(loader, folder, **arguments):
    if loader == "keras":
        return keras.saving.load_model(folder / "model.keras")
    model = build(seed=1, **arguments)
    if not loader.endswith("unbuilt"):
        model.optimizer.build(model.trainable_variables)
    if loader.startswith("weights"):
        model.load_weights(folder / "model.weights.h5")
    else:
        tf.train.Checkpoint(model=model).read(str(folder / "checkpoint")).expect_partial()
    return model


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), build()
    np.savez(folder / "state.npz", *fit(model, epochs=1))
    saved_runs.save_all(model, folder)
    np.savez(folder / "resumed.npz", *fit(model, initial_epoch=1))
