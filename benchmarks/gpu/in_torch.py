"""Measures an eager loop of PyTorch, around FBGEMM's tables and their lazy, fused updates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import fbgemm_gpu
import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

from gpu import figures
from gpu.figures import Figures
from gpu.lineup import Job
from gpu.workloads import HIDDEN, RATE, Model, Pass

ON_GPU = torch.cuda.is_available()
VERSIONS = f"PyTorch {torch.__version__}, FBGEMM {fbgemm_gpu.__version__}"
_DEVICE = "cuda" if ON_GPU else "cpu"
_RULES = {"SGD": "EXACT_SGD", "Adagrad": "EXACT_ADAGRAD", "Adam": "ADAM"}
_wait = getattr(torch, _DEVICE).synchronize


def set_up(jobs: Sequence[Job]) -> str:
    """Returns the name of the device."""
    return torch.cuda.get_device_name() if ON_GPU else "CPU"


def measure(job: Job, workload: Pass | Model) -> Figures:
    torch.manual_seed(0)
    return _pass(workload) if isinstance(workload, Pass) else _model(workload)


def _pass(workload: Pass) -> Figures:
    """FBGEMM updates in its backward pass, so an update is both passes less the forward one."""
    sizes, count = [workload.rows] * workload.tables, workload.tables * workload.count
    tables = _tables(sizes, workload.width, workload.rule or "SGD", fbgemm.PoolingMode.NONE)
    batches = [torch.as_tensor(ids.ravel(), device=_DEVICE) for ids in workload.ids()]
    offsets = torch.arange(count + 1, device=_DEVICE)

    def lookup(ids: torch.Tensor) -> torch.Tensor:
        return tables(ids, offsets)

    def both(ids: torch.Tensor) -> None:
        lookup(ids).backward(gradient)

    if workload.rule:
        gradient = torch.randn(count, workload.width, device=_DEVICE)
    first = _first_step(both if workload.rule else lookup, batches)
    times = figures.step_times(lookup, batches, _wait)
    if workload.rule:
        times = (figures.step_times(both, batches, _wait) - np.median(times)).tolist()
    return {figures.PASS: times, figures.FIRST: [first], figures.MEMORY: [_peak() / 1e9]}


def _model(workload: Model) -> Figures:
    count, (ids, labels) = len(workload.sizes), workload.data()
    tables = _tables(workload.sizes, workload.width, workload.rule, fbgemm.PoolingMode.SUM)
    offsets = torch.arange(0, ids[0].size + 1, workload.length, device=_DEVICE)
    network = _network(count**2 if count > 1 else workload.width)
    fused = {"fused": True} if workload.rule == "Adam" else {}
    optimizer = getattr(torch.optim, workload.rule)(network.parameters(), RATE, **fused)

    def step(batch: Sequence[torch.Tensor]) -> None:
        ids, labels = (tensor.to(_DEVICE, non_blocking=True) for tensor in batch)
        x = tables(ids, offsets)
        with torch.autocast(_DEVICE, torch.bfloat16):
            if count > 1:
                bags = x.unflatten(1, (count, workload.width))
                x = (bags @ bags.mT).flatten(1)
            logits = network(x)
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels).backward()
        optimizer.step()

    on_host = [(_pinned(x.ravel()), _pinned(y)) for x, y in zip(ids, labels, strict=True)]
    measured = {figures.FIRST: [_first_step(step, on_host)]}
    measured[figures.FIT] = figures.step_times(step, on_host, _wait)
    measured[figures.MEMORY] = [_peak() / 1e9]
    on_device = [[tensor.to(_DEVICE) for tensor in batch] for batch in on_host]
    measured[figures.STEP] = figures.step_times(step, on_device, _wait)
    measured[figures.KERNELS] = [_kernel_time(step, on_device)]
    return measured


def _tables(sizes: Sequence[int], width: int, rule: str, pooling: Any) -> Any:
    place = fbgemm.EmbeddingLocation.DEVICE if ON_GPU else fbgemm.EmbeddingLocation.HOST
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, place, fbgemm.ComputeDevice[_DEVICE.upper()]) for rows in sizes],
        optimizer=fbgemm.OptimType[_RULES[rule]],
        learning_rate=RATE,
        pooling_mode=pooling,
    )


def _network(inputs: int) -> torch.nn.Module:
    network = torch.nn.Sequential()
    for before, after in itertools.pairwise([inputs, *HIDDEN]):
        network.extend([torch.nn.Linear(before, after), torch.nn.ReLU()])
    return network.append(torch.nn.Linear(HIDDEN[-1], 1)).to(_DEVICE)


def _pinned(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).pin_memory() if ON_GPU else torch.from_numpy(array)


def _first_step(step: Callable[[Any], Any], batches: Sequence[Any]) -> float:
    """Its seconds. The peak of memory counts from here."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    return figures.seconds(step, batches[:1], _wait)


def _peak() -> int:
    return torch.cuda.max_memory_allocated() if ON_GPU else figures.peak_of_process()


def _kernel_time(step: Callable[[Any], Any], batches: Sequence[Any]) -> float:
    """The milliseconds of a step without its Python, which is what limits an eager loop."""
    activity = getattr(torch.profiler.ProfilerActivity, _DEVICE.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        figures.seconds(step, batches, _wait)
    events = profile.key_averages()
    total = sum(e.device_time_total if ON_GPU else e.self_cpu_time_total for e in events)
    return total / 1e3 / len(batches)
