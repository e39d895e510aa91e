"""The server of daily_retrieval.py, which has only TensorFlow and NumPy.

For each day and path that it reads, it prints the next day's recall with updates and without.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import tensorflow as tf

import daily_stream

TOP = 40


def recall(model: Any, day: int) -> float:
    users, clicked = daily_stream.clicks(day, 2000)
    features = {"user": users, **daily_stream.item_features(day, np.arange(daily_stream.ON_OFFER))}
    (wanted,), _ = model.serve.concrete_functions[0].structured_input_signature
    scores = model.serve({name: tf.constant(features[name]) for name in wanted})
    return float((tf.math.top_k(scores, TOP).indices.numpy() == clicked[:, None]).any(1).mean())


def main() -> None:
    first = current = None
    for line in sys.stdin:
        day, path = line.rstrip("\n").split(" ", 1)
        if current is not None and path.endswith(".npz"):
            current.update(**np.load(path))
        else:
            current, first = tf.saved_model.load(path), first or tf.saved_model.load(path)
        print(recall(current, int(day) + 1), recall(first, int(day) + 1), flush=True)


if __name__ == "__main__":
    sys.modules["tf_sparse_opt"] = None  # Any attempt to import it now fails.
    main()
