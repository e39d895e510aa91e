"""A model whose table has pending steps, and its weights by the float64 reference."""

import keras
import numpy as np

import tf_sparse_opt as tso
from support import harness, reference

ROWS = 40
INITIAL = np.random.default_rng(0).uniform(-1, 1, (ROWS, 3)).astype(np.float32)
BATCHES = np.array([[20, 20, 31], [22, 23, 20], [25, 25, 25], [31, 26, 27], [28, 29, 29]])
ADAM = {"beta_1": 0.75, "weight_decay": 0.5}
BETAS = {"beta_1": 0.75, "beta_2": 0.984375, "weight_decay": 0.125}
CASES = [
    (name, arguments | (BETAS if "Adam" in name else {"weight_decay": 0.125}))
    for name, arguments in harness.CASES
    if name not in ("Ftrl", "Lion", "Nadam")
]
CASES += [
    ("Ftrl", {"weight_decay": 0.125}),
    ("Ftrl", {"l1_regularization_strength": 0.5, "l2_regularization_strength": 0.25, "beta": 0.5}),
]
CASES += [("SGD", arguments | {"l2": 0.25}) for name, arguments in CASES if name == "SGD"]


def make(mode="defer", **arguments):
    model = keras.Sequential([keras.Input((), dtype="int64"), tso.layers.Embedding(ROWS, 3)])
    model.set_weights([INITIAL])
    if mode:
        compile_(model, mode, **arguments)
    return model


def compile_(model, mode="defer", **arguments):
    model.compile(tso.Adam(harness.RATE, idle_rows=mode, **ADAM | arguments), "mse")


def train(model):
    """Unlike `fit`, this leaves steps pending."""
    for ids in BATCHES:
        model.train_on_batch(ids, np.ones((3, 3), np.float32))
    return model


def expected(runs=1):
    """The table after `train`, by the float64 reference. Each run has a new optimizer."""
    weights = [INITIAL]
    for _ in range(runs):
        run = reference.Reference("Adam", weights, harness.RATE, idle_rows="update", **ADAM)
        for ids in BATCHES:
            run.step([(2 * (run.weights[0][ids] - 1) / 9, ids, 0)])
        weights = run.weights
    return weights
