"""Passes over a table of many parts: one thread reads its device, and each part is checked."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

import tf_sparse_opt as tso
from support.increments import assert_same, deferring, fit, make, numbers, state, train
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables import changes


@pytest.fixture(autouse=True)
def _many_parts(monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 399)  # Of 100 rows each.


def test_other_threads_only_take_checksums_on_the_host(device, tmp_path, monkeypatch):
    seen = set()

    def note(kind, inputs, attributes, outputs, *_, **__):
        assert threading.current_thread() is not threading.main_thread()
        tensors = (x for x in (*inputs, *outputs) if isinstance(x, tf.Tensor))
        seen.update((tf.compat.as_str(kind), x.backing_device[-5:]) for x in tensors)

    watched = functools.partial(
        ThreadPoolExecutor, initializer=op_callbacks.add_op_callback, initargs=[note]
    )
    monkeypatch.setattr(changes, "ThreadPoolExecutor", watched)
    with tf.device("CPU:1") if device == "CPU" else contextlib.nullcontext():
        model = train(make(deferring()), 0)
        manager = tso.CheckpointManager(model, tmp_path / "run")
        publisher = tso.Publisher(model, tmp_path / "served")
        for day in range(1, 3):
            manager.save(), publisher.publish(), fit(model, day)
    assert seen == {("Fingerprint", "CPU:0")}


@pytest.mark.parametrize("is_first", [True, False], ids=["full", "increment"])
def test_a_wrong_range_of_the_right_length_raises_and_loses_no_row(is_first, tmp_path, monkeypatch):
    model, real = train(make(deferring()), 0), tf.range
    manager = tso.CheckpointManager(model, tmp_path / "run")
    publisher = tso.Publisher(model, tmp_path / "served")
    paths = [] if is_first else [manager.save() and publisher.publish()]
    train(model, 9)  # Its rows lie in the second part.

    def wrong(*limits, **arguments):
        is_second = [x for x in limits if isinstance(x, int)] == [100, 200]
        return real(*((0, 100) if is_second else limits), **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(tf, "range", wrong)
        for save in (manager.save, publisher.publish):
            with pytest.raises(RuntimeError, match="Rows 100 to 199 were asked for"):
                save()
    assert manager.save() == len(numbers(tmp_path / "run")) == len(paths) + 1
    tso.CheckpointManager(resumed := make(deferring(), seed=1), tmp_path / "run").restore()
    assert_same(state(resumed), state(model), exact=False)
    export, *updates = [*paths, publisher.publish()]
    served, ids = tf.saved_model.load(export), np.arange(200)
    for update in updates:
        served.update(**np.load(update))
    assert_same([served.serve(ids).numpy()], [model(ids).numpy()], exact=False)
