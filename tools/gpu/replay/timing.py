"""Timing the steps of the bundle beside their peers, all on the same ids."""

from __future__ import annotations

import functools
import gc
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from model import Model, compile_all

#: The batches that are queued between two waits for the device.
BATCHES = 16
POWER = 1.05
#: The most ids that a CPU is timed on.
_CPU_IDS = 1 << 16
#: Runs each batch once, and waits for the device.
Round = Callable[[], Any]


def draw_ids(entry: dict[str, Any]) -> list[np.ndarray]:
    """Each of the tables that share the rows gets as many ids, uniform or by a power law."""
    batch, rng = entry["batch"], np.random.default_rng(0)
    rows, uniform = entry["rows"] // batch["tables"], rng.random((BATCHES, np.prod(batch["ids"])))
    ids = uniform * rows
    if batch["power_law"]:  # The inverse of the distribution function on [1, rows).
        ids = (1 + uniform * (rows ** (1 - POWER) - 1)) ** (1 / (1 - POWER))
    first_rows = np.arange(ids.shape[1]) * batch["tables"] // ids.shape[1] * rows
    return list((ids.astype(np.int64) + first_rows).reshape(BATCHES, *batch["ids"]))


def draw_values(entry: dict[str, Any]) -> list[Any]:
    shape = entry["batch"]["values"]
    return [jax.random.normal(jax.random.key(0), shape, "float32")] if shape else []


def milliseconds(run: Round, seconds: float) -> float:
    """The median time of a step, after a round to warm up."""
    times = []
    while len(times) < 4 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times[1:])) / BATCHES


def in_jax(model: Model, ids: list[np.ndarray]) -> Round:
    batches, values = jax.device_put(ids), draw_values(model.entry)

    def run() -> Any:
        for batch in batches:
            results = model.run("step", batch, *values)
        return jax.block_until_ready(results)

    return run


def in_torch(row: dict[str, Any], ids: list[np.ndarray]) -> Round:
    """The same model in eager PyTorch, with its sparse gradients."""
    import torch

    entry, device = row["forms"]["CUDA"], torch.device("cuda")
    bag = torch.nn.EmbeddingBag(entry["rows"], row["width"], sparse=True, device=device)
    dense = torch.nn.Linear(row["width"], 1, device=device)
    kinds = {"SGD": ("SGD", "SGD"), "Adam": ("SparseAdam", "Adam")}[row["torch"]]
    optimizers = [
        getattr(torch.optim, kind)(list(layer.parameters()), lr=0.01)
        for kind, layer in zip(kinds, (bag, dense), strict=True)
    ]
    batches = [torch.as_tensor(each, device=device) for each in ids]
    targets = torch.randn(entry["batch"]["values"], device=device)

    def run() -> None:
        for batch in batches:
            torch.nn.functional.mse_loss(dense(bag(batch)), targets).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.cuda.synchronize()

    return run


def copy_rate(seconds: float) -> float:
    """In TB/s, counting the bytes that are read and those that are written."""
    source, copy = jax.numpy.ones(1 << 28, "float32"), jax.jit(jax.numpy.copy)
    each = milliseconds(
        lambda: [copy(source) for _ in range(BATCHES)][-1].block_until_ready(), seconds
    )
    return 2 * source.nbytes / each / 1e9


def kernels_of(run: Round) -> str:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    times = {e.key[:40]: e.device_time_total / BATCHES for e in profile.key_averages()}
    longest = sorted(filter(times.get, times), key=times.get, reverse=True)[:12]
    return f"{sum(times.values()):.0f} in all; " + ", ".join(f"{k} {times[k]:.1f}" for k in longest)


@jax.jit
def _sample(matrix: Any, rows: Any) -> Any:
    return matrix[rows]


def _outcome(model: Model, results: list[Any], ids: np.ndarray) -> np.ndarray:
    """Some of the rows that a pass of the published workload has read or written."""
    if not model.entry["batch"]["values"]:
        return np.asarray(_sample(results[0], np.arange(0, len(ids), 499)))
    tables = (v for v in model.variables.values() if v.ndim == 2)
    return np.stack([_sample(table, ids[::499]) for table in tables])


def report(contents: dict[str, Any], on_gpu: bool, seconds: float, profile: bool) -> list[str]:
    """Prints the tables. Returns what is wrong."""
    has_torch, profiles, outcomes = on_gpu and importlib.util.find_spec("torch"), [], {}

    def cell(row: dict[str, Any], column: str, ids: list[np.ndarray]) -> str:
        gc.collect()
        if column == "FBGEMM, published":
            return f"{row['fbgemm']:.2f}"
        if column == "PyTorch" and has_torch and "torch" in row:
            run = in_torch(row, ids)
        elif column in row["forms"] and (on_gpu or column != "CUDA"):
            model = Model(row["forms"][column])
            run = in_jax(model, ids)
            if "fbgemm" in row:
                outcomes.setdefault(row["name"], []).append(_outcome(model, run(), ids[-1]))
        else:
            return ""
        result = f"{milliseconds(run, seconds):.3g}"
        if profile:
            profiles.append(f"- {row['name']}, {column}: {kernels_of(run)}")
        return result

    def table(title: str, rows: list[dict[str, Any]], columns: list[str]) -> None:
        compile_all(e for row in rows for c, e in row["forms"].items() if on_gpu or c != "CUDA")
        print(f"\n| {title}, ms | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
        for row in rows:
            cells = map(functools.partial(cell, row, ids=draw_ids(row["forms"]["CUDA"])), columns)
            print(f"| {row['name']} | {' | '.join(cells)} |", flush=True)

    def is_small(row: dict[str, Any]) -> bool:
        return np.prod(row["forms"]["CUDA"]["batch"]["ids"]) <= _CPU_IDS

    timed = [row for row in contents["timed"] if on_gpu or is_small(row)]
    table("Train step", timed, ["CUDA", "Portable", "Stock Keras", "PyTorch"])
    if on_gpu:
        table("Pass", contents["published"], ["CUDA", "Portable", "FBGEMM, published"])
        print(f"\nThe device copies {copy_rate(seconds):.2f} TB/s.")
    if profiles:
        print("\nMicroseconds in kernels:\n\n" + "\n".join(profiles))
    return [
        f"{name}: the two paths differ by {np.abs(cuda - portable).max():.1e}"
        for name, (cuda, portable) in outcomes.items()
        if not np.allclose(cuda, portable, rtol=1e-2, atol=1e-2)
    ]
