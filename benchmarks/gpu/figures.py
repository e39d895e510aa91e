"""What a contestant measures, and timers that wait for the device."""

from __future__ import annotations

import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

#: Each is the title of a table in the report.
PASS = "A pass, ms"
FIT = "A step of `fit`, with batches from the host, ms"
STEP = "The step alone, with its batch on the device, ms"
KERNELS = "The kernels of that step, ms"
FIRST = "The first step, with tracing and compiling, s"
MEMORY = "Peak memory from the first step on, GB"
TITLES = PASS, FIT, STEP, KERNELS, FIRST, MEMORY

#: For each title, one measurement or several.
Figures = dict[str, list[float]]
#: The timed rounds, which follow one that warms up.
ROUNDS = 5


def seconds(step: Callable[[Any], Any], batches: Sequence[Any], wait: Callable[[], Any]) -> float:
    """The time to queue a step for each batch, and for the device to finish them all."""
    wait()
    start = time.perf_counter()
    for batch in batches:
        step(batch)
    wait()
    return time.perf_counter() - start


def step_times(
    step: Callable[[Any], Any], batches: Sequence[Any], wait: Callable[[], Any]
) -> list[float]:
    """The mean milliseconds of a step in each round."""
    return [1e3 * seconds(step, batches, wait) / len(batches) for _ in range(1 + ROUNDS)][1:]


def peak_of_process() -> int:
    """In bytes. Without a GPU, it stands in for the device's peak."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
