"""The first step of a model with 130 tables, which is nearly all tracing.

Each figure is the least of three, each from a fresh process.

Usage: python benchmarks/first_step.py
"""

from __future__ import annotations

import subprocess
import sys
import time

from measuring import digits, print_table

TABLES = 130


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


def row(layer: str) -> list[str]:
    def in_new_process(mode: str) -> float:
        command = [sys.executable, __file__, layer, mode]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)

    runs = [[in_new_process(mode) for mode in ("skip", "defer")] for _ in range(3)]
    lazy, deferred = map(min, zip(*runs, strict=True))
    return [f"`{layer}`", digits(lazy), digits(deferred), f"{deferred / lazy:.2f}"]


if __name__ == "__main__" and len(sys.argv) == 3:
    print(first_step(*sys.argv[1:]))
elif __name__ == "__main__":
    header, rows = ["", '`"skip"`', '`"defer"`', "Ratio"], map(row, ("EmbeddingBag", "Embedding"))
    print_table(f"The first step of {TABLES} tables, seconds", header, rows)
