"""Which contestants run which workloads, and in which variants."""

from __future__ import annotations

from typing import NamedTuple

from gpu.workloads import WORKLOADS

#: By default a GPU gets the CUDA kernels. The portable path is `fused=False`.
DEFAULT, PORTABLE, STOCK, TORCH = "Default", "Portable", "Stock Keras", "PyTorch with FBGEMM"
OURS = DEFAULT, PORTABLE
CONTESTANTS = *OURS, STOCK, TORCH

#: The words that may follow a workload's name, each after a hyphen.
VARIANTS = {
    "no_xla": "`jit_compile=False`",
    "8_steps": "`steps_per_execution=8`",
    "keyed": "`KeyedEmbeddingBag`",
    "host": '`placement="host"`',
    "stacked": "all tables in one layer",
    "packed": "stacked, and all ids in one input",
    "prefetch": "`prefetch_to_device`",
    "two_devices": "`MirroredStrategy`, on the halves of a lone GPU; stock Keras is in float32",
    "sharded": '`placement="sharded"`',
}
_NOT_IN_STOCK_KERAS = {"keyed", "host", "sharded"}

_VARIED = {
    "small": ("no_xla", "8_steps", "keyed", "host", "two_devices"),
    "criteo": (
        *("no_xla", "keyed", "stacked", "packed", "packed-prefetch", "packed-no_xla"),
        *("packed-keyed", "two_devices", "two_devices-sharded"),
    ),
    "multihot": ("packed",),
    "criteo_big": ("packed",),
}
#: The names of the report's rows.
ROWS = [
    row for name in WORKLOADS for row in (name, *(f"{name}-{v}" for v in _VARIED.get(name, ())))
]


class Job(NamedTuple):
    """One contestant on one workload."""

    contestant: str
    workload: str
    variants: tuple[str, ...]


def jobs_of(row: str) -> list[Job]:
    """PyTorch has no variants: its one run of a workload stands beside each of them."""
    workload, *variants = row.split("-")
    in_keras = OURS if _NOT_IN_STOCK_KERAS.intersection(variants) else (*OURS, STOCK)
    return [*(Job(name, workload, tuple(variants)) for name in in_keras), Job(TORCH, workload, ())]
