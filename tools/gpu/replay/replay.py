"""Runs train steps that TensorFlow compiled: checks their results, then times them.

It needs only JAX and NumPy, and uses JAX's default device. Steps with the CUDA kernels need that
to be a GPU. PyTorch, if it is installed, is timed beside them.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import sys
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.

import jax
import numpy as np

import timing
from model import HERE, Model, compile_all


def check_steps(entry: dict[str, Any]) -> tuple[float, list[str]]:
    """The largest error as a share of the largest movement, and what is wrong."""
    model, worst, wrong = Model(entry), 0.0, []
    data = model.arrays

    def weights() -> np.ndarray:
        parts = model.run("read", jax.device_put(data["probes"]))[:3]
        return np.concatenate([np.asarray(part, np.float64).ravel() for part in parts])

    def state() -> list[bytes]:
        return [np.asarray(model.variables[name]).tobytes() for name in entry["guarded"]]

    movement = np.abs(data["expected"] - weights()).max()
    for step, overflows in enumerate(entry["overflows"]):
        before = overflows and state()
        model.run("step", *jax.device_put((data["ids"][step], data["targets"][step])))
        if overflows and state() != before:
            wrong.append(f"step {step} overflowed, and changed the state")
        if entry["scale"] and float(model.variables[entry["scale"]]) != data["scales"][step]:
            wrong.append(f"after step {step}, the loss scale is not {data['scales'][step]}")
        error = np.abs(weights() - data["expected"][step]).max() / movement
        worst = max(worst, error)
        if not error <= entry["tolerance"]:
            wrong.append(f"after step {step}, the weights are off by {error:.1e}")
    return worst, wrong


def check_passes(entry: dict[str, Any]) -> tuple[float, list[str]]:
    """The largest error as a share of the largest result, and what is wrong."""
    model = Model(entry)
    inputs, outputs = (
        [array for name, array in model.arrays.items() if name.startswith(kind)]
        for kind in ("input", "output")
    )
    pairs = zip(model.run("passes", *jax.device_put(inputs)), outputs, strict=True)
    worst = np.max([np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs])
    return worst, [] if worst <= entry["tolerance"] else [f"off by {worst:.1e}"]


def main(options: argparse.Namespace) -> list[str]:
    jax.config.update("jax_enable_x64", True)
    contents, failures = json.loads((HERE / "contents.json").read_text()), []
    device = jax.devices()[0]
    print(f"TensorFlow {contents['tensorflow']}, on {device.device_kind} by JAX {jax.__version__}.")
    on_gpu = device.platform == "gpu"
    if not on_gpu:
        print("That is no GPU, so the CUDA kernels and the large workloads are left out.")

    checked = [entry for entry in contents["checked"] if on_gpu or not entry["cuda"]]
    checked = [entry for entry in checked if fnmatch.fnmatchcase(entry["name"], options.check)]
    compile_all(checked)
    print("\n| Step | Error / movement | Result |\n|---|---|---|")
    for entry in checked:
        worst, wrong = (check_steps if "step" in entry["programs"] else check_passes)(entry)
        print(f"| {entry['name']} | {worst:.0e} | {'WRONG' if wrong else 'right'} |", flush=True)
        failures += [f"{entry['name']}: {problem}" for problem in wrong]
    if options.seconds:
        failures += timing.report(contents, on_gpu, options.seconds, options.profile)
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", default="*", help="a pattern for the names of checked steps")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing; 0 for none")
    parser.add_argument("--profile", action="store_true", help="list each timed step's kernels")
    sys.exit("\n".join(main(parser.parse_args())) or None)
