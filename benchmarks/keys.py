"""Tables by raw key: the pooled Adagrad step, the size of the map, and what keys are worth."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from arena import ask, start_worker
from measuring import digits, interleave, print_table, ratio, spread

KEYS = 1_000_000
#: Times this, ids become 64-bit keys with no pattern that a hash table would notice.
SCATTERED = 0x9E3779B97F4A7C15 - 2**64


def steps(tfra: str, log: IO[str]) -> None:
    ours = start_worker(sys.executable, "in_tensorflow", log)
    peer = start_worker(tfra, "in_tfra", log, {**os.environ, "TF_USE_LEGACY_KERAS": "1"})
    contestants = {  # The worker, the capacity, the factor of the keys, and the share of new ones.
        "Plain ids": (ours, KEYS, 1, 0.0),
        "Known keys": (ours, KEYS, SCATTERED, 0.0),
        "Known keys, multiples of 2²²": (ours, KEYS, 2**22, 0.0),
        "Known keys, ten times the capacity": (ours, 10 * KEYS, SCATTERED, 0.0),
        "10% new keys": (ours, KEYS, SCATTERED, 0.1),
        "10% new keys, ten times the capacity": (ours, 10 * KEYS, SCATTERED, 0.1),
        "Known keys, portable": (ours, KEYS, SCATTERED, 0.0),
        "10% new keys, portable": (ours, KEYS, SCATTERED, 0.1),
        "Known keys, TFRA": (peer, KEYS, SCATTERED, 0.0),
        "10% new keys, TFRA": (peer, KEYS, SCATTERED, 0.1),
    }
    calls = {n: functools.partial(ask, each[0], log.name) for n, each in contestants.items()}
    for name, (_, *load) in contestants.items():
        calls[name]("create_keyed", name, KEYS, *load)
    times = interleave({n: functools.partial(call, "time", n) for n, call in calls.items()}, 12)
    rows = (
        [
            name,
            spread(own),
            ratio(own, times["Plain ids"]),
            ratio(times[f"{name}, TFRA"], own) if f"{name}, TFRA" in times else "",
            f"{calls[name]('admitted', name):.0%}",
        ]
        for name, own in times.items()
    )
    header = ["", "ms", "Over plain ids", "TFRA / ours", "Admitted, of the batch"]
    print_table("A pooled Adagrad step on a full table", header, rows)
    for worker in (ours, peer):
        worker.communicate()


def memory() -> None:
    import tf_sparse_opt as tso

    def row(min_count: int) -> list[str]:
        layer = tso.layers.KeyedEmbedding(KEYS, 1, min_count=min_count)
        layer.build()
        return [str(min_count), digits(_bytes(layer.non_trainable_weights) / KEYS)]

    print_table("The map", ["`min_count`", "Bytes for each row"], map(row, (1, 3)))


def _bytes(variables: Any) -> int:
    return sum(variable.numpy().nbytes for variable in variables)


def _days() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each day 40,000 items are on offer, 4,000 of them new. Each has its own odds of a click."""
    rng, days, offered, new = np.random.default_rng(0), 30, 40_000, 4_000
    count = offered + days * new
    logits, appeal = rng.normal(-1, 1.5, count), rng.lognormal(0, 1, count)
    keys = rng.integers(-(2**63), 2**63, count)
    for first in range(0, days * new, new):
        odds = appeal[first : first + offered]
        items = first + rng.choice(offered, 200_000, p=odds / odds.sum())
        yield keys[items], rng.random(len(items)) < 1 / (1 + np.exp(-logits[items]))


def quality() -> None:
    import keras

    import tf_sparse_opt as tso

    def trained(*layers: Any) -> tuple[int, float]:
        """The bytes of model and optimizer, and the AUC on the last day's held-out half."""
        keras.utils.set_random_seed(0)
        score = keras.layers.Dense(1, "sigmoid")
        model = keras.Sequential([keras.Input((), dtype="int64"), *layers, score])
        optimizer = tso.SplitOptimizer(tso.RowwiseAdagrad(0.1), tso.Adam(0.003))
        model.compile(optimizer, "binary_crossentropy", metrics=["AUC"])
        for keys, clicks in _days():
            model.fit(keys[::2], clicks[::2], 2048, verbose=0)
        auc = model.evaluate(keys[1::2], clicks[1::2], 2048, verbose=0)[1]
        return _bytes([*model.weights, *optimizer.variables]), auc

    def row(capacity: int) -> list[str]:
        width = 16
        size, auc = trained(tso.layers.KeyedEmbedding(capacity, width, seed=0))
        bins = size // (4 * (width + 1))
        hashed = trained(keras.layers.Hashing(bins), tso.layers.Embedding(bins, width))
        return [
            digits(size / 1e6, 2),
            f"{capacity:,}",
            f"{auc:.3f}",
            f"{bins:,}",
            f"{hashed[1]:.3f}",
        ]

    header = ["MB", "Capacity", "AUC, keyed", "Bins", "AUC, `Hashing`"]
    print_table("Items that come and go", header, map(row, (10_000, 20_000, 40_000, 80_000)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tfra", required=True, help="a Python with TFRA")
    parser.add_argument("--only", choices=["steps", "memory", "quality"])
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with open(arguments.out / "keys.log", "w") as log:
        sections = {
            "steps": lambda: steps(arguments.tfra, log),
            "memory": memory,
            "quality": quality,
        }
        for name in [arguments.only] if arguments.only else sections:
            sections[name]()


if __name__ == "__main__":
    main()
