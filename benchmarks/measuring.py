"""Ids, timers, a memory gauge and report tables. It needs only NumPy, so every peer can use it."""

from __future__ import annotations

import ctypes
import gc
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Key = TypeVar("Key")
#: Takes some steps and returns the milliseconds of each.
Timer = Callable[[], list[float]]

IDS, WIDTH = 16_384, 64
#: The steps before the steady state of deferral, and the rows of the 26 tables of a DLRM.
SETTLING, MIXED = 2000, np.geomspace(1e3, 1e6, 26).astype(int).tolist()


def _let_malloc_keep(size: int = 32 << 20) -> None:
    """Blocks under `size` are reused. The default is the most that glibc settles on by itself."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(mmap_threshold, size)
    ctypes.CDLL(None).mallopt(trim_threshold, 2 * size)


_let_malloc_keep()  # So that timings before and after a use of the memory gauge compare.


def id_stream(distribution: str, rows: int, count: int) -> Iterator[np.ndarray]:
    """Ever new batches of ids."""
    rng = np.random.default_rng(0)
    while distribution == "uniform":
        yield rng.integers(0, rows, count)
    odds = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    while True:
        ranks = np.searchsorted(odds, np.sort(rng.random(count)) * odds[-1])
        yield rng.permutation(ranks) * 2_654_435_761 % rows  # Popular ids are scattered.


def id_batches(distribution: str, rows: int, count: int, batches: int = 16) -> np.ndarray:
    """Batches of ids; enough of them that their rows do not stay in the caches."""
    return np.stack(list(itertools.islice(id_stream(distribution, rows, count), batches)))


def timer(step: Callable[[Any], Any], batches: Sequence[Any], most: int = 16) -> Timer:
    """Times up to `most` steps, or as many as fit in a fifth of a second.

    A step that returns a float has timed itself, in seconds.
    """
    upcoming = itertools.cycle(batches)

    def run() -> list[float]:
        times: list[float] = []
        while len(times) < most and sum(times) < 200:
            batch, start = next(upcoming), time.perf_counter()
            own = step(batch)
            times.append(1e3 * (own if isinstance(own, float) else time.perf_counter() - start))
        return times

    return run


def interleave(
    timers: Mapping[Key, Timer], rounds: int = 5, warm: bool = False
) -> dict[Key, np.ndarray]:
    """Lets the timers take turns, so that a slow spell of the machine hits them all."""
    times: dict[Key, list[float]] = {key: [] for key in timers}
    for turn in range(0 if warm else -1, rounds):  # Turn -1 warms up.
        for key, run in timers.items():
            time.sleep(0.02)  # For the last one's threads to stop spinning.
            measured = run()
            times[key] += measured if turn >= 0 else []
    return {key: np.array(values) for key, values in times.items()}


def extra_memory(action: Callable[[], Any], rehearsal: Callable[[], Any] | None = None) -> int:
    """The most bytes by which `action` raises the memory of this process. Linux only.

    It runs twice; or once, after `rehearsal` has run in its place.
    """

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
        )

    # Memory that is free but kept would hide the peak. Each thread gives its share back only when
    # it next frees something, hence the first run.
    _let_malloc_keep(64 << 10)
    (rehearsal or action)()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, pool_rise = status("VmRSS"), _watch_pool()
    action()
    peak = status("VmHWM")
    _let_malloc_keep()
    return max(peak - before, 0) + pool_rise()


def _watch_pool() -> Callable[[], int]:
    """With oneDNN on, TensorFlow takes tensors from a pool, which looks full to the system."""
    try:
        config = sys.modules["tensorflow"].config.experimental
        config.reset_memory_stats("CPU:0")
    except (KeyError, ValueError):
        return lambda: 0
    before = config.get_memory_info("CPU:0")["current"]
    return lambda: max(config.get_memory_info("CPU:0")["peak"] - before, 0)


def copy_bandwidth() -> float:
    """Bytes read plus written per second, when every core copies."""
    cores = len(os.sched_getaffinity(0))
    sources = [np.ones(2**25) for _ in range(cores)]
    targets = [np.zeros(2**25) for _ in range(cores)]
    with ThreadPoolExecutor(cores) as pool:
        run = timer(lambda _: list(pool.map(np.copyto, targets, sources)), [None])
        return 2e3 * cores * sources[0].nbytes / np.median(interleave({0: run})[0])


def spread(times: np.ndarray) -> str:
    """The median, and half the distance between the quartiles."""
    low, middle, high = np.percentile(times, [25, 50, 75])
    return f"{digits(middle)} ±{digits((high - low) / 2, 1)}"


def ratio(times: np.ndarray, others: np.ndarray) -> str:
    return f"{np.median(times) / np.median(others):.2f}"


def digits(number: float, count: int = 3) -> str:
    return np.format_float_positional(number, count, fractional=False, trim="-")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
