"""Small models that change from one day to the next, trained by eager steps."""

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from tf_sparse_opt.optimizers.row_access import single_optimizers

WIDTH = 4


def make(optimizer=None, seed=0, **tables):
    """Each table has an input and a Dense head of its own, so none changes another's gradient.

    A table is given as a layer or as a number of rows. By default there is one, "users".
    """
    keras.utils.set_random_seed(seed)
    inputs, outputs = {}, []
    for name, table in (tables or {"users": 20}).items():
        if isinstance(table, int):
            table = tso.layers.Embedding(table, WIDTH, name=name)
        ids = inputs[f"{name}_id"] = keras.Input((), dtype="int64", name=f"{name}_id")
        head = keras.layers.Dense(1, name=f"{name}_head", dtype=table.dtype_policy)
        outputs.append(head(table(ids)))
    model = keras.Model(inputs, outputs)
    if optimizer is not None:
        model.compile(optimizer, "mse", auto_scale_loss=False)
    return model


def keyed(capacity, name="users", **arguments):
    return tso.layers.KeyedEmbedding(capacity, WIDTH, name=name, **arguments)


def train(model, steps=3, seed=0, among=8, optimizer=None):
    """Every table gets the same ids. It leaves deferred steps pending."""
    rng, optimizer = np.random.default_rng(seed), optimizer or model.optimizer
    for _ in range(steps):
        ids, targets = rng.integers(0, among, 4), rng.normal(size=(4, 1)).astype("f4")
        with tf.GradientTape() as tape:
            outputs = model(dict.fromkeys(model.input, tf.constant(ids)), training=True)
            errors = (tf.cast(each, "float32") - targets for each in tf.nest.flatten(outputs))
            loss = optimizer.scale_loss(sum(tf.reduce_mean(error**2) for error in errors))
        weights = model.trainable_variables
        optimizer.apply(tape.gradient(loss, weights), weights)
    return model


def slots(model, weight, optimizer=None):
    """All that the optimizer keeps for a weight, by role."""
    prefix = weight.path.replace("/", "_") + "_"
    parts = single_optimizers(optimizer or model.optimizer)
    found = (v for part in parts for v in part.variables if v.name.startswith(prefix))
    return {v.name.removeprefix(prefix): harness.as_array(v) for v in found}


def weights(model, *names):
    return [harness.as_array(v) for name in names for v in model.get_layer(name).weights]


def state(model, *names):
    """The weights of some layers, and then their slots."""
    variables = [v for name in names for v in model.get_layer(name).trainable_weights]
    kept = [value for v in variables for _, value in sorted(slots(model, v).items())]
    return [*weights(model, *names), *kept]


def table(model, name="users"):
    return model.get_layer(name).weights[0]


def as_source(model, kind, folder):
    if kind == "folder":
        tso.CheckpointManager(model, folder).save()
        return folder
    if kind == "file":
        model.save(folder / "model.keras")
        return folder / "model.keras"
    return model
