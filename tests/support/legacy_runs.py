"""One Keras 2 training run, and the ways to save and resume it. Needs neither Keras 3 nor pytest.

`python legacy_runs.py resume FOLDER` resumes from every file in the folder, and writes the
results beside them. `python legacy_runs.py write FOLDER` makes a new set of fixtures.
"""

import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from tf_sparse_opt.legacy.keras_private import keras

IDS = np.random.default_rng(0).integers(0, 8, (12, 2)).astype(np.int32)
TARGETS = np.sin(IDS.sum(axis=1, keepdims=True)).astype(np.float32)
#: The second of the three batches overflows.
TARGETS[5] = np.inf


def make_optimizer():
    inner = tso.legacy.NovoGrad(
        0.05, weight_decay=0.125, amsgrad=True, use_ema=True, gradient_accumulation_steps=3
    )
    return tso.legacy.LossScaleOptimizer(inner, initial_scale=1024)


def make_model(optimizer=make_optimizer, seed=0):
    initial = keras.initializers.RandomUniform(-1, 1, seed=seed)
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            tso.legacy.layers.Embedding(10, 3, embeddings_initializer=initial),
            keras.layers.Flatten(),
            keras.layers.Dense(1, kernel_initializer=initial),
        ]
    )
    if optimizer:
        model.compile(optimizer(), "mse")
    return model


def fit(model, epochs=1, callbacks=()):
    model.fit(IDS, TARGETS, 4, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))
    return model


def everything(model):
    return model.get_weights() + model.optimizer.get_weights()


def scale_and_counters(optimizer):
    return float(optimizer.loss_scale), int(optimizer.dynamic_counter), int(optimizer.skipped_steps)


class Interruption(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise InterruptedError


def write(folder):
    """Trains for one epoch, which ends in the midst of an accumulation, and saves in every way."""
    model, callbacks = make_model(), keras.callbacks
    try:
        fit(
            model,
            2,
            [
                callbacks.ModelCheckpoint(f"{folder}/callback.h5"),
                callbacks.ModelCheckpoint(f"{folder}/callback", save_weights_only=True),
                callbacks.BackupAndRestore(f"{folder}/backup"),
                Interruption(),
            ],
        )
    except InterruptedError:
        for name in ("model.h5", "model.keras", "saved_model"):
            model.save(f"{folder}/{name}")
        for name in ("weights", "weights.h5", "model.weights.h5"):
            model.save_weights(f"{folder}/{name}")
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(f"{folder}/train")
    return model


def from_weights(path):
    model = make_model(seed=1)
    model.load_weights(path)
    return model


def from_weights_before_compile(path):
    model = make_model(None, seed=1)
    model.load_weights(path)
    model.compile(make_optimizer(), "mse")
    return model


def from_checkpoint(path):
    model = make_model(seed=1)
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(path)
    return model


def from_saved_model(path):
    model = keras.models.load_model(path)
    model.load_weights(path)
    return model


#: The ways that bring back all state.
EXACT = {
    "h5": (keras.models.load_model, "model.h5"),
    "saved_model": (from_saved_model, "saved_model"),
    "weights": (from_weights, "weights"),
    "weights_before_compile": (from_weights_before_compile, "weights"),
    "checkpoint": (from_checkpoint, "train"),
    "callback_h5": (keras.models.load_model, "callback.h5"),
    "callback_weights": (from_weights, "callback"),
}
#: The ways in which Keras 2 leaves the optimizer's state behind.
LOSSY = {
    "keras": (keras.models.load_model, "model.keras"),
    "saved_model_alone": (keras.models.load_model, "saved_model"),
    "keras_weights": (from_weights, "model.keras"),
    "weights_h5": (from_weights, "weights.h5"),
    "dot_weights_h5": (from_weights, "model.weights.h5"),
}


def load(folder, way):
    function, name = {**EXACT, **LOSSY}[way]
    return function(f"{folder}/{name}")


def resume(folder, way):
    """The state after the second epoch, and the package's warnings on the way there."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if way == "backup":
            model = fit(
                make_model(seed=1), 2, [keras.callbacks.BackupAndRestore(f"{folder}/backup")]
            )
        else:
            model = fit(load(folder, way))
    return everything(model), [str(w.message) for w in caught if "NovoGrad" in str(w.message)]


if __name__ == "__main__":
    command, folder = sys.argv[1:]
    if command == "write":
        model = write(folder)
        np.savez(f"{folder}/saved.npz", *everything(model))
        np.savez(f"{folder}/resumed.npz", *everything(fit(make_model(), 2)))
    else:
        results = {way: resume(folder, way) for way in [*EXACT, "backup"]}
        Path(folder, "results.pickle").write_bytes(pickle.dumps(results))
