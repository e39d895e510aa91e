"""Runs train steps that TensorFlow compiled: checks their results, then times them.

Usage: python replay.py [--seconds S]

It needs only JAX and NumPy, and uses JAX's default device. S is the time for each timed step.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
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
        self.entry, self.device = entry, jax.devices()[0]
        self.arrays = np.load(HERE / f"{entry['file']}.npz")
        self.variables = {}
        for name, (shape, dtype) in entry["variables"].items():
            first_rows = jax.numpy.asarray(self.arrays[name].view(jax.numpy.dtype(dtype)))
            self.variables[name] = self.put(jax.numpy.resize(first_rows, tuple(shape)))
        self.programs = {name: self._compile(name) for name in entry["programs"]}

    def put(self, value: Any) -> Any:
        return jax.device_put(value, self.device)

    def _compile(self, name: str) -> Any:
        text = (HERE / f"{self.entry['file']}.{name}.mlir").read_text()
        devices = xla_client.DeviceList((self.device,))
        return self.device.client.compile_and_load(text, devices, get_compile_options(1, 1))

    def run(self, name: str, *batch: Any) -> list[Any]:
        about = self.entry["programs"][name]
        arguments = [*map(self.put, batch), *(self.variables[v] for v in about["arguments"])]
        results = self.programs[name].execute(arguments)
        self.variables |= {variable: results[place] for place, variable in about["results"]}
        return results


def check(entry: dict[str, Any]) -> tuple[float, list[str]]:
    """The largest error as a share of the largest movement, and what is wrong."""
    model, worst, wrong = Model(entry), 0.0, []
    data = model.arrays

    def weights() -> np.ndarray:
        parts = model.run("read", data["probes"])[:3]
        return np.concatenate([np.asarray(part, np.float64).ravel() for part in parts])

    def state() -> list[bytes]:
        return [np.asarray(model.variables[name]).tobytes() for name in entry["guarded"]]

    movement = np.abs(data["expected"] - weights()).max()
    for step, overflows in enumerate(entry["overflows"]):
        before = overflows and state()
        model.run("step", data["ids"][step], data["targets"][step])
        if overflows and state() != before:
            wrong.append(f"step {step} overflowed, and changed the state")
        if entry["scale"] and float(model.variables[entry["scale"]]) != data["scales"][step]:
            wrong.append(f"after step {step}, the loss scale is not {data['scales'][step]}")
        error = np.abs(weights() - data["expected"][step]).max() / movement
        worst = max(worst, error)
        if not error <= entry["tolerance"]:
            wrong.append(f"after step {step}, the weights are off by {error:.1e}")
    return worst, wrong


def milliseconds(entry: dict[str, Any], seconds: float) -> float:
    """The median time of a step on uniform ids. Steps are queued four at a time."""
    model, rng = Model(entry), np.random.default_rng(0)
    shape, times = entry["ids_shape"], []
    targets = model.put(rng.normal(size=(shape[0], 1)).astype(np.float32))
    batches = [model.put(rng.integers(0, entry["rows"], shape)) for _ in range(16)]
    while len(times) < 3 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        for ids in batches[len(times) % 4 :: 4]:
            model.run("step", ids, targets)
        jax.block_until_ready(model.variables)
        times.append(time.perf_counter() - start)
    return 250 * float(np.median(times[1:]))


def main(seconds: float) -> list[str]:
    jax.config.update("jax_enable_x64", True)
    contents, failures = json.loads((HERE / "contents.json").read_text()), []
    device = jax.devices()[0].device_kind
    print(f"Steps from TensorFlow {contents['tensorflow']}, on {device} by JAX {jax.__version__}.")
    print("\n| Step | Error / movement | Result |\n|---|---|---|")
    for entry in contents["checked"]:
        worst, wrong = check(entry)
        print(f"| {entry['name']} | {worst:.0e} | {'WRONG' if wrong else 'right'} |", flush=True)
        failures += [f"{entry['name']}: {problem}" for problem in wrong]

    sizes = [f"{entry['rows']:,} rows, ms" for entry in contents["timed"][0]]
    print(f"\n| Step on {device} | {' | '.join(sizes)} |\n|---|{'---|' * len(sizes)}")
    for entries in contents["timed"]:
        times = (f"{milliseconds(entry, seconds):.3g}" for entry in entries)
        print(f"| {entries[0]['name']} | {' | '.join(times)} |", flush=True)
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0)
    sys.exit("\n".join(main(parser.parse_args().seconds)) or None)
