"""What readiness for deferred steps costs a lookup, and from which size on deferring pays.

Usage: python benchmarks/lookups.py
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from fit_steps import INITIAL, MEDIUM, fit_timer, pooled_model
from measuring import WIDTH, id_batches, interleave, print_table, spread, timer

COUNT = 32_768


def compared(name: str, ours: Callable[[Any], Any], other: Callable[[Any], Any]) -> list[str]:
    batches = list(map(tf.constant, id_batches("uniform", MEDIUM, COUNT)))
    times = interleave({i: timer(f, batches, 32) for i, f in enumerate((ours, other))}, rounds=60)
    return [name, *map(spread, times.values()), f"{np.median(times[0]) / np.median(times[1]):.2f}"]


def under_tape(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @tf.function
    def run(ids: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape():
            return read(ids)

    return run


class BareGather(keras.Layer):
    def __init__(self, table: tf.Variable) -> None:
        super().__init__()
        self.read = table.sparse_read

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.read(ids)


def alone(layer: keras.Layer) -> keras.Model:
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


def predicting(model: keras.Model) -> Callable[[Any], Any]:
    """The function that `predict` calls for each batch."""
    model.make_predict_function()
    return lambda ids: model.predict_function([(ids,)])


def served(model: keras.Model) -> Callable[[Any], Any]:
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        loaded = tf.saved_model.load(folder)
    return lambda ids: loaded.serve(ids)


def lookups() -> None:
    layer = tso.layers.Embedding(MEDIUM, WIDTH, INITIAL)
    model = alone(layer)
    # A second name for the same memory, so that both read the very same pages.
    bare = alone(BareGather(tso.tf_compat.tf_views.unguarded_alias(layer.embeddings.value)))
    rows = []
    for state in ("no optimizer", "after `fit`"):
        rows.append(compared(f"In training, {state}", under_tape(model), under_tape(bare)))
        rows.append(compared(f"In `predict`, {state}", predicting(model), predicting(bare)))
        model.compile(tso.Adam(), "mse")
        model.fit(np.arange(64), np.ones((64, WIDTH)), verbose=0)
    header = ["", "Ours, ms", "Bare gather, ms", "Ratio"]
    print_table(f"A lookup of {COUNT:,} ids with nothing pending", header, rows)
    stock = alone(keras.layers.Embedding(MEDIUM, WIDTH, INITIAL))
    row = compared("`serve`", served(model), served(stock))
    print_table("An export", ["", "Ours, ms", "Stock Keras, ms", "Ratio"], [row])


def small_tables() -> None:
    def row(rows: int) -> list[str]:
        ids = id_batches("uniform", rows, 1024, 130).reshape(130, -1, 16)
        timers = {m: fit_timer(pooled_model(rows, tso.Adam(idle_rows=m)), ids) for m in modes}
        return [f"{rows * WIDTH:,}", *map(spread, interleave(timers).values())]

    modes = ("update", "defer")
    header = ["Elements", *(f'`"{mode}"`, ms' for mode in modes)]
    print_table("A fit step of Adam on 1,024 ids", header, map(row, (2**n for n in range(8, 16))))


if __name__ == "__main__":
    tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))
    lookups()
    small_tables()
