"""The server of daily_retrieval.py, which has only TensorFlow and NumPy.

For each day that it reads, it catches up with the published folder, and prints the next day's
recall with updates and without.

Usage: python daily_serving.py PUBLISHED_FOLDER
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import tensorflow as tf

import daily_stream

TOP = 40


def follow(folder: str, served: Any = None) -> Any:
    """Returns a model that is at the folder's newest entry. If it can be, that is `served`."""
    names = sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder))
    paths = {name: f"{folder}/{name}" for name in names if name.removesuffix(".npz").isdigit()}
    export = max(filter(tf.saved_model.contains_saved_model, paths.values()))
    fingerprint = tf.saved_model.experimental.read_fingerprint(export)
    if getattr(served, "fingerprint", None) != fingerprint:
        served = tf.saved_model.load(export)
        served.fingerprint = fingerprint
    for name, path in paths.items():
        if name.endswith(".npz") and int(name[:-4]) > served.last_update():
            with tf.io.gfile.GFile(path, "rb") as file, np.load(file) as update:
                if update["parent"] == served.last_update():
                    served.update(**update)
    return served


def recall(model: Any, day: int) -> float:
    users, clicked = daily_stream.clicks(day, 2000)
    features = {"user": users, **daily_stream.item_features(day, np.arange(daily_stream.ON_OFFER))}
    (wanted,), _ = model.serve.concrete_functions[0].structured_input_signature
    scores = model.serve({name: tf.constant(features[name]) for name in wanted})
    return float((tf.math.top_k(scores, TOP).indices.numpy() == clicked[:, None]).any(1).mean())


def main(folder: str) -> None:
    first = current = None
    for day in map(int, sys.stdin):
        first, current = first or follow(folder), follow(folder, current)
        print(recall(current, day + 1), recall(first, day + 1), flush=True)


if __name__ == "__main__":
    sys.modules["tf_sparse_opt"] = None  # Any attempt to import it now fails.
    main(sys.argv[1])
