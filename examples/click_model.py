"""Train a click model like DLRM on made-up data, in mixed precision, and export it.

An example has 13 numbers and 26 bags of ids. Each bag is pooled from a table of its own. The dot
products of the pooled rows, and the rows themselves, go through dense layers to one logit.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso

NUMBERS = 13
TABLES = 26
SMALLEST_TABLE = 4
BAG_LENGTHS = (1, 3, 1, 8, 1, 2, 20)
#: Bags of this many ids or more vary in length, and are padded with id 0.
PADDED_FROM = 4
HIDDEN = 16
HELD_OUT = 8192

Features = dict[str, np.ndarray]
Batch = tuple[Features, np.ndarray]


class Field(NamedTuple):
    """One input of ids, and its table."""

    name: str
    rows: int
    length: int

    @property
    def padded(self) -> bool:
        return self.length >= PADDED_FROM


def make_fields(count: int, largest: int) -> list[Field]:
    """Tables whose sizes fall geometrically from `largest`."""
    sizes = np.geomspace(largest, SMALLEST_TABLE, count).round().astype(int).tolist()
    return [
        Field(f"ids_{i:02}", rows, BAG_LENGTHS[i % len(BAG_LENGTHS)])
        for i, rows in enumerate(sizes)
    ]


class Teacher:
    """Makes up examples, and draws their clicks from a hidden effect of each id and number."""

    def __init__(self, fields: Sequence[Field], rng: np.random.Generator) -> None:
        self.fields, self.rng = fields, rng
        self.slopes = rng.normal(scale=0.15, size=NUMBERS)
        self.effects = [rng.standard_normal(field.rows, np.float32) for field in fields]

    def bags(self, field: Field, size: int) -> np.ndarray:
        """Ids from 1 up by Zipf's law: id `k` is drawn about in proportion to `1 / k`."""
        ids = (field.rows ** self.rng.random((size, field.length))).astype(np.int32)
        if field.padded:
            ids[np.arange(field.length) >= self.rng.integers(field.length + 1, size=(size, 1))] = 0
        return ids

    def draw(self, size: int) -> tuple[Features, np.ndarray, np.ndarray]:
        """Features, clicks, and the true logit of each click."""
        features = {"numbers": self.rng.standard_normal((size, NUMBERS), np.float32)}
        pooled = []
        for field, effects in zip(self.fields, self.effects, strict=True):
            ids = features[field.name] = self.bags(field, size)
            present = ids > 0
            pooled.append((effects[ids] * present).sum(1) / np.maximum(present.sum(1), 1))
        alone = np.sum(pooled, axis=0)
        in_pairs = np.sum(np.multiply(pooled[1:], pooled[:-1]), axis=0)
        logits = features["numbers"] @ self.slopes + (2 * alone + in_pairs) / len(pooled) ** 0.5 - 1
        clicks = self.rng.logistic(size=size) < logits
        return features, clicks[:, None].astype(np.float32), logits

    def batches(self, size: int) -> Iterator[Batch]:
        while True:
            yield self.draw(size)[:2]


class Interactions(keras.layers.Layer):
    """The vectors side by side, and then the dot product of each pair of them."""

    def call(self, vectors: list[tf.Tensor]) -> tf.Tensor:
        count = len(vectors)
        stacked = tf.stack(vectors, axis=1)
        products = tf.reshape(tf.matmul(stacked, stacked, transpose_b=True), [-1, count * count])
        pairs = tf.gather(products, np.flatnonzero(np.tri(count, k=-1)), axis=1)
        return tf.concat([*vectors, pairs], axis=1)


def make_model(fields: Sequence[Field], width: int) -> keras.Model:
    """Maps a dict of features to logits. Every weight is float32 under this policy."""
    mixed = "mixed_float16"
    inputs = {"numbers": keras.Input((NUMBERS,), name="numbers")}
    bottom = keras.layers.Dense(HIDDEN, "relu", dtype=mixed)(inputs["numbers"])
    vectors = [keras.layers.Dense(width, dtype=mixed)(bottom)]
    for field in fields:
        inputs[field.name] = keras.Input((field.length,), dtype="int32", name=field.name)
        table = tso.layers.EmbeddingBag(
            field.rows, width, mask_zero=field.padded, dtype=mixed, name=f"table_{field.name}"
        )
        vectors.append(table(inputs[field.name]))
    # A CPU is slow at batched products in float16, and the loss needs float32 logits.
    top = keras.layers.Dense(HIDDEN, "relu", dtype=mixed)(Interactions(dtype="float32")(vectors))
    return keras.Model(inputs, keras.layers.Dense(1, dtype="float32")(top))


def auc(clicks: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a click scores above an example without one. A tie counts half."""
    clicked, scores = clicks.ravel() > 0, scores.ravel()
    others = np.sort(scores[~clicked])
    below = [np.searchsorted(others, scores[clicked], side) for side in ("left", "right")]
    return float(np.mean(below) / len(others))


class Progress(keras.callbacks.Callback):
    """Times each step, and prints a line ten times in a run."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.started = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = float(logs["loss"])
        self.seconds.append(time.perf_counter() - self.started)
        if (batch + 1) % max(self.steps // 10, 1) == 0:
            print(f"  step {batch + 1:>6}/{self.steps}  mean training loss {loss:.3f}", flush=True)


def export_and_check(
    model: keras.Model, features: Features, logits: np.ndarray, folder: Path
) -> None:
    """Writes a SavedModel whose `serve` maps features to logits, and compares it with `logits`."""
    signature = {
        name: tf.TensorSpec([None, values.shape[1]], values.dtype, name)
        for name, values in features.items()
    }
    archive = keras.export.ExportArchive()
    for layer in model.layers:
        if layer.weights:
            archive.track(layer)
    archive.add_endpoint("serve", lambda features: model(features), input_signature=[signature])
    archive.write_out(str(folder), verbose=False)
    loaded = tf.saved_model.load(str(folder))
    np.testing.assert_allclose(loaded.serve(features), logits, rtol=2e-3, atol=2e-3)
    print(f"Exported {folder}; loaded again, it gives the same {len(logits):,} logits.")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tables", type=int, default=TABLES, help="pooled tables (default: %(default)s)")
    add("--rows", type=int, default=1_000_000, help="of the largest table (default: %(default)s)")
    add("--width", type=int, default=8, help="length of a row (default: %(default)s)")
    add("--steps", type=int, default=300, help="training steps (default: %(default)s)")
    add("--batch-size", type=int, default=256, help="examples a step (default: %(default)s)")
    add("--table-rate", type=float, default=0.05, help="the tables' rate (default: %(default)s)")
    add("--dense-rate", type=float, default=0.003, help="the others' rate (default: %(default)s)")
    add("--out", type=Path, default=Path("out/click_model"), help="default: %(default)s")
    args = parser.parse_args(argv)
    minimums = {"tables": 1, "rows": SMALLEST_TABLE, "width": 1, "steps": 1, "batch_size": 1}
    for name, least in {**minimums, "table_rate": 0, "dense_rate": 0}.items():
        if not least <= getattr(args, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if args.rows >= 2**31:
        parser.error("--rows must be below 2**31, since the ids are int32")
    return args


def main(argv: Sequence[str] | None = None) -> keras.Model:
    """Returns the trained model."""
    args = parse_arguments(argv)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"Cannot write to {args.out}: {error.strerror}.") from None
    fields = make_fields(args.tables, args.rows)
    print(
        f"Tables: {len(fields)}, with {sum(field.rows for field in fields):,} rows of {args.width} "
        f"in all. Ids in an example: up to {sum(field.length for field in fields)}.",
        flush=True,
    )

    keras.utils.set_random_seed(0)
    teacher = Teacher(fields, np.random.default_rng(0))
    test_x, test_y, truth = teacher.draw(HELD_OUT)

    model = make_model(fields, args.width)
    tables = tso.RowwiseAdagrad(args.table_rate)
    optimizer = tso.LossScaleOptimizer(
        tso.SplitOptimizer(tables=tables, dense=tso.Adam(args.dense_rate))
    )
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))

    print(f"Held-out AUC before: {auc(test_y, model.predict_on_batch(test_x)):.3f}", flush=True)
    progress = Progress(args.steps)
    model.fit(
        teacher.batches(args.batch_size),
        steps_per_epoch=args.steps,
        shuffle=False,
        callbacks=[progress],
        verbose=0,
    )
    logits = model.predict_on_batch(test_x)
    if not np.isfinite(logits).all():
        raise SystemExit("Training diverged. Lower --table-rate or --dense-rate.")
    after, best = auc(test_y, logits), auc(test_y, truth)
    print(f"Held-out AUC after: {after:.3f} (the true logits give {best:.3f})")
    print(f"Step time: {1000 * np.median(progress.seconds):.1f} ms (median)")
    print(f"Steps skipped for overflow: {int(optimizer.skipped_steps)}", flush=True)
    export_and_check(model, test_x, logits, args.out)
    return model


if __name__ == "__main__":
    main()
