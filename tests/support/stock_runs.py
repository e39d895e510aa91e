"""A stock model with a large table, and eager steps that repeat some ids."""

import keras
import tensorflow as tf

from support import harness
from support.harness import KERAS_3
from support.namesakes import LARGE

X, Y = harness.table_data(24, among=30)
STOCK, L2 = keras.layers.Embedding, keras.regularizers.L2


def make(optimizer, **arguments):
    model = harness.table_model(KERAS_3, LARGE, layer=STOCK, **arguments)
    model.compile(optimizer, "mse")
    return model


def train(model, steps, summed=True):
    """Eagerly. A stock optimizer is right only when it is fed summed gradients."""
    for step in steps:
        batch, variables = slice(3 * step, 3 * step + 3), model.trainable_variables
        with tf.GradientTape() as tape:
            loss = model.compute_loss(y=Y[batch], y_pred=model(X[batch]))
            loss = model.optimizer.scale_loss(loss)
        gradients = tape.gradient(loss, variables)
        model.optimizer.apply(
            list(map(tf.convert_to_tensor, gradients)) if summed else gradients, variables
        )
    return model
