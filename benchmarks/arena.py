"""Runs contestants from several Python environments against each other, on the same ids."""

from __future__ import annotations

import functools
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from measuring import id_batches, interleave

OURS = ["fused", "portable", "XLA"]
TENSORFLOW_PEERS = ["Keras 3", "Keras 2", "Addons"]
PEERS = [*TENSORFLOW_PEERS, "PyTorch", "FBGEMM"]

#: For each rule: its per-element slots, and the peers that have it for sparse gradients.
RULES = {
    "SGD": (0, ["Keras 3", "Keras 2", "PyTorch", "FBGEMM"]),
    "Momentum": (1, ["Keras 3", "Keras 2"]),
    "Adagrad": (1, ["Keras 3", "Keras 2", "PyTorch", "FBGEMM"]),
    "Row-wise Adagrad": (0, ["FBGEMM"]),
    "RMSprop": (3, ["Keras 3", "Keras 2"]),
    "Adam": (2, ["Keras 3", "Keras 2", "Addons", "PyTorch"]),
    "Ftrl": (2, ["Keras 3", "Keras 2"]),
    "NovoGrad": (1, ["Addons"]),
}


class ContestantError(Exception):
    pass


@dataclass(frozen=True)
class Result:
    times: np.ndarray
    extra_bytes: int

    @property
    def median(self) -> float:
        return float(np.median(self.times))


#: A distribution of ids, and how many there are in a batch.
Load = tuple[str, int]


def start_worker(python: str, module: str, log: IO[str], env: Any = None) -> Any:
    script, pipe = Path(__file__).with_name("worker.py"), subprocess.PIPE
    return subprocess.Popen(
        [python, script, module], stdin=pipe, stdout=pipe, stderr=log, text=True, env=env
    )


def ask(worker: Any, log: str, *message: Any) -> Any:
    print(json.dumps(message), file=worker.stdin, flush=True)
    line = worker.stdout.readline()
    if not line:
        raise SystemExit(f"A worker ended during {message}. See {log}.")
    answer = json.loads(line)
    if "error" in answer:
        raise ContestantError(answer["error"])
    return answer["result"]


class Arena:
    def __init__(self, main: str, addons: str, torch: str, log: IO[str]) -> None:
        """Starts one worker with each of the three interpreters."""
        self._workers = [
            start_worker(python, module, log)
            for python, module in (
                (main, "in_tensorflow"),
                (addons, "in_tensorflow"),
                (torch, "in_torch"),
            )
        ]
        self._log = log.name

    def close(self) -> None:
        for worker in self._workers:
            worker.communicate()

    def call(self, method: str, name: str, *arguments: Any) -> Any:
        worker = self._workers[{"Addons": 1, "PyTorch": 2, "FBGEMM": 2}.get(name, 0)]
        return ask(worker, self._log, method, name, *arguments)

    def race(
        self, rule: str, names: list[str], rows: int, width: int, loads: list[Load], rounds: int
    ) -> dict[Load, dict[str, Result]]:
        """Contestants take turns, in as few heats as the machine's memory allows."""
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        table = 4 * rows * width
        # Keras needs room for up to four temporaries of the table's size.
        size = max(int((0.7 * memory - 4 * table) / (table * (1 + RULES[rule][0]))), 1)
        results: dict[Load, dict[str, Result]] = {load: {} for load in loads}
        for heat in (names[i : i + size] for i in range(0, len(names), size)):
            for name in heat:
                self.call("create", name, rule, rows, width)
            for load in loads:
                runners = [name for name in heat if self._warms_up(name, rule, load)]
                timers = {name: functools.partial(self.call, "time", name) for name in runners}
                for name, times in interleave(timers, rounds, warm=True).items():
                    results[load][name] = Result(times, self.call("memory", name))
            for worker in self._workers:
                ask(worker, self._log, "clear")
        return results

    def _warms_up(self, name: str, rule: str, load: Load) -> bool:
        self.call("feed", name, *load)
        try:
            self.call("time", name)
            self.call("time", name)
        except ContestantError as error:
            if name in OURS:
                raise
            print(f"\n{name} raises {error} with {rule} on {load[0]} ids.", flush=True)
            return False
        return True


def bytes_touched(rule: str, rows: int, width: int, load: Load) -> float:
    """Each gradient row is read; each distinct row of the table and its slots, read and written."""
    distinct = np.mean([len(np.unique(ids)) for ids in id_batches(load[0], rows, load[1])])
    return 4 * width * (load[1] + 2 * distinct * (1 + RULES[rule][0]))
