"""A model of the bundle, run by JAX. It uses private names of JAX 0.11.2."""

from __future__ import annotations

import functools
import lzma
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.compiler import get_compile_options
from jax._src.lib import xla_client

HERE = Path(__file__).parent


class Model:
    """The variables of one model on the device, and the programs that work on them."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.entry, self.arrays = entry, np.load(HERE / f"{entry['file']}.npz")
        self.programs = {name: _compiled(f"{entry['file']}.{name}") for name in entry["programs"]}
        self.variables = {}
        for name, (shape, dtype) in entry["variables"].items():
            value = jax.device_put(self.arrays[name].view(jax.numpy.dtype(dtype)))
            self.variables[name] = (
                value if value.shape == tuple(shape) else _repeat(value, shape[0])
            )

    def run(self, name: str, *batch: Any) -> list[Any]:
        """The batch is on the device."""
        about = self.entry["programs"][name]
        results = self.programs[name].execute(
            [*batch, *map(self.variables.get, about["arguments"])]
        )
        self.variables |= {variable: results[place] for place, variable in about["results"]}
        return results


def compile_all(entries: Iterable[dict[str, Any]]) -> None:
    """Side by side, which saves time."""
    names = [f"{entry['file']}.{name}" for entry in entries for name in entry["programs"]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_compiled, names))


@functools.cache
def _compiled(name: str) -> Any:
    text, device = (
        lzma.decompress((HERE / f"{name}.mlir.xz").read_bytes()).decode(),
        jax.devices()[0],
    )
    devices = xla_client.DeviceList((device,))
    return device.client.compile_and_load(text, devices, get_compile_options(1, 1))


@functools.partial(jax.jit, static_argnums=1)
def _repeat(first_rows: Any, rows: int) -> Any:
    return first_rows[jax.numpy.arange(rows) % len(first_rows)]
