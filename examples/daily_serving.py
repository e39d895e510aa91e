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
    (users, clicked), items = daily_stream.clicks(day, 2000), daily_stream.on_offer(day)
    best = tf.math.top_k(model.serve([tf.constant(users), tf.constant(items)]), TOP).indices
    return float((items[best] == clicked[:, None]).any(axis=1).mean())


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
