"""Small Keras 3 runs whose files, as the first release wrote them, are among the fixtures.

As a script, `released_runs.py CHECKOUT FOLDER [RUN ...]` writes a new subfolder of FOLDER for each
run. CHECKOUT is a built checkout of the release, and must come first on PYTHONPATH.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso

_rng = np.random.default_rng(0)
FEATURES = _rng.normal(size=(40, 3)).astype(np.float32)
LABELS = _rng.integers(0, 30, 40).astype(np.int32)
#: Some of the tables' 16 rows are touched only before saving, some only after, and some never.
IDS = np.vstack([_rng.integers(0, 9, (20, 2)), _rng.integers(4, 13, (20, 2))]).astype(np.int32)
TARGETS = np.sin(IDS.sum(axis=1, keepdims=True)).astype(np.float32)
BEFORE, AFTER = range(0, 20, 4), range(20, 40, 4)
FILES = {"keras": "model.keras", "weights": "model.weights.h5", "checkpoint": "checkpoint"}


def classifier(seed):
    """A model that trains and one that predicts, with the same weights."""
    keras.utils.set_random_seed(seed)
    inputs, labels = keras.Input((3,)), keras.Input((), dtype="int32")
    features = keras.layers.Dense(4)(inputs)
    head = tso.layers.PartialFC(30, 0.3, logits="arcface", scale=8.0, margin=0.25, chunk_size=16)
    trainer = keras.Model([inputs, labels], head(features, labels))
    trainer.compile(tso.SGD(0.05, momentum=0.9, idle_rows="skip"))
    return trainer, keras.Model(inputs, head.top_k(features, k=3))


def tables(seed, optimizer, *dtypes):
    keras.utils.set_random_seed(seed)
    ids = keras.Input((2,), dtype="int32")
    rows = [tso.layers.Embedding(16, 3, dtype=dtype)(ids) for dtype in dtypes]
    rows = [keras.layers.Flatten(dtype="float32")(each) for each in rows]
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Concatenate()(rows)))
    model.compile(optimizer, "mse")
    return model


#: For each run, what builds its model from a seed.
RUNS = {
    "partial_fc": lambda seed: classifier(seed)[0],
    "master_weights": lambda seed: tables(
        seed, tso.Adam(0.01, master_weights=True, idle_rows="skip"), "float16", "bfloat16"
    ),
    "defer": lambda seed: tables(
        seed, tso.AdamW(0.02, weight_decay=0.5, idle_rows="defer"), "float32", "float32"
    ),
}


def train(model, starts):
    """Without `fit`, whose end would apply the pending steps."""
    for start in starts:
        batch = slice(start, start + 4)
        if len(model.inputs) == 2:
            model.train_on_batch([FEATURES[batch], LABELS[batch]])
        else:
            model.train_on_batch(IDS[batch], TARGETS[batch])
    return model


def state(model):
    optimizer = getattr(model, "optimizer", None)
    variables = model.weights + (optimizer.variables if optimizer else [])
    return [np.asarray(variable.numpy(), np.float64) for variable in variables]


def save(model, folder, way):
    path = str(folder / FILES[way])
    if way == "keras":
        model.save(path)
    elif way == "weights":
        model.save_weights(path)
    else:
        tf.train.Checkpoint(model=model).write(path)


def load(build, folder, way):
    """The saved model. `build` makes one with other weights, for the files that hold no model."""
    path = str(folder / FILES[way])
    if way == "keras":
        return keras.saving.load_model(path)
    model = build(1)
    if getattr(model, "optimizer", None):
        model.optimizer.build(model.trainable_variables)
    if way == "weights":
        model.load_weights(path)
    else:
        tf.train.Checkpoint(model=model).read(path).assert_consumed()
    return model


def write_run(name, folder):
    for (
        way
    ) in FILES:  # A run for each, since the first save would leave nothing pending for the next.
        model = RUNS[name](0)
        initial = model.get_weights()[0]
        train(model, BEFORE)
        if name == "defer":
            assert (model.weights[0]._value.numpy()[-1] == initial[-1]).all()
        save(model, folder, way)
        if name == "defer":
            assert (model.get_weights()[0][-1] != initial[-1]).all()
    np.savez(folder / "state.npz", *state(model))
    np.savez(folder / "resumed.npz", *state(train(model, AFTER)))


def write_predictor(folder):
    trainer, predictor = classifier(0)
    train(trainer, BEFORE)
    for way in FILES:
        save(predictor, folder, way)
    np.savez(folder / "state.npz", *state(predictor))
    np.savez(folder / "predicted.npz", *predictor(FEATURES))


if __name__ == "__main__":
    checkout, parent, *names = sys.argv[1:]
    assert Path(tso.__file__).resolve().is_relative_to(Path(checkout).resolve()), tso.__file__
    assert tso.fused_available()
    for name in names or [*RUNS, "top_k"]:
        folder = Path(parent, name)
        folder.mkdir()  # Fails if it exists: a fixture is never written again.
        if name == "top_k":
            write_predictor(folder)
        else:
            write_run(name, folder)
