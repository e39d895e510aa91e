"""Batches for a model of steps.py, and what float64 NumPy makes of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from steps import INITIAL_SCALE, Case
from support.reference import Reference

#: Steps go to the first of the probed rows, more of them each time. The last stay idle.
PROBES, STEPS, OVERFLOWING = 96, 7, 2


def run(case: Case, weights: list[np.ndarray], rows: int, shape: list[int]) -> dict[str, Any]:
    """`weights` are the table, the kernel and the bias. The reference holds only probed rows."""
    rng = np.random.default_rng(0)
    probes = np.append(rng.choice(np.arange(1, rows - 1), PROBES - 1, replace=False), 0)
    probes[0] = rows - 1  # Where XLA reads when an index is past the end.
    mode = "skip" if case.idle_rows == "skip" else "update"
    start = [weights[0][probes], *weights[1:]]
    arguments = {name: x for name, x in case.arguments.items() if name != "master_weights"}
    reference = Reference(case.rule, start, idle_rows=mode, **arguments)
    steps, scale = [], INITIAL_SCALE
    for step in range(STEPS):
        # Each step leaves out some rows that an earlier one touched.
        places = rng.integers(8 * (step % 3), 32 + 8 * step, shape)
        targets = (2 + np.cos(places.reshape(shape[0], -1)[:, :1])).astype(np.float32)
        if case.mixed and step == OVERFLOWING:
            targets[0], scale = 1e30, scale / 2
        else:
            reference.step(_gradients(*reference.weights, places, targets))
        flat = np.concatenate([np.ravel(each) for each in reference.weights])
        steps.append((probes[places], targets, scale, flat))
    names = "ids", "targets", "scales", "expected"
    return {
        "probes": probes,
        **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)),
    }


def _gradients(table: Any, kernel: Any, bias: Any, ids: Any, targets: Any) -> list[Any]:
    """Of the mean squared error of a dense layer on the mean of each example's rows."""
    ids = ids.reshape(len(ids), -1)
    pooled = table[ids].mean(axis=1)
    pull = 2 * (pooled @ kernel + bias - targets) / len(ids)
    rows = np.repeat(pull @ kernel.T / ids.shape[1], ids.shape[1], axis=0)
    return [(rows, ids.ravel(), 0), pooled.T @ pull, pull.sum(axis=0)]
