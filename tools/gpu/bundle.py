"""Writes compiled train steps to a folder, in which replay.py runs them without TensorFlow.

Usage: python tools/gpu/bundle.py FOLDER
"""

from __future__ import annotations

import gc
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import expected
import programs
import published
import steps
import tf_sparse_opt as tso
from programs import Program
from steps import Case
from support import reference
from support.options import OPTIONS

CHECKED_ROWS, TIMED_ROWS = 10_007, 1_000_003
RATE, MOST_BYTES = 0.0078125, 30e6
_ADAM = {"epsilon": 0.01}  # With a tiny one, the step would follow the sign of rounding errors.
_DECAYING = _ADAM | {"weight_decay": 0.25}
_BAGS = {"layer": "EmbeddingBag", "bag": 32}

_RULES = [
    Case(name, name, (_ADAM if "Adam" in name else {}) | sets[-1])
    for name, (_, sets) in reference.RULES.items()
]
_ON_BOTH_PATHS = [
    *_RULES,
    *(
        Case(name, arguments=_ADAM | o, mixed=True)
        for name, o in OPTIONS.items()
        if name not in ("update", "loss_scale_factor")
    ),
    *(
        Case("decay", "Adam", _DECAYING, {}, layer, mode, mixed)
        for layer in ("Embedding", "EmbeddingBag")
        for mode in ("skip", "defer", "update")
        for mixed in (False, True)
    ),
]
#: What the CUDA kernels tell apart, and stock ops do not.
_FOR_KERNELS = [
    Case("long_runs", "Adam", _DECAYING, idle_rows="defer", mixed=True, ids=1 << 17, **_BAGS),
    Case("any_batch", "Adam", _DECAYING, idle_rows="defer", any_batch=True, **_BAGS),
    Case("bfloat16", "SGD", {"learning_rate": 0.125}, {"dtype": "bfloat16"}),
    Case("master", "Adam", _ADAM | {"master_weights": True}, {"dtype": "float16"}, **_BAGS),
    *(
        Case(f"width{width}", "RowwiseAdam", _DECAYING, idle_rows="defer", width=width, **_BAGS)
        for width in (1, 19, 200)
    ),
]
CHECKED = _ON_BOTH_PATHS + [
    replace(case, cuda=True) for case in _ON_BOTH_PATHS + _FOR_KERNELS if case.idle_rows != "update"
]
TIMED = [
    Case("SGD", "SGD"),
    Case("Adam"),
    Case("Adam", idle_rows="defer", mixed=True),
    *(
        replace(case, ids=bags * 32, **_BAGS)
        for bags in (2048, 32768)
        for case in (
            Case("SGD", "SGD"),
            Case("Adam"),
            Case("Adam", mixed=True),
            Case("Adam", idle_rows="defer", mixed=True),
        )
    ),
]


def write_model(case: Case, rows: int, folder: Path, checked: bool) -> dict[str, Any]:
    case = replace(case, arguments={"learning_rate": RATE, **case.arguments})
    model, rng = steps.compiled_model(case, rows), np.random.default_rng(1)
    table, kernel, bias = model.trainable_variables
    model.set_weights([programs.periodic(v.shape, rng) for v in (table, kernel, bias)])
    batch = steps.batch_for(case, model)
    functions, arrays = {"step": Program.of(steps.train_step(case, model), batch)}, {}
    if checked:
        weights = [np.asarray(w, np.float64) for w in model.get_weights()]
        arrays = expected.run(case, weights, rows, list(batch[0].shape))
        read = tf.function(
            lambda ids: [tso.gather(table, ids), kernel.value + 0, bias.value + 0], jit_compile=True
        )
        functions["read"] = Program.of(read, tf.constant(arrays["probes"]))
    entry = programs.write(folder / f"{case.name}-{rows}-{case.ids}", functions, arrays, rows)
    if checked:
        return entry | _checks(case, model, programs.variable_names(functions))
    ids, targets = (list(tensor.shape) for tensor in batch)
    return entry | {
        "batch": {"ids": ids, "tables": 1, "power_law": len(ids) > 1, "values": targets}
    }


def _checks(case: Case, model: Any, names: dict[int, str]) -> dict[str, Any]:
    """A skipped step may change the metrics, the loss scale, and the spare entry of a set."""
    optimizer = model.optimizer
    inner = optimizer.inner_optimizer.variables if case.mixed else optimizer.variables
    free = [*model.metrics_variables, *optimizer.variables[: -len(inner)]]
    free += [v for v in inner if v.name.endswith(("_places", "_members"))]
    return {
        "name": case.name,
        "cuda": case.cuda,
        "guarded": sorted(set(names.values()) - {names.get(id(v.value.handle)) for v in free}),
        "scale": case.mixed and names[id(optimizer.dynamic_scale.value.handle)],
        "overflows": [case.mixed and i == expected.OVERFLOWING for i in range(expected.STEPS)],
        # A bfloat16 weight moves by gaps of up to 1/256.
        "tolerance": 5e-2
        if case.label == "bfloat16"
        else 1e-2
        if case.mixed or case.table
        else 1e-3,
    }


def write_ragged(folder: Path) -> dict[str, Any]:
    """Both passes of ragged bags with weights, which no model above has."""
    rng, rows, width = np.random.default_rng(2), CHECKED_ROWS, 24
    table = programs.periodic((rows, width), rng)
    layer = tso.layers.EmbeddingBag(rows, width, mask_zero=True, weights=table)
    tso.SGD(fused=True).build(layer.weights)
    lengths = rng.integers(0, 40, 300)
    splits, ids = np.append(0, np.cumsum(lengths)), rng.integers(0, 50, lengths.sum())
    weights, pull = rng.uniform(0.5, 2, len(ids)), rng.normal(size=(len(lengths), width))

    def passes(ids: Any, splits: Any, weights: Any, pull: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            sums = layer(
                *(
                    tf.RaggedTensor.from_row_splits(x, splits, validate=False)
                    for x in (ids, weights)
                )
            )
        return sums, tape.gradient(sums, weights, pull)

    inputs = ids, splits, np.float32(weights), np.float32(pull)
    bags, scales = (np.split(x, splits[1:-1]) for x in (ids, weights))
    sums, _, dots = reference.pool(table, bags, scales, "mean", True, pull)
    arrays = {f"input{i}": x for i, x in enumerate(inputs)} | {"output0": sums, "output1": dots}
    program = Program.of(tf.function(passes, jit_compile=True), *map(tf.constant, inputs))
    entry = programs.write(folder / "ragged", {"passes": program}, arrays, rows)
    return entry | {"name": "EmbeddingBag-ragged-weighted-cuda", "cuda": True, "tolerance": 1e-5}


def write_timed(case: Case, folder: Path) -> dict[str, Any]:
    """A row of the table of times. Stock Keras updates every row, whatever `idle_rows` is."""
    is_pooled = case.layer == "EmbeddingBag"
    forms = {"CUDA": replace(case, cuda=True), "Portable": case}
    if case.idle_rows == "skip":
        forms["Stock Keras"] = replace(
            case, stock=True, layer="pooled" if is_pooled else case.layer
        )
    ids = f"{case.ids // case.bag:,} bags of {case.bag}" if is_pooled else f"{case.ids:,} ids"
    extras = ['`"defer"`'] * (case.idle_rows == "defer") + ["`mixed_float16`"] * case.mixed
    row = {"name": ", ".join([ids, case.rule, *extras]), "forms": {}}
    for column, form in forms.items():
        gc.collect()
        row["forms"][column] = write_model(form, TIMED_ROWS, folder, checked=False)
    return row | ({"torch": case.rule, "width": case.width} if is_pooled and not extras else {})


def write_published(name: str, folder: Path) -> dict[str, Any]:
    forms = {
        "CUDA": published.write(name, True, folder),
        "Portable": published.write(name, False, folder),
    }
    return {"name": name, "forms": forms, "fbgemm": published.FBGEMM_MILLISECONDS[name]}


def main(folder: Path) -> None:
    tf.config.set_visible_devices([], "GPU")
    tf.config.experimental.enable_tensor_float_32_execution(False)
    folder.mkdir(parents=True, exist_ok=True)
    with steps.as_on_gpu():
        checked = [write_model(case, CHECKED_ROWS, folder, checked=True) for case in CHECKED]
        contents = {
            "tensorflow": tf.__version__,
            "checked": [*checked, write_ragged(folder)],
            "timed": [write_timed(case, folder) for case in TIMED],
            "published": [write_published(name, folder) for name in published.FBGEMM_MILLISECONDS],
        }
    (folder / "contents.json").write_text(json.dumps(contents))
    for script in Path(__file__).with_name("replay").glob("*.py"):
        shutil.copy(script, folder)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"Wrote {size / 1e6:.1f} MB. Where JAX is installed, run: python {folder}/replay.py")
    if size > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
