"""Checks of the kernels, which must pass as they are and fail once a fault is put in."""

import numpy as np

from support import harness
from support.harness import KERAS_3, RATE, Run

#: Around the ends of short and long spans, and over several of each.
RUN_LENGTHS = [1, 2, 31, 32, 33, 64, 95, 1023, 1024, 1025, 2 * 1024 + 70]


def gradient_with_runs(rng, lengths, width):
    """Odd rows, and the last, stay untouched."""
    ids = rng.permutation(np.repeat(2 * rng.permutation(len(lengths)), lengths))
    return harness.sparse(rng.normal(size=(len(ids), width)), ids)


def sums_of_runs(path, lengths=RUN_LENGTHS, width=20, dtype="float64", seed=0):
    """The clipping needs the norm, and the rule a sum over each row's lanes."""
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=(2 * len(lengths) + 1, width))]
    steps = [[gradient_with_runs(rng, lengths, width)] for _ in range(2)]
    arguments = {"clipnorm": 50.0, "initial_accumulator_value": 4.0}
    harness.check_against_reference(
        KERAS_3, path, "RowwiseAdagrad", weights, steps, dtype, **arguments
    )


def overflow_changes_nothing(path):
    rng, arguments = np.random.default_rng(0), {"idle_rows": "defer", "weight_decay": 0.25}
    weights, scale = [rng.normal(size=(7, 20))], 4.0
    wrap = lambda inner: KERAS_3.ours.LossScaleOptimizer(inner, scale)  # noqa: E731
    run = Run(KERAS_3, path, "Adam", weights, wrap=wrap, **arguments)
    KERAS_3.ours.gather(run.variables[0], [0])  # Only a table that is looked up is deferred.
    expected = harness.reference.Reference(
        "Adam", weights, RATE, **arguments | {"idle_rows": "update"}
    )
    # The last step's rows have missed those before.
    for overflows, shift in ((False, 0), (True, 0), (False, 0), (False, 1)):
        values, ids, _ = gradient_with_runs(rng, [1, 70, 3], 20)
        values, ids, _ = gradient = values, ids + shift, 0
        if overflows:
            values[-1, -1] = np.inf
        else:
            expected.step([gradient])
        harness.assert_close(run.step((values * scale, ids, 0)).weights, expected.weights)
        scale /= 1 + overflows
