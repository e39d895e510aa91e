"""Steps whose results are compared between processes."""

import sys

import numpy as np

from support.harness import FUSED_EAGER, KERAS_3, Run, random_sparse, sparse


def large_steps():
    """Steps big enough for many tasks, with gradients so small that their squares are denormal."""
    rng, results = np.random.default_rng(0), []
    for name, dtype, axis, options in [
        ("NovoGrad", "float32", 0, {"l2": 0.1, "clipnorm": 1.0}),
        ("RowwiseAdagrad", "bfloat16", 0, {"idle_rows": "update"}),
        ("Adam", "float32", 1, {}),
    ]:
        weights = [rng.normal(size=(3000, 100))]
        values, ids, _ = random_sparse(rng, (3000, 100), (5000, 150)[axis], axis)
        run = Run(KERAS_3, FUSED_EAGER, name, weights, dtype=dtype, **options)
        run.step(sparse(values, ids, axis)).step(rng.normal(size=(3000, 100)))
        fresh = Run(KERAS_3, FUSED_EAGER, name, weights, **options)
        results += run.everything() + fresh.step(sparse(values * 1e-19, ids, axis)).everything()
    return results


if __name__ == "__main__":
    np.savez(sys.argv[1], *large_steps())
