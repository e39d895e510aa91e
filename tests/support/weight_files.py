"""One eager step of a small Keras 3 model, before and after `load_weights`."""

import numpy as np
import tensorflow as tf

from support import harness
from support.harness import KERAS_3


def trained(optimizer, layer=None, seed=0):
    model = harness.table_model(KERAS_3, layer=layer, seed=seed)
    model.compile(optimizer, "mse", run_eagerly=True)
    return train(model)


def train(model):
    """Touches each row once, which even stock Keras gets right."""
    ids = np.arange(50, dtype=np.int32).reshape(25, 2)
    model.train_on_batch(ids, np.sin(ids[:, :1].astype(np.float32)))
    return model


def loaded(optimizer, path, build=True):
    model = harness.table_model(KERAS_3, seed=5)
    model.compile(optimizer, "mse", run_eagerly=True)
    if build:
        optimizer.build(model.trainable_variables)
    model.load_weights(path)
    return model


def write(model, path):
    if path.name == "checkpoint":
        tf.train.Checkpoint(model=model).write(str(path))
    else:
        (model.save if path.suffix == ".keras" else model.save_weights)(path)


def read(optimizer, path, build, **arguments):
    model = harness.table_model(KERAS_3, seed=5, **arguments)
    model.compile(optimizer, "mse", run_eagerly=True)
    if build:
        optimizer.build(model.trainable_variables)
    if path.name == "checkpoint":
        tf.train.Checkpoint(model=model).read(str(path)).expect_partial()
    else:
        model.load_weights(path)
    return model
