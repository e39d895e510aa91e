"""Holds the contestants of one environment and answers calls, one JSON line each.

Usage: python worker.py MODULE
"""

from __future__ import annotations

import gc
import importlib
import itertools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from contestants import Contestant, Pooled
from measuring import WIDTH, Timer, extra_memory, id_batches, id_stream, timer


class Worker:
    def __init__(self, module: str) -> None:
        self._module = importlib.import_module(f"contestants.{module}")
        self._pooled: dict[str, Pooled] = {}
        self._contestants: dict[str, tuple[Contestant, int, int]] = {}
        self._timers: dict[str, Timer] = {}
        self._admitted: dict[str, Callable[[], float]] = {}

    def check(self, name: str, rule: str) -> list[list[float]]:
        """A small table after three steps that repeat some rows and leave others idle."""
        contestant, rng = self._module.make(name, rule, 6, 8), np.random.default_rng(0)
        for ids in ([0, 1, 1, 2], [1, 3, 3, 3], [0, 0, 2, 4]):
            values = contestant.tensor(0.5 + rng.random((4, 8), np.float32))
            contestant.step(contestant.gradient(np.array(ids), values))
        return contestant.weights().tolist()

    def create(self, name: str, rule: str, rows: int, width: int) -> None:
        self._contestants[name] = self._module.make(name, rule, rows, width), rows, width

    def feed(self, name: str, distribution: str, count: int) -> None:
        contestant, rows, width = self._contestants[name]
        values = contestant.tensor(np.random.default_rng(0).standard_normal((count, width), "f4"))
        batches = [
            contestant.gradient(ids, values) for ids in id_batches(distribution, rows, count)
        ]
        self._timers[name] = timer(contestant.step, batches)

    def create_pooled(
        self,
        name: str,
        rule: str,
        sizes: list[int],
        width: int,
        bags: int,
        length: int,
        distribution: str,
        settling: int = 0,
    ) -> None:
        """With `settling`, it first takes so many steps, and no batch comes twice."""
        pooled = self._pooled[name] = self._module.make_pooled(name, rule, sizes, width)
        streams = [id_stream(distribution, rows, bags * length) for rows in sizes]
        gradient = np.random.default_rng(0).standard_normal((len(sizes), bags, width), "f4")

        def batches(count: int) -> list[Any]:
            ids = np.array([list(map(next, streams)) for _ in range(count)])
            return pooled.batches(ids.reshape(count, len(sizes), bags, length), gradient)

        for _ in range(settling):
            pooled.step(*batches(1))
        self._timers[name] = timer(pooled.step, batches(256 if settling else 16))

    def create_dlrm(self, name: str, sizes: list[int], width: int, bags: int, length: int) -> None:
        ids = np.stack([id_batches("zipf", rows, bags * length, 34) for rows in sizes], axis=1)
        ids = ids.reshape(len(ids), len(sizes), bags, length)
        self._timers[name] = self._module.make_dlrm(sizes, width, ids)

    def create_keyed(self, name: str, known: int, capacity: int, factor: int, new: float) -> None:
        """The table starts full. Keys are ids times `factor`; a share of them has never come."""
        keyed, rng = self._module.make_keyed(name, capacity, WIDTH), np.random.default_rng(0)
        shape, count = (2048, 32), 2048 * 32
        gradient = keyed.tensor(rng.standard_normal((shape[0], WIDTH), "f4"))
        for end in range(capacity, 0, -count):  # The keys of the batches come last.
            keyed.step(
                keyed.tensor(np.arange(end - count, end).reshape(shape).clip(0) * factor), gradient
            )
        batches = id_batches("zipf", known, count, 256)
        is_new = rng.random(batches.shape) < new
        batches[is_new] = capacity + np.arange(is_new.sum())
        steps, before = itertools.count(), keyed.admitted()

        def step(keys: Any) -> None:
            keyed.step(keys, gradient), next(steps)

        self._timers[name] = timer(step, [keyed.tensor(b.reshape(shape) * factor) for b in batches])
        self._admitted[name] = lambda: (keyed.admitted() - before) / (next(steps) * count)

    def admitted(self, name: str) -> float:
        """The keys admitted since the table was full, as a share of those looked up."""
        return self._admitted.pop(name)()

    def subnormals(self, name: str) -> int:
        floats = (x for x in self._pooled[name].stored() if x.dtype.kind == "f")
        return sum(int(np.sum((x != 0) & (abs(x) < np.finfo(x.dtype).tiny))) for x in floats)

    def check_pooled(self, name: str, rule: str) -> list[Any]:
        """The bags of two small tables, after three steps that repeat some rows."""
        pooled, rng = self._module.make_pooled(name, rule, [6, 9], 8), np.random.default_rng(0)
        batches = pooled.batches(
            rng.integers(0, 5, (4, 2, 3, 4)), 0.5 + rng.random((2, 3, 8), "f4")
        )
        return pooled.as_array([pooled.step(batch) for batch in batches][-1]).tolist()

    def time(self, name: str) -> list[float]:
        return self._timers[name]()

    def memory(self, name: str) -> int:
        return extra_memory(self._timers[name])

    def clear(self) -> None:
        self._contestants.clear()
        self._timers.clear()
        self._pooled.clear()
        gc.collect()
        extra_memory(gc.collect)  # Which also hands free memory back to the system.


def serve(module: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print must not get among the answers.
    worker = Worker(module)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        answer: dict[str, Any]
        try:
            answer = {"result": getattr(worker, method)(*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}"}
            print(f"{method}{arguments}: {error}", file=sys.stderr)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
