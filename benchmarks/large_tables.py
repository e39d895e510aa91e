"""Placements on two logical devices; and the memory to build, save and resume a large table.

Usage: python benchmarks/large_tables.py [placements] [memory]
"""

from __future__ import annotations

import functools
import gc
import os
import subprocess
import sys
import tempfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from fit_steps import LARGE, SMALL, fit_timer, pooled_model
from measuring import IDS, WIDTH, extra_memory, id_batches, interleave, print_table, spread
from tf_sparse_opt.storage.shards import parts_of
from tf_sparse_opt.storage.variables import copies

ROWS = 4_000_000
TABLE_BYTES = 4 * ROWS * WIDTH
FORMATS = {
    "`.weights.h5`": "weights.h5",
    "`.keras`": "keras",
    "`tf.train.Checkpoint`": "checkpoint",
}


def placements() -> None:
    strategy, timers, held = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), {}, {}
    for placement in ("replicated", "sharded", "host"):
        for rows in (SMALL, LARGE):
            with strategy.scope():
                layer = functools.partial(tso.layers.Embedding, placement=placement)
                model = pooled_model(rows, tso.Adam(idle_rows="skip"), layer)
                model.optimizer.build(model.trainable_variables)
            ids = id_batches("uniform", rows, IDS, 34).reshape(34, -1, 16)
            timers[placement, rows] = fit_timer(model, ids)
        variables = [*model.weights, *model.optimizer.variables]
        stores = [c for v in variables for part in parts_of(v.value) for c in copies(part)]
        sizes = [
            (store.device[-1], store.shape.num_elements() * store.dtype.size) for store in stores
        ]
        held[placement] = [sum(size for at, size in sizes if at == d) // 10**6 for d in "01"]
    times = interleave(timers, rounds=8)
    print_table(
        "A fit step of Adam on two logical devices",
        ["`placement`", "10,000 rows, ms", "2,000,000 rows, ms", "MB on device 0", "On device 1"],
        ([f'`"{p}"`', spread(times[p, SMALL]), spread(times[p, LARGE]), *held[p]] for p in held),
    )


def model_of(rows: int) -> keras.Model:
    table = tso.layers.Embedding(rows, WIDTH)
    model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
    model.compile(tso.Adam(idle_rows="skip"), "mse")
    return model


def stepped(model: keras.Model) -> keras.Model:
    model.train_on_batch(np.arange(8), np.ones(8))
    return model


def run(action: str, form: str, folder: str, rows: int, model: Any) -> Any:
    file = f"{folder}/{rows}.{form}"
    if action == "build":
        return model_of(rows)(np.arange(8))
    if form == "checkpoint":
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.write(file) if action == "save" else checkpoint.read(file).expect_partial()
    elif action == "save":
        (model.save if form == "keras" else model.save_weights)(file)
    elif model is None:
        model = keras.saving.load_model(file)
    else:
        model.load_weights(file)
    return action == "save" or stepped(model)


def peak(action: str, form: str, folder: str) -> float:
    """In tables. Resuming ends with a step, and what it must create does not count."""
    creates = {"new": 3 if form == "keras" else 2}.get(action, 0)

    def prepared(rows: int) -> Any:
        model = None if action == "build" or creates == 3 else model_of(rows)
        return functools.partial(
            run, action, form, folder, rows, model if creates or not model else stepped(model)
        )

    return extra_memory(prepared(ROWS), prepared(SMALL * 2)) / TABLE_BYTES - creates


def memory() -> None:
    """Each figure is from a fresh process with oneDNN off, whose pool would hide a copy."""

    def measured(*arguments: str) -> float:
        variables = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "0"}
        command = [sys.executable, __file__, "peak", *arguments]
        return float(subprocess.run(command, env=variables, capture_output=True, check=True).stdout)

    print(
        f"\nBuilding a table of {ROWS:,} x {WIDTH} peaks at {measured('build', '', ''):.2f} tables."
    )

    def row(name: str, form: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            return [
                name,
                *(f"{measured(a, form, folder) / 3:.1%}" for a in ("save", "built", "new")),
            ]

    header = ["", "Saving", "Resuming, optimizer built", "Resuming, not built"]
    print_table(
        "Extra memory, of the table and Adam's slots", header, map(row, FORMATS, FORMATS.values())
    )


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_visible_devices([cpu])
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    sections = {f.__name__: f for f in (placements, memory)}
    if sys.argv[1:2] == ["peak"]:
        print(peak(*sys.argv[2:]))
    elif not set(sys.argv[1:]) <= set(sections):
        sys.exit(__doc__)
    else:
        for section in sys.argv[1:] or sections:
            sections[section]()
            gc.collect()
