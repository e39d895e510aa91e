"""Writes compiled train steps to a folder, in which replay.py runs them without TensorFlow.

Usage: python tools/gpu/bundle.py FOLDER
"""

from __future__ import annotations

import gc
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import expected
import steps
import tf_sparse_opt as tso
from steps import Case
from support.options import OPTIONS
from support.reference import RULES

CHECKED_ROWS, TIMED_ROWS = 10_007, (10_007, 1_000_003)
#: A variable is stored as its first rows, which repeat.
PERIOD = 31
RATE, MOST_BYTES = 0.0078125, 30e6
_ADAM = {"epsilon": 0.01}  # With a tiny one, the step would follow the sign of rounding errors.

CHECKED = [
    *(
        Case(name, name, (_ADAM if "Adam" in name else {}) | sets[-1])
        for name, (_, sets) in RULES.items()
    ),
    *(
        Case(name, arguments=_ADAM | o, mixed=True)
        for name, o in OPTIONS.items()
        if name not in ("update", "loss_scale_factor")
    ),
    *(
        Case("decay", "Adam", _ADAM | {"weight_decay": 0.25}, {}, layer, mode, mixed)
        for layer in ("Embedding", "EmbeddingBag")
        for mode in ("skip", "defer", "update")
        for mixed in (False, True)
    ),
]
TIMED = [
    replace(case, **change)
    for case in (
        Case("SGD", "SGD"),
        Case("Adagrad", "Adagrad"),
        Case("Adam"),
        Case("Adam", mixed=True),
        Case("Adam", layer="pooled"),
    )
    for change in ({}, *[{"idle_rows": "defer"}] * (case.rule == "Adam"), {"stock": True})
]


def program(function: Any, *batch: Any) -> tuple[str, list[Any], list[tuple[int, int]]]:
    """Its StableHLO, the handles that follow the batch, and which result replaces which handle."""
    handles = function.get_concrete_function(*batch).captured_inputs
    compiled = function.experimental_get_compiler_ir(*batch)
    # JAX reads only StableHLO, which has no copy.
    text = re.sub(
        r"mhlo\.copy (%\S+)(?: \{.*\})? : (\S+)",
        r"stablehlo.reshape \1 : (\2) -> \2",
        compiled("stablehlo"),
    )
    aliases = re.findall(r"\{(\d+)\}: \((\d+), \{\}", compiled("hlo").partition("\n")[0])
    skipped = len(tf.nest.flatten(batch))
    return text, handles, [(int(result), int(argument) - skipped) for result, argument in aliases]


def value_of(handle: Any) -> np.ndarray:
    dtype = handle._handle_data.shape_and_type[0].dtype
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy()


def first_rows(value: np.ndarray, rows: int) -> np.ndarray:
    if value.ndim and len(value) >= rows:
        np.testing.assert_array_equal(value[PERIOD:], value[:-PERIOD])
        return value[:PERIOD]
    return value


def write(case: Case, rows: int, folder: Path, checked: bool) -> dict[str, Any]:
    """Writes the files of one model, and returns its entry in the list of contents."""
    arguments = {"learning_rate": RATE, **case.arguments}
    model, rng = (
        steps.compiled_model(replace(case, arguments=arguments), rows),
        np.random.default_rng(1),
    )
    table, kernel, bias = model.trainable_variables
    weights = [
        np.resize(rng.uniform(-0.5, 0.5, (PERIOD, v.shape[-1])).astype("float32"), v.shape)
        for v in (table, kernel, bias)
    ]
    model.set_weights(weights)
    batch, name = steps.batch_for(model), f"{case.name}-{rows}-{'check' if checked else 'time'}"
    entry = {"name": case.name, "file": name, "rows": rows, "ids_shape": list(batch[0].shape)}
    programs, arrays = {"step": program(steps.train_step(model), batch)}, {}
    if checked:
        arrays = expected.run(case, weights, rows, entry["ids_shape"], RATE)
        read = tf.function(
            lambda ids: [tso.gather(table, ids), kernel.value + 0, bias.value + 0], jit_compile=True
        )
        programs["read"] = program(read, tf.constant(arrays["probes"]))

    handles = {id(h): h for _, each, _ in programs.values() for h in each}
    names = {key: f"v{place}" for place, key in enumerate(handles)}
    entry["variables"], entry["programs"] = {}, {}
    for key, handle in handles.items():
        value = np.asarray(value_of(handle))
        entry["variables"][names[key]] = value.shape, value.dtype.name
        arrays[names[key]] = first_rows(value, rows)
    for kind, (text, each, aliases) in programs.items():
        (folder / f"{name}.{kind}.mlir").write_text(text)
        entry["programs"][kind] = {
            "arguments": [names[id(handle)] for handle in each],
            "results": [(result, names[id(each[place])]) for result, place in aliases],
        }
    np.savez_compressed(folder / name, **arrays)
    return entry | (_checks(case, model, names) if checked else {})


def _checks(case: Case, model: Any, names: dict[int, str]) -> dict[str, Any]:
    """A skipped step may change the metrics, the loss scale, and the spare entry of a set."""
    optimizer = model.optimizer
    inner = optimizer.inner_optimizer.variables if case.mixed else optimizer.variables
    free = [*model.metrics_variables, *optimizer.variables[: -len(inner)]]
    free += [v for v in inner if v.name.endswith(("_places", "_members"))]
    return {
        "guarded": sorted(set(names.values()) - {names.get(id(v.value.handle)) for v in free}),
        "scale": case.mixed and names[id(optimizer.dynamic_scale.value.handle)],
        "overflows": [case.mixed and i == expected.OVERFLOWING for i in range(expected.STEPS)],
        "tolerance": 1e-2 if case.mixed else 1e-3,
    }


def main(folder: Path) -> None:
    tf.config.set_visible_devices([], "GPU")
    tf.config.experimental.enable_tensor_float_32_execution(False)
    folder.mkdir(parents=True, exist_ok=True)

    def entry(case: Case, rows: int, checked: bool = False) -> dict[str, Any]:
        gc.collect()
        with steps.as_on_gpu():
            return write(case, rows, folder, checked)

    contents = {
        "tensorflow": tf.__version__,
        "checked": [entry(case, CHECKED_ROWS, checked=True) for case in CHECKED],
        "timed": [[entry(case, rows) for rows in TIMED_ROWS] for case in TIMED],
    }
    (folder / "contents.json").write_text(json.dumps(contents))
    shutil.copy(Path(__file__).with_name("replay.py"), folder)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"Wrote {size / 1e6:.1f} MB. Where JAX is installed, run: python {folder}/replay.py")
    if size > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
