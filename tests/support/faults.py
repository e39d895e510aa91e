"""A run whose every version is known, and ways to cut its saves short.

As a script, `faults.py FOLDER COUNT` kills so many processes while they save to one folder.
"""

import contextlib
import itertools
import os
import signal
import sys
import traceback
import warnings

import keras
import numpy as np

import tf_sparse_opt as tso

SHAPE = (600, 8)
#: About the lines that a full save and the clearing up after it run.
LINES = 4000


def table_at(version):
    """Each version has changed a few rows, and each fourth has changed all."""
    table = np.random.default_rng(version // 4).random(SHAPE, np.float32)
    for step in range(version % 4):
        table[10 * step : 10 * step + 15] += step + 1
    return table


def make():
    """The bias holds the version."""
    layers = tso.layers.Embedding(*SHAPE, "zeros"), keras.layers.Dense(1, kernel_initializer="ones")
    return put(keras.Sequential([keras.Input((), dtype="int64"), *layers]), 0)


def put(model, version):
    model.weights[0].assign(table_at(version))
    model.weights[-1].assign([float(version)])
    return model


def version_of(model):
    """It checks that the table is that version's."""
    version = int(model.weights[-1].numpy()[0])
    np.testing.assert_array_equal(model.weights[0].numpy(), table_at(version))
    return version


@contextlib.contextmanager
def after_lines(count, action):
    """Calls `action` once this thread has run so many lines of the code that saves."""
    seen, names = (
        itertools.count(),
        ("checkpointing", "tf_sparse_opt/files", "changes.py", "zipfile"),
    )

    def on_line(frame, event, argument):
        if event == "line" and next(seen) == count:
            action()
        return on_line

    def on_call(frame, event, argument):
        path = frame.f_code.co_filename
        is_ours = any(name in path for name in names) and "tests" not in path
        is_finalizer = "__del__" in (frame.f_code.co_name, frame.f_back.f_code.co_name)
        return on_line if is_ours and not is_finalizer else None

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


def save_until_killed(folder, reported, line, pipe):
    model = make()
    manager = tso.CheckpointManager(model, folder, max_to_keep=1)
    manager.restore()
    assert version_of(model) in (reported, reported + 1), (version_of(model), reported)
    os.write(pipe, b"%d\n" % version_of(model))
    with after_lines(line, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        for version in itertools.count(version_of(model) + 1):
            put(model, version)
            manager.save()
            os.write(pipe, b"%d\n" % version)


def kill_many(folder, count):
    """TensorFlow has not started in this process, so each fork can start it anew."""
    warnings.simplefilter("error", UserWarning)  # No save is ever found damaged.
    reported = 0
    for line in np.random.default_rng(0).integers(0, 2 * LINES, count):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                save_until_killed(folder, reported, line, writer)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(writer)
        with os.fdopen(reader) as lines:
            versions = list(map(int, lines))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        reported = versions[-1]
    print(reported)


if __name__ == "__main__":
    kill_many(sys.argv[1], int(sys.argv[2]))
