"""One worker of a run that may be cut short: `killed.py FOLDER RUN VICTIM WHEN`."""

import os
import signal
import sys
import time
from pathlib import Path

import keras
import tensorflow as tf

import tf_sparse_opt as tso
from support import increments
from support.clusters import sharded
from support.clusters.launch import error_of, own_folder, record
from support.speed import speed_up
from tf_sparse_opt.files import npz

EPOCHS = 4


def fit(strategy, folder, callbacks=()):
    model = sharded.of_saves(strategy)
    batches = tf.data.Dataset.from_tensor_slices(increments.batches(0)).unbatch().batch(12)
    checkpoint = tso.callbacks.IncrementalCheckpoint(folder)
    history = model.fit(
        batches, epochs=EPOCHS, callbacks=[*callbacks, checkpoint], shuffle=False, verbose=0
    )
    return history.epoch, sharded.state(model)


def die(*_):
    (own_folder().parent / "died").write_text(str(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_the_chiefs_share(*_):
    """Any sooner, the chief might fail before it has begun its own file."""
    while not any(Path(sys.argv[2]).glob("save-00000002.*/worker-0.npz")):
        time.sleep(0.05)
    die()


class Killer(keras.callbacks.Callback):
    """In the second epoch that it sees: after a step, or with the save's file begun."""

    def __init__(self, when):
        super().__init__()
        self.when, self.epochs = when, 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs += 1
        if self.epochs == 2 and self.when == "save":
            npz.Writer.add_bytes = die_after_the_chiefs_share

    def on_train_batch_end(self, batch, logs=None):
        if self.epochs == 2 and self.when == "step":
            die()


def main(folder, victim, when):
    strategy = tso.distribute.MultiWorkerMirroredStrategy()
    if when == "never":
        record("fit", fit, strategy, folder)
        return
    callbacks = [Killer(when)] * (strategy.cluster_resolver.task_id == int(victim))
    record("error", error_of, fit, strategy, folder, callbacks)


if __name__ == "__main__":
    speed_up()
    main(*sys.argv[2:])
