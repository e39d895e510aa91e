"""Sharded tables on worker processes of this machine: memory, time, and bytes on the wire.

Each worker has 2,048 bags of 32 ids of width 64 in each step of `fit`, under default Adam. The
workers have a network namespace of their own, whose loopback interface counts their bytes. The
memory is measured on a table of 4 GB with 8 GB of slots, whose save takes 12 GB on disk.

Usage: python benchmarks/clusters.py
"""

from __future__ import annotations

import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from measuring import WIDTH, digits, id_batches, print_table, ratio, spread

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import local_cluster

BAGS, LENGTH, STEPS = 2048, 32, 16
SMALL, LARGE, HUGE = 400_000, 4_000_000, 16_000_000


def predicted_bytes(workers: int, kind: str) -> float:
    """What one worker sends in a step, for distinct ids that are spread evenly."""
    ids, row = BAGS * LENGTH, 4 * WIDTH
    to_each = {
        "sharded bags": 16 * ids / workers + 2 * row * BAGS * (1 - (1 - 1 / workers) ** LENGTH),
        "sharded rows": (16 + 2 * row) * ids / workers,
        "replicated": (8 + row) * ids,
    }
    return (workers - 1) * to_each[kind]


class Run:
    """A model on the cluster, with its batches."""

    def __init__(self, strategy: Any, kind: str, rows: int, distribution: str) -> None:
        with strategy.scope():
            layer = tso.layers.Embedding if kind == "sharded rows" else tso.layers.EmbeddingBag
            layers = [layer(rows, WIDTH, placement=kind.split()[0]), keras.layers.Flatten()]
            inputs = keras.Input((LENGTH,), dtype="int64")
            self.model = keras.Sequential([inputs, *layers, keras.layers.Dense(1)])
            self.model.compile(tso.Adam(), "mse")
        self.workers, index = strategy.num_replicas_in_sync, strategy.cluster_resolver.task_id
        ids = id_batches(distribution, rows, self.workers * BAGS * LENGTH)
        own = ids.reshape(len(ids), self.workers, BAGS, LENGTH)[:, index]
        batches = tf.data.Dataset.from_tensor_slices((own, np.ones((len(own), BAGS, 1), "f4")))
        self.batches = strategy.distribute_datasets_from_function(lambda _: batches.repeat())

    def fit(self) -> tuple[np.ndarray, float]:
        """The milliseconds of each step but the first, and the bytes that a worker sent in one."""
        marks: list[tuple[float, int]] = []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: marks.append((time.perf_counter(), sent_bytes()))
        )
        steps = {"steps_per_epoch": STEPS + 1, "shuffle": False}
        self.model.fit(self.batches, callbacks=[note], verbose=0, **steps)
        seconds, sent = np.diff(marks, axis=0).T
        return 1e3 * seconds, sent.mean() / self.workers


def sent_bytes() -> int:
    return int(re.findall(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])


def memory(strategy: Any, folder: str) -> Any:
    def peak() -> list[str]:
        own = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
        peaks = strategy.gather(strategy.run(lambda: tf.constant([own], tf.int64)), 0).numpy()
        return [digits(peaks.max() / 1e9), f"{peaks.max() / (3 * HUGE * 4 * WIDTH):.2f}"]

    run = Run(strategy, "sharded bags", HUGE, "zipf")
    manager, lines = tso.CheckpointManager(run.model, folder), [["Building the table", *peak()]]
    for stage, action in {
        "`fit`": run.fit,
        "`save`": manager.save,
        "`restore`": manager.restore,
    }.items():
        action()
        lines.append([stage, *peak()])
    header = ["By the end of", "GB", "Share of the table and its slots"]
    return f"The higher peak of two workers' processes, for {HUGE:,} rows", header, lines


def steps(strategy: Any, _: str) -> Any:
    cases = [("replicated", LARGE), ("sharded bags", LARGE), ("sharded bags", SMALL)]
    runs = [Run(strategy, *case, "zipf") for case in cases]
    rounds = [[run.fit() for run in runs] for _ in range(6)][1:]
    times = [np.concatenate([each[i][0] for each in rounds]) for i in range(len(runs))]
    sent = [np.median([each[i][1] for each in rounds]) for i in range(len(runs))]
    lines = [
        [
            kind,
            f"{rows:,}",
            spread(ms),
            ratio(ms, times[0]),
            digits(n / 1e6),
            digits(n / sent[0], 2),
        ]
        for (kind, rows), ms, n in zip(cases, times, sent, strict=True)
    ]
    header = ["Table", "Rows", "ms", "Over replicated", "MB sent", "Over replicated"]
    return "A step of `fit` on two workers, with Zipf ids", header, lines


def wire(strategy: Any, _: str) -> Any:
    lines, workers = [], strategy.num_replicas_in_sync
    for kind in ("sharded bags", "sharded rows", "replicated"):
        sent = Run(strategy, kind, SMALL if kind == "replicated" else LARGE, "uniform").fit()[1]
        predicted = predicted_bytes(workers, kind)
        at_64 = digits(predicted_bytes(64, kind) / 1e6)
        lines.append(
            [kind, digits(sent / 1e6), digits(predicted / 1e6), f"{sent / predicted:.2f}", at_64]
        )
    header = ["Table", "Measured", "Formula", "Ratio", "Formula for 64"]
    return f"MB that each of {workers} workers sends in a step, with uniform ids", header, lines


def worker(part: str, folder: str) -> None:
    strategy = tso.distribute.MultiWorkerMirroredStrategy()
    table = {each.__name__: each for each in (memory, steps, wire)}[part](strategy, folder)
    if strategy.cluster_resolver.task_id == 0:
        print_table(*table)


def main() -> None:
    for part, workers in [("memory", 2), ("steps", 2), ("wire", 2), ("wire", 3), ("wire", 4)]:
        with tempfile.TemporaryDirectory() as folder:
            if local_cluster.run([sys.executable, __file__, part, folder], workers):
                sys.exit(f"A worker failed in `{part}`.")


if __name__ == "__main__":
    worker(*sys.argv[1:]) if sys.argv[1:] else main()
