"""Incremental checkpoints and updates, for 4,000,000 x 64 under default AdamW.

Each `fit` of 2,000 steps touches another 1% of the rows. A restart makes the model anew, restores
it, and gives it a new publisher. The files take about 12 GB.

Usage: python benchmarks/increments.py
"""

from __future__ import annotations

import functools
import gc
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from fit_steps import fit_timer
from measuring import SETTLING, WIDTH, digits, interleave, print_table, ratio, spread

ROWS, BATCH, INCREMENTS, RESTARTS = 4_000_000, 1024, 10, 4
RESTARTED = "An update, after a restart"


def make() -> keras.Model:
    table = tso.layers.Embedding(ROWS, WIDTH)
    model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
    model.compile(tso.AdamW(), "mse")
    return model


def batches(seed: int, count: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return rng.choice(rng.choice(ROWS, ROWS // 100, replace=False), (count, BATCH))


def seconds(action: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1e6


def fit(model: keras.Model, seed: int, *callbacks: Any) -> None:
    ids = batches(seed, SETTLING)
    data = tf.data.Dataset.from_tensor_slices((ids, np.cos(ids, dtype="f4")[..., None]))
    model.fit(data, shuffle=False, verbose=0, callbacks=list(callbacks))


def daily_job(folder: Path, seed: int, timed: Callable[[Callable[[], str]], None]) -> float:
    """Restarts, trains, saves and publishes. Returns the megabytes of what it has published."""
    gc.collect()  # Frees the last job's model.
    manager = tso.CheckpointManager(model := make(), folder / "run")
    manager.restore(), fit(model, seed), manager.save(), os.sync()
    timed(tso.Publisher(model, folder / "served").publish)
    return megabytes(max((folder / "served").iterdir()))


def main(folder: Path) -> None:
    model, weights = make(), folder / "model.weights.h5"
    manager = tso.CheckpointManager(model, folder / "run")
    publisher = tso.Publisher(model, folder / "served")
    times: dict[str, list[float]] = {}

    def timed(name: str, action: Callable[..., Any], *arguments: Any) -> None:
        times.setdefault(name, []).append(seconds(action, *arguments))
        os.sync()  # What one leaves unwritten must not slow the next.

    def save(when: str) -> None:
        timed(f"An increment, {when}", manager.save)
        timed(f"An update, {when}", publisher.publish)

    fit(model, 0)
    timed("A full save", manager.save)
    timed("An export", publisher.publish)
    for seed in range(1, INCREMENTS + 1):
        if seed % 2:
            saving = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: save("during `fit`"))
            fit(model, seed, saving)
        else:
            fit(model, seed), save("after `fit`")
            timed("`save_weights`", model.save_weights, weights)
    saves, published = (sorted(map(Path, (folder / name).iterdir())) for name in ("run", "served"))
    sizes = {"`save_weights`": (megabytes(weights), "")}
    for full, part, files in (
        ("A full save", "An increment", saves),
        ("An export", "An update", published),
    ):
        sizes[full] = megabytes(files[0]), ""
        for when, own in (("during `fit`", files[1::2]), ("after `fit`", files[2::2])):
            most = max(map(megabytes, own))
            sizes[f"{part}, {when}"] = most, f"{most / megabytes(files[0]):.1%}"
    days = [
        daily_job(folder, INCREMENTS + day, functools.partial(timed, RESTARTED))
        for day in range(1, RESTARTS + 1)
    ]
    sizes[RESTARTED] = max(days), f"{max(days) / sizes['An export'][0]:.1%}"
    stock = np.array(times["`save_weights`"])
    rows = (
        [name, digits(size), share, spread(np.array(times[name])), ratio(times[name], stock)]
        for name, (size, share) in sizes.items()
    )
    header = ["", "Most MB", "Of the full file", "Seconds", "Over `save_weights`"]
    print_table("Saving and publishing", header, rows)

    restores = [[seconds(manager.restore, n) for n in (1, 1 + INCREMENTS)] for _ in range(3)]
    alone, chain = np.array(restores).T
    header = ["A full save", f"With {INCREMENTS} increments", "Ratio"]
    print_table("Restoring, seconds", header, [[spread(alone), spread(chain), ratio(chain, alone)]])

    ids = batches(0, 258)
    timers = {"Not tracked": fit_timer(make(), ids), "Tracked": fit_timer(model, ids)}
    free, tracked = interleave(timers, 8).values()
    row = [spread(free), spread(tracked), ratio(tracked, free)]
    print_table("A `fit` step, ms", [*timers, "Ratio"], [row])


if __name__ == "__main__":
    tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))
    Path("out").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="out") as temporary:
        main(Path(temporary))
