"""Whole pooled steps, here and in FBGEMM and PyTorch: lookup, pooling, backward pass and update.

Each TensorFlow contestant runs with oneDNN on and off. The gradient of the bags is given.
A whole DLRM runs here too, beside the step of its tables alone.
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

from arena import RULES, ask, start_worker
from measuring import (
    MIXED,
    SETTLING,
    copy_bandwidth,
    digits,
    id_batches,
    interleave,
    print_table,
    ratio,
    spread,
)

LARGE = [1_000_000]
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
    #: The steps that come first.
    settling: int = 0

    def bytes_touched(self) -> float:
        """Each distinct row is read for the lookup, then read and written with its slots.

        The ids are read twice, the bags written and their gradient read.
        """
        count, total = self.bags * self.length, 0.0
        for rows in self.sizes:
            distinct = len(np.unique(id_batches(self.distribution, rows, count, 1)))
            rows_touched = distinct * (3 + 2 * RULES[self.rule][0]) + 2 * self.bags
            total += 4 * self.width * rows_touched + 16 * count
        return total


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
        times = self.time(entries)
        self.clear()
        return times

    def time(self, entries: list[tuple[str, str]]) -> list[np.ndarray]:
        timers = {
            entry: functools.partial(self.call, entry[0], "time", entry[1]) for entry in entries
        }
        return list(interleave(timers, rounds=12).values())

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
        limit = digits(1e3 * load.bytes_touched() / copy_bandwidth(), 2)
        return [title, limit, *cells, *(f"{best / np.median(t):.1f}" for t in times[:2])]

    def rows() -> Iterator[list[str]]:
        for rule in PEERS:
            for distribution in ("uniform", "zipf"):
                yield row(f"{rule}, {distribution}", Load(rule, LARGE, 64, 2048, 32, distribution))
        for bags, length in ((2048, 8), (128, 1)):
            load = Load("Row-wise Adagrad", MIXED, 32, bags, length, "zipf")
            yield row(f"26 tables, {bags:,} bags of {length}", load)

    header = ["", "Streaming", *OURS, "FBGEMM", "PyTorch", "Faster peer / ours, on", "Off"]
    print_table("A whole pooled step, ms", header, rows())


def deferred(workers: Workers) -> None:
    def row(rule: str, distribution: str) -> list[str]:
        entries = [(OURS[0], f"{mode}, decay") for mode in ("skip", "defer")]
        for where, name in entries:
            load = Load(rule, LARGE, 64, 2048, 32, distribution, SETTLING)
            workers.call(where, "create_pooled", name, *load)
        times, subnormals = (
            workers.time(entries),
            workers.call(OURS[0], "subnormals", entries[1][1]),
        )
        workers.clear()
        return [f"{rule}, {distribution}", *map(spread, times), ratio(*times[::-1]), subnormals]

    rows = (row(rule, ids) for rule in ("Row-wise Adagrad", "Adam") for ids in ("uniform", "zipf"))
    header = ["", '`"skip"`', '`"defer"`', "Ratio", "Subnormal numbers"]
    print_table(f"With weight decay, after {SETTLING:,} steps, ms", header, rows)


def table_size(workers: Workers) -> None:
    def row(mode: str, distribution: str) -> list[str]:
        entries = []
        for rows in (5_000_000, 50_000_000):
            entries.append((OURS[0], f"{mode}, decay, {rows}"))
            load = Load("Adam", [rows], 8, 2048, 32, distribution, SETTLING)
            workers.call(OURS[0], "create_pooled", entries[-1][1], *load)
        times = workers.time(entries)
        workers.clear()
        return [f'`"{mode}"`, {distribution}', *map(spread, times), ratio(*times[::-1])]

    rows = (row(mode, ids) for mode in ("defer", "skip") for ids in ("uniform", "zipf"))
    print_table("AdamW at width 8, ms", ["", "5,000,000 rows", "50,000,000 rows", "Ratio"], rows)


def bfloat16(workers: Workers) -> None:
    def row(distribution: str) -> list[str]:
        load = Load("Row-wise Adagrad", LARGE, 64, 2048, 32, distribution)
        times = workers.race(load, [(OURS[0], "skip"), (OURS[0], "skip, bfloat16")])
        return [distribution, *map(spread, times), ratio(*times[::-1])]

    header = ["", "float32", "bfloat16", "Ratio"]
    print_table("Row-wise Adagrad by dtype, ms", header, map(row, ("uniform", "zipf")))


def dlrm(workers: Workers) -> None:
    load, entries = Load("Row-wise Adagrad", MIXED, 32, 2048, 8, "zipf"), []
    sides = {OURS[0]: "skip", OURS[1]: "skip", "FBGEMM": "FBGEMM"}
    for where, name in sides.items():
        workers.call(where, "create_dlrm", "model", load.sizes, load.width, load.bags, load.length)
        workers.call(where, "create_pooled", name, *load)
        entries += [(where, "model"), (where, name)]
    times = workers.time(entries)
    workers.clear()
    rows = (
        [
            "PyTorch with FBGEMM" if where == "FBGEMM" else f"`fit`, {where}",
            spread(model),
            spread(tables),
            f"{1 - np.median(tables) / np.median(model):.0%}",
            ratio(times[-2], model),
        ]
        for where, model, tables in zip(sides, times[::2], times[1::2], strict=True)
    )
    header = ["", "Whole step", "Tables alone", "Outside the tables", "Speed-up"]
    print_table("A DLRM with 26 tables, ms", header, rows)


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
    parts = agreement, beside_peers, dlrm, bfloat16, deferred, table_size, memory
    sections = {part.__name__: part for part in parts}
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
