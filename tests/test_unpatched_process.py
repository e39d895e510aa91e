"""A whole `fit` in a process that has none of the test suite's patches and settings.

The suite changes TensorFlow to save time (see conftest.py and support/speed.py), so a fault that
only shows in TensorFlow as users have it would pass every test that runs in the suite's process.
"""

import json
import os
import re
import runpy
from unittest import mock

import numpy as np

from support import ROOT, processes, reference

ROWS, WIDTH, BATCH, EPOCHS = 40_000, 8, 32, 2

#: Defines `changes`, which tells for each change of the suite whether it is in force.
DETECTOR = """
import functools, gc, sys
import tensorflow as tf
from tensorflow.python.framework import ops

def changes():
    dataset_hook = tf.data.Dataset._apply_debug_options
    found = {
        "garbage collector frozen": gc.get_freeze_count() > 10_000,
        "garbage collector's threshold": gc.get_threshold()[0] > 10_000,
        "unfiltered tracebacks": not tf.debugging.is_traceback_filtering_enabled(),
        "ops without tracebacks": isinstance(ops._create_c_op, functools.partial),
        "no autotuner": not dataset_hook.__module__.startswith("tensorflow."),
        "collective keys": vars(tf.distribute.MirroredStrategy)["_collective_key_base"] != 0,
        "logical devices": len(tf.config.list_logical_devices("CPU")) > 1,
        "strict placement": not tf.config.get_soft_device_placement(),
        "no TF32": not tf.config.experimental.tensor_float_32_execution_enabled(),
        "test modules": "support.speed" in sys.modules,
    }
    return {name: bool(is_in_force) for name, is_in_force in found.items()}
"""

PROGRAM = """
import json, os, runpy, sys
import keras
import numpy as np
import tf_sparse_opt as tso
from tf_sparse_opt.keras3.variables import table_of

folder, epochs = sys.argv[1], int(sys.argv[2])
data = np.load(f"{folder}/data.npz")
layer = tso.layers.Embedding(*data["table"].shape)
model = keras.Sequential([keras.Input((), dtype="int64"), layer])
model.set_weights([data["table"]])
model.compile(tso.Adam(), "mse")
model.fit(data["ids"], data["targets"], epochs=epochs, shuffle=False, verbose=0)
np.save(f"{folder}/trained.npy", model.get_weights()[0])
print(json.dumps({
    "deferred": table_of(layer.embeddings).pending is not None,
    "environment": list(os.environ),
    "changes": runpy.run_path(f"{folder}/detector.py")["changes"](),
}))
"""


def variables_set_by_conftest():
    source = (ROOT / "tests" / "conftest.py").read_text()
    return set(re.findall(r'os\.environ(?:\.setdefault\(|\[)"(\w+)"', source))


def expected_table(table, ids, targets):
    """The table after dense Adam's steps on the mean squared error, by the float64 reference."""
    adam = reference.Reference("Adam", [table], 0.001, idle_rows="update")
    batches = list(zip(ids.reshape(-1, BATCH), targets.reshape(-1, BATCH, WIDTH), strict=True))
    for batch_ids, batch_targets in batches * EPOCHS:
        errors = adam.weights[0][batch_ids] - batch_targets
        adam.step([(2 * errors / errors.size, batch_ids, 0)])
    return adam.weights[0]


def test_fit_with_default_arguments_matches_the_reference(tmp_path):
    rng = np.random.default_rng(0)
    table = rng.uniform(-0.05, 0.05, (ROWS, WIDTH)).astype(np.float32)
    # Ids repeat within each batch. Most of the 60 used rows are idle in any one step.
    ids = rng.choice(ROWS, 60, replace=False)[rng.integers(0, 60, (4, BATCH // 2))]
    ids = np.tile(ids, 2).ravel()
    targets = rng.uniform(1, 2, (len(ids), WIDTH)).astype(np.float32)
    np.savez(tmp_path / "data.npz", table=table, ids=ids, targets=targets)
    (tmp_path / "detector.py").write_text(DETECTOR)
    (tmp_path / "program.py").write_text(PROGRAM)

    variables = variables_set_by_conftest()
    assert {"CUDA_VISIBLE_DEVICES", "XLA_FLAGS"} <= variables
    clean = {name: value for name, value in os.environ.items() if name not in variables}
    with mock.patch.dict(os.environ, clean, clear=True):
        printed = processes.python(tmp_path / "program.py", tmp_path, str(EPOCHS))
    report = json.loads(printed.splitlines()[-1])

    # The detector finds every change in this process, so its finding none there means something.
    changes_here = runpy.run_path(str(tmp_path / "detector.py"))["changes"]()
    assert changes_here == dict.fromkeys(changes_here, True)
    assert report["changes"] == dict.fromkeys(changes_here, False)
    assert variables.isdisjoint(report["environment"])

    assert report["deferred"]
    trained = np.load(tmp_path / "trained.npy")
    np.testing.assert_allclose(trained, expected_table(table, ids, targets), rtol=0, atol=1e-6)
    np.testing.assert_array_equal(np.delete(trained, ids, 0), np.delete(table, ids, 0))
