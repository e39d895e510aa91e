"""Every way to save and load a deferred table, with a watch on the memory of its device.

As a script, `full_device.py FOLDER` takes them all on a GPU, which gets so little memory that the
table and its two slots take three quarters of it.
"""

import contextlib
import math
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

import tf_sparse_opt as tso
from support import reference
from tf_sparse_opt.core.types import HOST

ARGUMENTS = {"weight_decay": 0.1, "beta_1": 0.5, "epsilon": 1e-12}
RATE, BATCH = 0.0625, 16


@contextlib.contextmanager
def no_large_tensors(devices, size):
    """No eager op may bring a tensor of half that size to one of the devices, or make one there.

    Once a variable has been told not to copy on a read, that read shares its memory and is free.
    """
    found, sharing, shared = [], set(), set()

    def watch(kind, inputs, attributes, outputs, *_, **__):
        if not tf.executing_eagerly():
            return
        kind = tf.compat.as_str(kind)
        inputs = [x for x in inputs if isinstance(x, tf.Tensor)]
        if kind == "DisableCopyOnRead":
            sharing.add(inputs[0]._id)
        elif kind in ("ResourceGather", "ResourceScatterUpdate"):
            sharing.discard(inputs[0]._id)
        elif kind in ("ReadVariableOp", "Identity") and inputs[0]._id in sharing | shared:
            shared.add(outputs[0]._id)
        own = (x for x in (*inputs, *outputs) if x._id not in shared)
        large = [x for x in own if x.shape.num_elements() >= size // 2]
        handles = (x for x in inputs if x.dtype == tf.resource)
        if large and any(x.device.endswith(tuple(devices)) for x in (*large, *outputs, *handles)):
            found.append(kind)

    op_callbacks.add_op_callback(watch)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(watch)
    assert found == [], found


@keras.saving.register_keras_serializable("tests")
def loss(gradient, found):
    return tf.reduce_sum(gradient * found)


class Run:
    """A table that is the whole model, beside the reference for some rows from all its parts."""

    def __init__(self, device, shape, folder, jit_compile=True):
        self.shape, self.folder, self.devices = shape, Path(folder), [device]
        self.rng = np.random.default_rng(0)
        self.ids = np.linspace(0, shape[0] - 1, 4 * BATCH).astype(np.int64)
        layer = tso.layers.Embedding(*shape)
        self.model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        self.model.compile(
            tso.AdamW(RATE, idle_rows="defer", **ARGUMENTS),
            loss,
            jit_compile=jit_compile,
        )
        self.reference = reference.Reference(
            "AdamW", [layer(self.ids)], RATE, idle_rows="update", **ARGUMENTS
        )
        self.fit()

    def batch(self):
        """The reference takes the step at once."""
        places = self.rng.integers(0, len(self.ids), BATCH)
        gradient = self.rng.normal(size=(BATCH, self.shape[1])).astype(np.float32)
        self.reference.step([(gradient, places, 0)])
        return self.ids[places], gradient

    def fit(self):
        batches = zip(*(self.batch() for _ in range(2)), strict=True)
        self.model.fit(*map(np.concatenate, batches), BATCH, shuffle=False, verbose=0)

    def step(self):
        """It leaves steps pending."""
        self.model.train_on_batch(*self.batch())

    def check(self, found=None):
        found = self.model(self.ids) if found is None else found
        np.testing.assert_allclose(found, self.reference.weights[0], 1e-4, 1e-5)

    @contextlib.contextmanager
    def watched(self):
        """On a GPU, the allocator also counts what functions and single ops take."""
        gpus = [device for device in self.devices if "GPU" in device]
        before = [tf.config.experimental.get_memory_info(gpu)["current"] for gpu in gpus]
        for gpu in gpus:
            tf.config.experimental.reset_memory_stats(gpu)
        with no_large_tensors(self.devices, math.prod(self.shape)):
            yield
        for gpu, start in zip(gpus, before, strict=True):
            added = tf.config.experimental.get_memory_info(gpu)["peak"] - start
            assert added < 4 * math.prod(self.shape), f"It took {added} more bytes on {gpu}."

    def round_trip(self, save, load):
        """Saves while steps are pending, loads while others are, and then goes on."""
        self.step()
        with self.watched():
            saved = save()
        self.model.train_on_batch(self.ids[:BATCH], np.ones((BATCH, self.shape[1]), np.float32))
        with self.watched():
            load(saved)
        self.check()
        self.step()  # It needs the slots.
        self.check()


def weights(run):
    variables = [*run.model.weights, *run.model.optimizer.variables]

    def load(values):
        run.model.set_weights(values[:1])
        run.model.optimizer.set_weights(values[1:])

    run.round_trip(lambda: [*run.model.get_weights(), *map(np.array, variables[1:])], load)


def checkpoint(run):
    both = tf.train.Checkpoint(model=run.model)
    for save, load in ((both.write, both.read), (both.save, both.restore)):
        run.round_trip(
            lambda save=save: save(str(run.folder / "checkpoint")),
            lambda path, load=load: load(path).assert_consumed(),
        )


def keras_files(run):
    for save, name in ((run.model.save, "a.keras"), (run.model.save_weights, "a.weights.h5")):
        path = run.folder / name
        run.round_trip(lambda s=save, p=path: s(p) or p, run.model.load_weights)


def export(run):
    for train in (run.fit, run.step):
        train()
        with run.watched():
            run.model.export(run.folder / "export", verbose=False)
        with tf.device(HOST):
            served = tf.saved_model.load(run.folder / "export")
            run.check(served.serve(run.ids))


def increments(run):
    manager = tso.CheckpointManager(run.model, run.folder / "run")
    with run.watched():
        manager.save()
    run.fit()
    run.round_trip(manager.save, manager.restore)
    full, increment = (path.stat().st_size for path in sorted((run.folder / "run").iterdir()))
    assert increment < full / 8


def publishing(run):
    publisher = tso.Publisher(run.model, run.folder / "served")
    run.step()
    with run.watched():
        path = publisher.publish()
    with tf.device(HOST):
        served = tf.saved_model.load(path)
    for train in (run.step, run.fit):
        train()
        with run.watched():
            update = dict(np.load(publisher.publish()))
        assert len(update["ids_0"]) <= len(run.ids)
        with tf.device(HOST):
            served.update(**update)
            run.check(served.serve(run.ids))


WAYS = [weights, checkpoint, keras_files, export, increments, publishing]

if __name__ == "__main__":
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("GPU")[0],
        [tf.config.LogicalDeviceConfiguration(memory_limit=1024)],
    )
    full = Run("GPU:0", (2**20, 64), sys.argv[1], jit_compile="auto")
    assert full.model.jit_compile
    assert tf.config.experimental.get_memory_info("GPU:0")["current"] >= 768 * 2**20
    for way in WAYS:
        way(full)
