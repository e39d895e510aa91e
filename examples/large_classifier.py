"""Trains an ArcFace classifier of a million classes with `PartialFC`, on made-up data.

Run it with `python examples/large_classifier.py`; `--help` lists the sizes.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

import tf_sparse_opt as tso

WIDTH = 64


def make_data(classes: int, seen: int, copies: int, seed: int) -> tuple[Any, Any]:
    """Noisy copies of one fixed pattern for each of `seen` classes, spread over all classes."""
    patterns = np.random.default_rng(0).normal(size=(seen, WIDTH))
    which = np.tile(np.arange(seen), copies)
    noise = np.random.default_rng(seed).normal(scale=0.3, size=(len(which), WIDTH))
    return (patterns[which] + noise).astype("float32"), which * (classes // seen)


def make_models(classes: int, sample_rate: float) -> tuple[keras.Model, keras.Model]:
    """One model that trains and one that predicts. They share their weights."""
    inputs, labels = keras.Input((WIDTH,)), keras.Input((), dtype="int64")
    features = keras.layers.Dense(WIDTH)(inputs)
    head = tso.layers.PartialFC(classes, sample_rate, logits="arcface", scale=32)
    trainer = keras.Model([inputs, labels], head(features, labels))
    return trainer, keras.Model(inputs, head.top_k(features, 5))


def main(argv: Sequence[str] | None = None) -> float:
    """Returns the accuracy on fresh examples."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--seen", type=int, default=512, help="classes that have examples")
    parser.add_argument("--sample-rate", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args(argv)
    if not 0 < args.seen <= args.classes:
        parser.error("--seen must be from 1 to --classes")

    keras.utils.set_random_seed(0)
    trainer, predictor = make_models(args.classes, args.sample_rate)
    trainer.compile(optimizer=tso.SGD(0.05, momentum=0.9, idle_rows="skip"))
    x, labels = make_data(args.classes, args.seen, copies=8, seed=1)
    trainer.fit([x, labels], batch_size=128, epochs=args.epochs, verbose=2)

    x, labels = make_data(args.classes, args.seen, copies=1, seed=2)
    _, best = predictor.predict(x, batch_size=128, verbose=0)
    accuracy = float(np.mean(best[:, 0] == labels))
    print(f"Accuracy among {args.classes:,} classes: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
