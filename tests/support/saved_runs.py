"""A run with every kind of state, and the ways to save and resume it with Keras 3.

As a script, `saved_runs.py FOLDER` resumes from each file in the folder and writes the results.
"""

import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso

IDS = np.random.default_rng(0).integers(0, 9, (20, 2)).astype(np.int32)
TARGETS = np.sin(IDS.sum(axis=1, keepdims=True)).astype(np.float32)
TARGETS[5] = np.inf  # So that a step is skipped, and the scale changes.


def build(fused=None, seed=0):
    """One table in float32 and one in bfloat16. An epoch ends in the midst of an accumulation."""
    keras.utils.set_random_seed(seed)
    ids = keras.Input((2,), dtype="int32")
    rows = [tso.layers.Embedding(12, 3, dtype=dtype)(ids) for dtype in ("float32", "bfloat16")]
    flat = keras.layers.Flatten()(keras.layers.Concatenate()(rows))
    model = keras.Model(ids, keras.layers.Dense(1)(flat))
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5)
    inner = tso.NovoGrad(
        rate,
        amsgrad=True,
        weight_decay=0.01,
        use_ema=True,
        ema_overwrite_frequency=5,
        gradient_accumulation_steps=3,
        fused=fused,
    )
    model.compile(tso.LossScaleOptimizer(inner, 512.0, dynamic_growth_steps=4), "mse")
    return model


def fit(model, epochs=2, **arguments):
    model.fit(IDS, TARGETS, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **arguments)
    return state(model)


def state(model):
    return [np.asarray(v.numpy(), np.float64) for v in model.weights + model.optimizer.variables]


def arrays(path):
    with np.load(path) as file:
        return [file[f"arr_{i}"] for i in range(len(file))]


def save_all(model, folder):
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))


def from_weights(path, built, **arguments):
    model = build(seed=1, **arguments)
    if built:
        model.optimizer.build(model.trainable_variables)
    if path.suffix == ".h5":
        model.load_weights(path)
    else:
        tf.train.Checkpoint(model=model).read(str(path)).expect_partial()
    return model


LOADERS = {
    "keras": lambda folder: keras.saving.load_model(folder / "model.keras"),
    "weights": lambda folder: from_weights(folder / "model.weights.h5", built=True),
    "weights_unbuilt": lambda folder: from_weights(folder / "model.weights.h5", built=False),
    "checkpoint": lambda folder: from_weights(folder / "checkpoint", built=True),
    "checkpoint_unbuilt": lambda folder: from_weights(folder / "checkpoint", built=False),
}

if __name__ == "__main__":
    warnings.filterwarnings("error", ".*(optimizer|Optimizer).*")
    folder = Path(sys.argv[1])
    for name, load in LOADERS.items():
        np.savez(folder / f"{name}.npz", *fit(load(folder), initial_epoch=1))
    callback = keras.saving.load_model(folder / "callback_1.keras")
    np.savez(folder / "callback.npz", *fit(callback, initial_epoch=1))
    backup = keras.callbacks.BackupAndRestore(folder / "backup")
    np.savez(folder / "backup.npz", *fit(build(seed=1), callbacks=[backup]))
