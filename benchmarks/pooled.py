"""Whole pooled steps, here and in FBGEMM and PyTorch: lookup, pooling, backward pass and update.

Each TensorFlow contestant runs with oneDNN on and off. The gradient of the bags is given.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from arena import ask, start_worker
from measuring import digits, interleave, print_table, spread

LARGE = [1_000_000]
MIXED = np.geomspace(1e3, 1e6, 26).astype(int).tolist()
PEERS = {
    "SGD": ["FBGEMM", "PyTorch"],
    "Adagrad": ["FBGEMM", "PyTorch"],
    "Row-wise Adagrad": ["FBGEMM"],
}
OURS = ["oneDNN on", "oneDNN off"]


class Load(NamedTuple):
    rule: str
    sizes: list[int]
    width: int
    bags: int
    length: int
    distribution: str


class Workers:
    def __init__(self, torch: str, log: IO[str]) -> None:
        def ours(flag: str) -> Any:
            variables = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": flag}
            return start_worker(sys.executable, "in_tensorflow", log, variables)

        peers = start_worker(torch, "in_torch", log)
        self._of = {OURS[0]: ours("1"), OURS[1]: ours("0"), "FBGEMM": peers, "PyTorch": peers}
        self._log = log

    def call(self, where: str, *message: Any) -> Any:
        return ask(self._of[where], self._log.name, *message)

    def race(self, load: Load, entries: list[tuple[str, str]]) -> list[np.ndarray]:
        """The times of each entry, which names a worker and a contestant of it."""
        for where, name in entries:
            self.call(where, "create_pooled", name, *load)
        timers = {
            entry: functools.partial(self.call, entry[0], "time", entry[1]) for entry in entries
        }
        times = interleave(timers, rounds=12)
        self.clear()
        return list(times.values())

    def clear(self) -> None:
        for where in self._of:
            self.call(where, "clear")

    def close(self) -> None:
        for worker in set(self._of.values()):
            worker.communicate()


def agreement(workers: Workers) -> None:
    for rule, peers in PEERS.items():
        ours = workers.call(OURS[0], "check_pooled", "skip", rule)
        for peer in peers:
            np.testing.assert_allclose(workers.call(peer, "check_pooled", peer, rule), ours, 1e-5)
    print("After three steps, every peer's bags are within 1e-5 of ours.")


def beside_peers(workers: Workers) -> None:
    def row(title: str, load: Load) -> list[str]:
        peers = PEERS[load.rule]
        times = workers.race(load, [(o, "skip") for o in OURS] + [(peer, peer) for peer in peers])
        best = min(map(np.median, times[2:]))
        cells = [*map(spread, times), *[""] * (2 - len(peers))]
        return [title, *cells, *(f"{best / np.median(t):.1f}" for t in times[:2])]

    def rows() -> Iterator[list[str]]:
        for rule in PEERS:
            for distribution in ("uniform", "zipf"):
                yield row(f"{rule}, {distribution}", Load(rule, LARGE, 64, 2048, 32, distribution))
        for bags, length in ((2048, 8), (128, 1)):
            load = Load("Row-wise Adagrad", MIXED, 32, bags, length, "zipf")
            yield row(f"26 tables, {bags:,} bags of {length}", load)

    header = ["", *OURS, "FBGEMM", "PyTorch", "Faster peer / ours, on", "Off"]
    print_table("A whole pooled step, ms", header, rows())


def deferred(workers: Workers) -> None:
    def rows() -> Iterator[list[str]]:
        for rule in ("Row-wise Adagrad", "Adam"):
            for distribution in ("uniform", "zipf"):
                load = Load(rule, LARGE, 64, 2048, 32, distribution)
                entries = [(o, f"{mode}, decay") for o in OURS for mode in ("skip", "defer")]
                times = workers.race(load, entries)
                ratios = (np.median(times[i + 1]) / np.median(times[i]) for i in (0, 2))
                yield [
                    f"{rule}, {distribution}",
                    *map(spread, times),
                    *(f"{r:.2f}" for r in ratios),
                ]

    header = ["", '`"skip"`, on', '`"defer"`, on', '`"skip"`, off', '`"defer"`, off']
    print_table("With weight decay, ms", [*header, "Ratio, on", "Off"], rows())


def memory(workers: Workers) -> None:
    def extra(where: str, load: Load) -> str:
        workers.call(where, "create_pooled", "skip", *load)
        peak = workers.call(where, "memory", "skip")
        workers.clear()
        # The gradient of the bags exists beforehand; the bags themselves do not.
        return digits(max(peak - 4 * load.bags * load.width, 0) / (load.bags * load.length), 2)

    loads = [Load("Adagrad", LARGE, 64, bags, 32, "uniform") for bags in (2048, 20480)]
    rows = ([f"{load.bags * 32:,}", *(extra(where, load) for where in OURS)] for load in loads)
    print_table("Peak extra memory besides the bags, bytes for each id", ["Ids", *OURS], rows)


def main() -> None:
    sections = {f.__name__: f for f in (agreement, beside_peers, deferred, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True, help="a Python with torch and fbgemm-gpu-cpu")
    parser.add_argument("--only", choices=list(sections))
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with open(arguments.out / "pooled.log", "w") as log:
        workers = Workers(arguments.torch, log)
        for name in [arguments.only] if arguments.only else sections:
            sections[name](workers)
        workers.close()


if __name__ == "__main__":
    main()
