"""A whole `fit` with validation and checkpoints, beside its step, from stock Keras to converted.

The model averages 16 Zipf ids in a table of 1,000,000 x 64, and has one dense layer and Adam. Each
of two epochs has 100 steps of 1,024 examples, 10 more to validate, and a checkpoint. A `fit` is
timed from its call, with its tracing.

Usage: python benchmarks/whole_fit.py
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import tf_sparse_opt as tso
from measuring import WIDTH, digits, id_batches, print_table

ROWS, BATCH, LENGTH, STEPS, EPOCHS = 1_000_000, 1024, 16, 100, 2


def whole_weights(folder: str) -> Any:
    return keras.callbacks.ModelCheckpoint(f"{folder}/model.weights.h5", save_weights_only=True)


def timed(converts: bool, checkpoint: Callable[[str], Any]) -> tuple[float, float]:
    """The milliseconds of the median step, and the seconds of the whole."""
    layers = [keras.layers.Embedding(ROWS, WIDTH), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential(
        [keras.Input((LENGTH,), dtype="int64"), *layers, keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    ids = id_batches("zipf", ROWS, BATCH * LENGTH, STEPS + 10).reshape(-1, LENGTH)
    data, ends = (ids, np.sin(ids[:, :1])), []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    train, held_out = zip(*(np.split(array, [STEPS * BATCH]) for array in data), strict=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        start = time.perf_counter()
        model = tso.convert(model) if converts else model
        model.fit(*train, BATCH, EPOCHS, 0, [clock, checkpoint(folder)], validation_data=held_out)
        return 1e3 * float(np.median(np.diff(ends))), time.perf_counter() - start


def main() -> None:
    results = {
        "Stock Keras, `ModelCheckpoint`": timed(False, whole_weights),
        "`convert`, `ModelCheckpoint`": timed(True, whole_weights),
        "`convert`, `IncrementalCheckpoint`": timed(True, tso.callbacks.IncrementalCheckpoint),
    }
    stock = next(iter(results.values()))
    lines = (
        [name, digits(step), digits(stock[0] / step, 2), digits(whole), digits(stock[1] / whole, 2)]
        for name, (step, whole) in results.items()
    )
    print_table("A whole fit", ["", "Step, ms", "Speed-up", "Whole, s", "Speed-up"], lines)


if __name__ == "__main__":
    main()
