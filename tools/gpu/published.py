"""The workload for which NVIDIA's recsys-examples publishes FBGEMM's times on an H100.

Its ten tables are one here, as they are one buffer there. That needs 26 GB with Adam's slots, so
each pass is traced for a small table, whose number of rows is then replaced in the program.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import programs
import tf_sparse_opt as tso
from programs import Program

TABLES, WIDTH, IDS = 10, 128, 1_048_570
ROWS = 2**24 // TABLES * TABLES
#: From corelib/dynamicemb/benchmark in NVIDIA/recsys-examples.
FBGEMM_MILLISECONDS = {"Lookup": 0.35, "SGD": 0.61, "Adam": 1.00}
#: Two primes. A program must differ by nothing else between them.
_TRACED_ROWS = 100_003, 100_019


def write(name: str, cuda: bool, folder: Path) -> dict[str, Any]:
    first, second = (_program(name, cuda, rows) for rows in _TRACED_ROWS)
    texts = [
        _enlarged(p.stablehlo, rows) for p, rows in zip((first, second), _TRACED_ROWS, strict=True)
    ]
    if len({re.sub(r"_\d+__", "", text) for text in texts}) != 1:  # Functions are numbered.
        raise RuntimeError(f"The program of {name} depends on the number of rows in another way.")
    file, step = folder / f"published-{name}-{cuda}", first._replace(stablehlo=texts[0])
    entry = programs.write(file, {"step": step}, {}, _TRACED_ROWS[0])
    for key, (shape, dtype) in entry["variables"].items():
        entry["variables"][key] = [ROWS if n == _TRACED_ROWS[0] else n for n in shape], dtype
    second_input = None if name == "Lookup" else [IDS, WIDTH]
    batch = {"ids": [IDS], "tables": TABLES, "power_law": True, "values": second_input}
    return entry | {"rows": ROWS, "batch": batch}


def _enlarged(text: str, rows: int) -> str:
    """Long constants are hexadecimal, and may hold the same digits."""
    return re.sub(rf"(?<![\dA-F]){rows}(?![\dA-F])", str(ROWS), text)


def _program(name: str, cuda: bool, rows: int) -> Program:
    table = keras.Variable(programs.periodic((rows, WIDTH), np.random.default_rng(0)), name="table")
    optimizer = (tso.Adam if name == "Adam" else tso.SGD)(0.01, idle_rows="skip", fused=cuda)
    optimizer.build([table])

    def lookup(ids: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape():
            return tso.gather(table, ids)

    def update(ids: tf.Tensor, values: tf.Tensor) -> None:
        optimizer.apply([tf.IndexedSlices(values, ids)], [table])

    ids = tf.zeros([IDS], tf.int64)
    if name == "Lookup":
        return Program.of(tf.function(lookup, jit_compile=True, autograph=False), ids)
    step = tf.function(update, jit_compile=True, autograph=False)
    return Program.of(step, ids, tf.zeros([IDS, WIDTH]))
