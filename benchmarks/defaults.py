"""What the default costs in whole programs: beside the lazy mode, and beside stock Keras.

Usage: python benchmarks/defaults.py [fit] [saving] [small_tables]
"""

from __future__ import annotations

import contextlib
import gc
import queue
import sys
import tempfile
import threading
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from fit_steps import MEDIUM, fit_timer, pooled_model
from measuring import (
    IDS,
    SETTLING,
    Timer,
    id_batches,
    interleave,
    print_table,
    ratio,
    spread,
    timer,
)

MODES = ("skip", "defer")
ROUNDS, STEPS = 24, 32


class Turns(keras.callbacks.Callback):
    """Holds a `fit` in another thread between its turns, since its end would flush the table."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: list[float] = []
        self._turn = threading.Semaphore(0)
        self._times: queue.Queue[list[float]] = queue.Queue()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._marks.append(time.perf_counter())
        if batch >= SETTLING and (batch - SETTLING) % STEPS == 0:
            self._times.put(list(1e3 * np.diff(self._marks[1:])))
            self._turn.acquire()
            self._marks.clear()

    def wait(self) -> list[float]:
        return self._times.get()

    def take(self) -> list[float]:
        self._turn.release()
        return self.wait()

    def finish(self) -> None:
        self.model.stop_training = True
        self._turn.release()


def compare(title: str, timers: dict[str, Timer], rounds: int = ROUNDS) -> None:
    first, second = interleave(timers, rounds).values()
    row = [spread(first), spread(second), ratio(second, first)]
    print_table(f"{title}, ms", [*timers, "Ratio"], [row])


def uniform_batches() -> tuple[np.ndarray, np.ndarray]:
    ids = id_batches("uniform", MEDIUM, IDS, 512).reshape(512, -1, 16)
    return ids, np.random.default_rng(0).random((*ids.shape[:2], 1), np.float32)


def fit() -> None:
    data = tf.data.Dataset.from_tensor_slices(uniform_batches()).cache().repeat()
    runs = {}
    for mode in MODES:
        model, turns = pooled_model(MEDIUM, tso.AdamW(idle_rows=mode)), Turns()
        arguments = {"steps_per_epoch": 10**6, "verbose": 0, "shuffle": False, "callbacks": [turns]}
        runs[turns] = threading.Thread(target=model.fit, args=[data], kwargs=arguments)
        runs[turns].start()
        turns.wait()
    timers = {f'`"{mode}"`': turns.take for mode, turns in zip(MODES, runs, strict=True)}
    compare(f"A `fit` step of AdamW on uniform ids, after {SETTLING:,} steps", timers)
    for turns, thread in runs.items():
        turns.finish()
        thread.join()


def saving() -> None:
    batches = list(zip(*uniform_batches(), strict=True))

    def make(mode: str, folder: str) -> Timer:
        model = pooled_model(MEDIUM, tso.AdamW(idle_rows=mode))
        for batch in batches:
            model.train_on_batch(*batch)

        def save(batch: Any) -> float:
            model.train_on_batch(*batch)
            start = time.perf_counter()
            model.save_weights(f"{folder}/{mode}.weights.h5")
            return time.perf_counter() - start

        return timer(save, batches)

    with tempfile.TemporaryDirectory() as folder:
        timers = {f'`"{mode}"`': make(mode, folder) for mode in MODES}
        compare("`save_weights` in mid-run, with AdamW's slots", timers, rounds=8)


def small_tables() -> None:
    ids = id_batches("uniform", 100, 256 * 26, 66).reshape(66, -1, 26)

    def make(converts: bool) -> Timer:
        inputs = keras.Input((26,), dtype="int64")
        rows = [keras.layers.Embedding(100, 8)(own) for own in keras.ops.unstack(inputs, axis=1)]
        hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(rows))
        model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
        model.compile("adam", "mse")
        with contextlib.redirect_stdout(None):
            return fit_timer(tso.convert(model) if converts else model, ids)

    timers = {"Stock Keras": make(False), "Converted": make(True)}
    compare("A `fit` step of Adam on 26 tables of 100 x 8", timers)


if __name__ == "__main__":
    tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))
    sections = {f.__name__: f for f in (fit, saving, small_tables)}
    if not set(sys.argv[1:]) <= set(sections):
        sys.exit(__doc__)
    for section in sys.argv[1:] or sections:
        sections[section]()
        gc.collect()
