"""Stock optimizers that are given summed gradients, as the yardstick of the default mode."""

import numpy as np
import tensorflow as tf

from support import harness
from tf_sparse_opt.engine.idle_rows import SMALL

#: The rows of the smallest `table_model` whose table is not small.
LARGE = SMALL // 4 + 1


def summing(kind):
    class Summing(kind):
        def apply_gradients(self, pairs, *arguments, **keywords):
            dense = [(tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]
            return super().apply_gradients(dense, *arguments, **keywords)

    return Summing


def fit(model, **arguments):
    """16 steps that repeat some ids, and leave most rows idle. Returns the weights."""
    model.fit(*harness.table_data(), batch_size=4, shuffle=False, verbose=0, **arguments)
    return model.get_weights()


def steps(model, count=6, seed=0):
    """Unlike `fit`, this leaves steps pending."""
    ids, targets = (np.split(array, count) for array in harness.table_data(4 * count, seed=seed))
    for batch in zip(ids, targets, strict=True):
        model.train_on_batch(*batch)
    return model


def has_pending_steps(model):
    return not np.array_equal(harness.stored(model.weights[0]), model.get_weights()[0])


def assert_moved_alike(start, actual, expected):
    """To a thousandth of the largest movement, or to float32's rounding."""
    for before, ours, theirs in zip(start, actual, expected, strict=True):
        tolerance = max(1e-3 * np.abs(theirs - before).max(), 1e-6)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
