"""The first step of a model with 260 tables, which is nearly all tracing, beside another release.

Usage: python benchmarks/first_step.py [CHECKOUT]

CHECKOUT is a built checkout of another commit. Each figure is from a fresh process.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time

from measuring import digits, print_table

TABLES = 260


def first_step(layer: str, mode: str) -> float:
    import keras
    import numpy as np

    import tf_sparse_opt as tso

    def pooled(ids: keras.KerasTensor) -> keras.KerasTensor:
        if layer == "EmbeddingBag":
            return tso.layers.EmbeddingBag(1000, 32, combiner="sum")(ids)
        return keras.ops.sum(tso.layers.Embedding(1000, 32)(ids), axis=1)

    inputs = [keras.Input((8,), dtype="int64") for _ in range(TABLES)]
    joined = keras.layers.Concatenate()([pooled(ids) for ids in inputs])
    model = keras.Model(inputs, keras.layers.Dense(1)(joined))
    model.compile(tso.RowwiseAdagrad(weight_decay=0.01, idle_rows=mode), "mse")
    start = time.perf_counter()
    model.train_on_batch([np.ones((128, 8), "int64")] * TABLES, np.ones((128, 1), "float32"))
    return time.perf_counter() - start


def in_new_process(layer: str, mode: str, checkout: str = "") -> str:
    command, variables = (
        [sys.executable, __file__, layer, mode],
        {**os.environ, "PYTHONPATH": checkout},
    )
    output = subprocess.run(command, env=variables, capture_output=True, check=True).stdout
    return digits(float(output))


if __name__ == "__main__" and len(sys.argv) == 3:
    print(first_step(*sys.argv[1:]))
elif __name__ == "__main__":
    entries = {"`EmbeddingBag`": ["EmbeddingBag"], "`Embedding`, then a sum": ["Embedding"]}
    if sys.argv[1:]:
        entries["The same in the other checkout"] = ["Embedding", sys.argv[1]]
    rows = (
        [name, *(in_new_process(entry[0], mode, *entry[1:]) for mode in ("skip", "defer"))]
        for name, entry in entries.items()
    )
    print_table(f"The first step of {TABLES} tables, seconds", ["", '`"skip"`', '`"defer"`'], rows)
