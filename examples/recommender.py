"""Matrix factorisation on MovieLens ratings: stock Keras AdamW beside two `idle_rows` modes.

All runs start from the same weights and see the same batches, so they differ only in what the
optimizer does, above all to the users and movies that a batch leaves out. With `--optimizers` it
compares stock Adam with the optimizers that the manual recommends.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from ratings_file import Ratings, RatingsError, describe, read_ratings

LABELS = {"keras": "Keras AdamW", "skip": 'idle_rows="skip"', "defer": 'idle_rows="defer"'}
OPTIMIZERS: dict[str, Callable[[], keras.optimizers.Optimizer]] = {
    "Keras Adam": keras.optimizers.Adam,
    "RowwiseAdagrad": lambda: tso.SplitOptimizer(tables=tso.RowwiseAdagrad(0.05), dense=tso.Adam()),
    "RowwiseAdam": tso.RowwiseAdam,
    "Adagrad": lambda: tso.Adagrad(0.05, initial_accumulator_value=1e-8),
    "Ftrl": lambda: tso.Ftrl(0.05, initial_accumulator_value=1e-8),
    "SGD": lambda: tso.SGD(0.1, momentum=0.9),
}
MOST_EPOCHS = 300
MIN_RATINGS = 100
CHECKPOINTS = 10


class Split(NamedTuple):
    """Pairs of a user's row and a movie's row, with their ratings."""

    pairs: np.ndarray
    ratings: np.ndarray


class Run(NamedTuple):
    steps: list[int]
    rmse: list[float]
    step_ms: float


def split(data: Ratings) -> tuple[Split, Split]:
    """Nine tenths to train on and one tenth held out, with ids numbered from 0."""
    rows = [np.unique(ids, return_inverse=True)[1] for ids in (data.users, data.movies)]
    pairs = np.column_stack(rows)
    order = np.random.default_rng(0).permutation(len(pairs))
    held_out, training = np.split(order, [len(order) // 10])
    return (
        Split(pairs[training], data.ratings[training]),
        Split(pairs[held_out], data.ratings[held_out]),
    )


def build_model(
    is_stock: bool, training: Split, held_out: Split, args: argparse.Namespace
) -> keras.Model:
    """rating = mean + user's bias + movie's bias + user . movie; column 0 holds the bias."""
    needed = 1 + np.maximum(training.pairs.max(axis=0), held_out.pairs.max(axis=0))
    sizes = [max(int(size), args.table_rows) for size in needed]
    mean, width = float(training.ratings.mean()), args.width
    embedding = keras.layers.Embedding if is_stock else tso.layers.Embedding
    pairs = keras.Input((2,), dtype="int64")
    user, movie = (
        embedding(size, 1 + width, keras.initializers.RandomNormal(stddev=0.05, seed=i))(
            pairs[:, i]
        )
        for i, size in enumerate(sizes)
    )
    match = keras.ops.sum(user[:, 1:] * movie[:, 1:], axis=1, keepdims=True)
    return keras.Model(pairs, mean + user[:, :1] + movie[:, :1] + match)


def build_optimizer(mode: str, args: argparse.Namespace) -> keras.optimizers.Optimizer:
    rate = keras.optimizers.schedules.CosineDecay(args.learning_rate, args.steps)
    if mode == "keras":
        return keras.optimizers.AdamW(rate, weight_decay=args.weight_decay)
    return tso.AdamW(rate, weight_decay=args.weight_decay, idle_rows=mode)


class Monitor(keras.callbacks.Callback):
    """Times each step, and measures the held-out RMSE at the start and at the steps given."""

    def __init__(self, held_out: Split, checkpoints: set[int]) -> None:
        super().__init__()
        self.held_out, self.checkpoints = held_out, checkpoints
        self.rmse: dict[int, float] = {}
        self.seconds: list[float] = []

    def measure(self, step: int) -> None:
        predicted = self.model.predict(self.held_out.pairs, batch_size=65_536, verbose=0)[:, 0]
        self.rmse[step] = float(np.sqrt(np.mean(np.square(predicted - self.held_out.ratings))))

    def on_train_begin(self, logs: Any = None) -> None:
        self.measure(0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.started = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for the step, which a GPU may still be running.
        self.seconds.append(time.perf_counter() - self.started)
        if batch + 1 in self.checkpoints:
            self.measure(batch + 1)


def train(mode: str, training: Split, held_out: Split, args: argparse.Namespace) -> Run:
    model = build_model(mode == "keras", training, held_out, args)
    model.compile(optimizer=build_optimizer(mode, args), loss="mse")

    def batch(step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        chosen = tf.random.stateless_uniform(
            [args.batch_size], [step, 0], 0, len(training.pairs), tf.int64
        )
        return tf.gather(training.pairs, chosen), tf.gather(training.ratings, chosen)

    checkpoints = {-(-args.steps * i // CHECKPOINTS) for i in range(1, CHECKPOINTS + 1)}
    monitor = Monitor(held_out, checkpoints)
    batches = tf.data.Dataset.range(args.steps).map(batch).prefetch(2)
    model.fit(batches, shuffle=False, callbacks=[monitor], verbose=0)
    step_ms = 1000 * float(np.median(monitor.seconds))
    return Run(list(monitor.rmse), list(monitor.rmse.values()), step_ms)


def compare_optimizers(training: Split, held_out: Split, args: argparse.Namespace) -> None:
    """Trains with each until the held-out loss has not fallen for three epochs."""
    print(f"{'Optimizer':<16}{'Best held-out RMSE':>20}{'Epoch':>8}")
    for name, make in OPTIMIZERS.items():
        model = build_model(name == "Keras Adam", training, held_out, args)
        model.compile(make(), "mse")
        batches = tf.data.Dataset.from_tensor_slices(tuple(training)).batch(args.batch_size)
        losses = model.fit(
            batches.cache(),
            epochs=MOST_EPOCHS,
            shuffle=False,
            validation_data=tf.data.Dataset.from_tensors(tuple(held_out)),
            callbacks=[keras.callbacks.EarlyStopping(patience=3)],
            verbose=0,
        ).history["val_loss"]
        print(f"{name:<16}{np.sqrt(min(losses)):>20.4f}{1 + np.argmin(losses):>8}", flush=True)


def print_table(runs: dict[str, Run]) -> None:
    def row(title: str, cells: Sequence[str]) -> None:
        print(f"{title:<22}" + "".join(f"{cell:>20}" for cell in cells))

    row("Held-out RMSE", [LABELS[mode] for mode in runs])
    for i, step in enumerate(next(iter(runs.values())).steps):
        row(f"  step {step}", [f"{run.rmse[i]:.4f}" for run in runs.values()])
    row("Median step time, ms", [f"{run.step_ms:.2f}" for run in runs.values()])


def plot(runs: dict[str, Run], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No plot, as matplotlib is not installed. `pip install matplotlib` adds it.")
        return
    figure = Figure(figsize=(11, 4), layout="constrained")
    curves, times = figure.subplots(1, 2, width_ratios=[3, 2])
    for (mode, run), style in zip(runs.items(), ["o-", "s-", ".--"], strict=True):
        (line,) = curves.plot(run.steps, run.rmse, style, label=LABELS[mode])
        times.bar_label(times.bar(mode, run.step_ms, color=line.get_color()), fmt="%.2f")
    curves.set(xlabel="Step", ylabel="Held-out RMSE")
    curves.legend()
    times.set(ylabel="Median step time, ms", ymargin=0.1)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot write the plot to {path}: {error}") from None
    print(f"Plot: {path}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("ratings", type=Path, help="a MovieLens u.data, ratings.dat or ratings.csv")
    add("--width", type=int, default=32, help="factors a row (default: %(default)s)")
    add("--steps", type=int, default=3000, help="training steps (default: %(default)s)")
    add("--batch-size", type=int, default=512, help="ratings a step (default: %(default)s)")
    add("--learning-rate", type=float, default=0.01, help="at the start (default: %(default)s)")
    add("--weight-decay", type=float, default=0.3, help="AdamW's (default: %(default)s)")
    add("--table-rows", type=int, default=0, help="pad both tables, to time a larger catalogue")
    add("--optimizers", action="store_true", help="compare optimizers, each at its own rate")
    add("--plot", type=Path, default=Path("out/recommender.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    minimums = {"width": 1, "steps": 1, "batch_size": 1, "table_rows": 0}
    for name, least in {**minimums, "learning_rate": 0, "weight_decay": 0}.items():
        if not least <= getattr(args, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        data = read_ratings(args.ratings)
    except RatingsError as error:
        raise SystemExit(str(error)) from None
    if len(data.ratings) < MIN_RATINGS:
        raise SystemExit(
            f"Training needs {MIN_RATINGS} ratings; {args.ratings} has {len(data.ratings)}."
        )
    print(f"{describe(data)}. One tenth is held out.")
    training, held_out = split(data)
    if args.optimizers:
        compare_optimizers(training, held_out, args)
        return
    runs = {}
    for mode, label in LABELS.items():
        print(f"Training with {label} ...", flush=True)
        runs[mode] = train(mode, training, held_out, args)
    print_table(runs)
    plot(runs, args.plot)


if __name__ == "__main__":
    main()
