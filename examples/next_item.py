"""Predict each user's next item with a tied table: stock Keras beside this package.

Both models look the last few items up in a table, and score every item by its row of that table.
The stock one trains on the full softmax, and ours on a sample of the items.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np

import tf_sparse_opt as tso
from ratings_file import RatingsError, read_ratings

HISTORY, TOP, MOST_HELD_OUT = 3, 10, 2048


class Examples(NamedTuple):
    """Items are numbered from 1 by falling popularity. 0 pads a short history."""

    histories: np.ndarray
    labels: np.ndarray


def made_up(items: int, users: int = 20_000, length: int = 10) -> tuple[np.ndarray, np.ndarray]:
    """Each event's user and item. Items follow Zipf's law, and each tends to lead to one other."""
    rng = np.random.default_rng(0)
    follower = rng.integers(1, items, items)
    events = (items ** rng.random((users, length))).astype(int)
    for step in range(1, length):
        follows = rng.random(users) < 0.5
        events[follows, step] = follower[events[follows, step - 1]]
    return np.arange(users).repeat(length), events.ravel()


def split(users: np.ndarray, items: np.ndarray) -> tuple[Examples, Examples]:
    """For events in the order of time: those to train on, and each user's last one."""
    _, items, counts = np.unique(items, return_inverse=True, return_counts=True)
    ranks = 1 + np.argsort(np.argsort(-counts, kind="stable"))
    order = np.argsort(users, kind="stable")
    users, items = users[order], ranks[items[order]]
    earlier = np.arange(len(items))[:, None] - np.arange(HISTORY, 0, -1)
    known = (earlier >= 0) & (users[earlier.clip(0)] == users[:, None])
    histories, is_last = items[earlier.clip(0)] * known, np.append(users[1:] != users[:-1], True)
    training, held_out = (known[:, -1] & part for part in (~is_last, is_last))
    return (
        Examples(histories[training], items[training]),
        Examples(histories[held_out][:MOST_HELD_OUT], items[held_out][:MOST_HELD_OUT]),
    )


class FullSoftmax(keras.layers.Layer):
    """The usual tied output layer, with the interface of `SampledSoftmax`."""

    def __init__(self, table: keras.layers.Embedding) -> None:
        super().__init__()
        self.table = table

    def logits(self, features: keras.KerasTensor) -> keras.KerasTensor:
        return keras.ops.matmul(features, keras.ops.transpose(self.table.embeddings))

    def call(self, features: keras.KerasTensor, labels: keras.KerasTensor) -> keras.KerasTensor:
        losses = keras.ops.sparse_categorical_crossentropy(labels, self.logits(features), True)
        self.add_loss(keras.ops.mean(losses))
        return losses

    def top_k(self, features: keras.KerasTensor, k: int) -> tuple[keras.KerasTensor, ...]:
        return keras.ops.top_k(self.logits(features), k)


def train(
    stock: bool, rows: int, training: Examples, held_out: Examples, args: argparse.Namespace
) -> tuple[float, float]:
    """The recall, and the median milliseconds of a step."""
    keras.utils.set_random_seed(0)
    package = keras if stock else tso
    table = package.layers.Embedding(rows, args.width)
    head = (
        FullSoftmax(table)
        if stock
        else tso.layers.SampledSoftmax(table, args.sampled, "log_uniform")
    )
    histories, labels = keras.Input((HISTORY,), dtype="int64"), keras.Input((), dtype="int64")
    features = keras.layers.Dense(args.width)(keras.layers.Flatten()(table(histories)))
    model = keras.Model([histories, labels], head(features, labels))
    model.compile(package.optimizers.Adam(args.learning_rate))

    rng, seconds = np.random.default_rng(0), []
    for step in range(1, args.steps + 1):
        batch, start = rng.integers(len(training.labels), size=args.batch_size), time.perf_counter()
        loss = model.train_on_batch([training.histories[batch], training.labels[batch]])
        seconds.append(time.perf_counter() - start)
        if step % max(args.steps // 5, 1) == 0:
            print(f"  step {step:>6}/{args.steps}  mean training loss {loss:.3f}", flush=True)
    if not np.isfinite(loss):
        raise SystemExit("Training diverged. Lower --learning-rate.")
    encoder, starts = keras.Model(histories, features), range(0, len(held_out.labels), 256)
    best = [head.top_k(encoder(held_out.histories[i : i + 256]), TOP)[1] for i in starts]
    return recall(np.concatenate(best), held_out), 1000 * float(np.median(seconds))


def recall(best: np.ndarray, held_out: Examples) -> float:
    return float((best == held_out.labels[:, None]).any(axis=1).mean())


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, nargs="?", help="MovieLens ratings with times (default: made-up data)")
    add("--items", type=int, default=50_000, help="of the made-up data (default: %(default)s)")
    add("--width", type=int, default=32, help="length of a row (default: %(default)s)")
    add("--sampled", type=int, default=512, help="items drawn a step (default: %(default)s)")
    add("--steps", type=int, default=300, help="training steps (default: %(default)s)")
    add("--batch-size", type=int, default=256, help="examples a step (default: %(default)s)")
    add("--learning-rate", type=float, default=0.01, help="of Adam (default: %(default)s)")
    args = parser.parse_args(argv)
    minimums = {"items": TOP, "width": 1, "sampled": 1, "steps": 1, "batch_size": 1}
    for name, least in {**minimums, "learning_rate": 0}.items():
        if not least <= getattr(args, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        users, items = (
            read_ratings(args.file, by_time=True)[:2] if args.file else made_up(args.items)
        )
    except RatingsError as error:
        raise SystemExit(str(error)) from None
    training, held_out = split(users, items)
    rows = 1 + (len(np.unique(items)) if args.file else args.items)
    if not len(training.labels) or rows <= TOP:
        raise SystemExit(f"{args.file} needs {TOP} movies, and a user with three ratings.")
    print(
        f"{rows - 1:,} items, {len(training.labels):,} examples, {len(held_out.labels):,} held out"
    )

    results = {}
    for name, stock in (("Stock Keras", True), ("tf_sparse_opt", False)):
        print(name, flush=True)
        results[name] = train(stock, rows, training, held_out, args)
    print(f"\n{'':<16}{f'recall@{TOP}':>10}{'step, ms':>10}")
    print(f"{'Most popular':<16}{recall(np.arange(1, TOP + 1), held_out):>10.3f}")
    for name, (found, milliseconds) in results.items():
        print(f"{name:<16}{found:>10.3f}{milliseconds:>10.1f}")


if __name__ == "__main__":
    main()
