"""Whole `fit` steps: against table size, against stock Keras, and with every option.

Usage: python benchmarks/fit_steps.py [table_size] [options] [mixed] [defer] [online] [dlrm]
    [convert] [xla]
"""

from __future__ import annotations

import contextlib
import gc
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from measuring import IDS, WIDTH, Timer, digits, id_batches, interleave, print_table, spread, timer

SMALL, MEDIUM, LARGE = 10_000, 1_000_000, 2_000_000
INITIAL = keras.initializers.Constant(0.01)
LAZY = {"idle_rows": "skip"}

OPTIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "`weight_decay`": {"weight_decay": 0.01},
    "`l2`": {"l2": 0.01},
    "`clipvalue`": {"clipvalue": 0.01},
    "`clipnorm`": {"clipnorm": 0.01},
    "`global_clipnorm`": {"global_clipnorm": 0.01},
    "`loss_scale_factor`": {"loss_scale_factor": 8.0},
    "`gradient_accumulation_steps=4`": {"gradient_accumulation_steps": 4},
    "`use_ema`": {"use_ema": True},
    "`ema_overwrite_frequency=4`": {"use_ema": True, "ema_overwrite_frequency": 4},
    "row constraint": {"constraint": keras.constraints.MaxNorm(1.0, axis=1)},
    "schedule": {"learning_rate": keras.optimizers.schedules.CosineDecay(1e-3, 1000)},
}


class Stopwatch(keras.callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.marks: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.marks.append(time.perf_counter())


def fit_timer(model: keras.Model, ids: np.ndarray, cycle: int = 1) -> Timer:
    """Times from the start of one step of `fit` to the start of the next, less the first.

    `ids` holds one batch for each step. Options that act every few steps are averaged over 4.
    """
    targets = np.random.default_rng(0).random((*ids.shape[:2], 1), np.float32)
    data = tf.data.Dataset.from_tensor_slices((ids, targets)).cache()
    stopwatch = Stopwatch()

    def run() -> list[float]:
        model.fit(data, verbose=0, shuffle=False, callbacks=[stopwatch])
        return list(1e3 * np.diff(stopwatch.marks[1:]).reshape(-1, cycle).mean(axis=1))

    return run


def pooled_model(
    rows: int, optimizer: Any, layer: Any = tso.layers.Embedding, constraint: Any = None
) -> keras.Model:
    """16 ids for each example: look up, average, and one dense layer."""
    table = layer(rows, WIDTH, embeddings_initializer=INITIAL, embeddings_constraint=constraint)
    layers = [table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1, dtype="float32")]
    model = keras.Sequential([keras.Input((16,), dtype="int64"), *layers])
    model.compile(optimizer, "mse")
    return model


def one_table(
    rows: int,
    optimizer: Any,
    layer: Any = tso.layers.Embedding,
    constraint: Any = None,
    **timing: int,
) -> Timer:
    """Steps of 1,024 examples with uniform ids."""
    model = pooled_model(rows, optimizer, layer, constraint)
    ids = id_batches("uniform", rows, IDS, 2 + timing.pop("steps", 32))
    return fit_timer(model, ids.reshape(len(ids), -1, 16), **timing)


def against_size(make: Callable[[int], Timer], large: int = LARGE) -> list[str]:
    times = interleave({rows: make(rows) for rows in (SMALL, large)}, rounds=6)
    gc.collect()
    return [
        *map(spread, times.values()),
        f"{np.median(times[large]) / np.median(times[SMALL]):.2f}",
    ]


SIZES = ["10,000 rows, ms", "2,000,000 rows, ms", "Ratio"]


def relative(title: str, timers: dict[str, Timer]) -> None:
    times = interleave(timers, rounds=6)
    first = np.median(next(iter(times.values())))
    rows = [(name, spread(t), digits(np.median(t) / first)) for name, t in times.items()]
    print_table(title, ["", "ms", "Relative"], rows)


def table_size() -> None:
    rows = (
        [name, *against_size(lambda rows, name=name: one_table(rows, getattr(tso, name)(**LAZY)))]
        for name in ("NovoGrad", "Adam")
    )
    print_table("A fit step against the size of the table", ["", *SIZES], rows)
    stock = one_table(MEDIUM, keras.optimizers.Adam(), keras.layers.Embedding, steps=3)
    ours = {name: one_table(MEDIUM, getattr(tso, name)(**LAZY)) for name in ("NovoGrad", "Adam")}
    relative("A fit step on 1,000,000 rows", {**ours, "Stock Embedding and Adam": stock})


def options() -> None:
    def make(rows: int, constraint: Any = None, **arguments: Any) -> Timer:
        return one_table(rows, tso.Adam(**LAZY, **arguments), constraint=constraint, cycle=4)

    rows = ([name, *against_size(lambda n, o=o: make(n, **o))] for name, o in OPTIONS.items())
    print_table("A fit step of Adam with each option", ["Option", *SIZES], rows)


def mixed() -> None:
    def rows() -> Iterator[list[str]]:
        mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        for name, strategy in {
            "One device": tf.distribute.get_strategy(),
            "Mirrored": mirrored,
        }.items():

            def make(rows: int, strategy: tf.distribute.Strategy = strategy) -> Timer:
                with strategy.scope():
                    return one_table(
                        rows, tso.LossScaleOptimizer(tso.Adam(**LAZY), initial_scale=256.0)
                    )

            yield [name, *against_size(make)]

    keras.mixed_precision.set_global_policy("mixed_float16")
    print_table("A mixed_float16 fit step of Adam", ["", *SIZES], rows())
    keras.mixed_precision.set_global_policy("float32")


def defer() -> None:
    timers = {
        f'`"{mode}"`': one_table(MEDIUM, tso.AdamW(idle_rows=mode), steps=128)
        for mode in ("defer", "skip")
    }
    timers['`"update"`'] = one_table(MEDIUM, tso.AdamW(idle_rows="update"), steps=6)
    timers["Stock Embedding and AdamW"] = one_table(
        MEDIUM, keras.optimizers.AdamW(), keras.layers.Embedding, steps=3
    )
    relative("A fit step of AdamW on 1,000,000 rows, by idle_rows", timers)


def xla() -> None:
    """One id for each of 4,096 examples."""

    def make(rows: int, arguments: dict[str, Any]) -> Timer:
        table = tso.layers.Embedding(rows, WIDTH, INITIAL)
        model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
        model.compile(tso.AdamW(**arguments), "mse", jit_compile=True)
        return fit_timer(model, id_batches("uniform", rows, 4096, 66), cycle=4)

    cases = {f'`"{mode}"`': {"idle_rows": mode} for mode in ("skip", "defer")}
    cases["`gradient_accumulation_steps=4`"] = {"gradient_accumulation_steps": 4, **LAZY}
    rows = ([name, *against_size(lambda n, a=a: make(n, a), MEDIUM)] for name, a in cases.items())
    print_table(
        "A fit step of AdamW under XLA", ["", SIZES[0], "1,000,000 rows, ms", "Ratio"], rows
    )


def online() -> None:
    """Each step of training follows a prediction, and the prediction is traced first."""
    ids = id_batches("uniform", MEDIUM, IDS).reshape(-1, IDS // 16, 16)
    targets = np.zeros((IDS // 16, 1), np.float32)

    def make(mode: str) -> Timer:
        model = pooled_model(MEDIUM, tso.AdamW(idle_rows=mode))

        def step(batch: np.ndarray) -> float:
            model.predict_on_batch(batch)
            start = time.perf_counter()
            model.train_on_batch(batch, targets)
            return time.perf_counter() - start

        return timer(step, ids)

    timers = {f'`"{mode}"`': make(mode) for mode in ("skip", "defer")}
    relative("`train_on_batch` of AdamW after `predict_on_batch`, on 1,000,000 rows", timers)


def dlrm() -> None:
    """26 tables of 1,000 to 1,000,000 rows and width 32, pairwise products, and a small network."""
    sizes, batch = np.geomspace(1e3, 1e6, 26).astype(int), 2048
    ids = np.stack([id_batches("zipf", rows, batch, 18) for rows in sizes], axis=-1)

    def make(optimizer: Any, layer: Any, steps: int = 16, **compiled: Any) -> Timer:
        inputs = keras.Input((26,), dtype="int64")
        vectors = keras.ops.stack(
            [
                layer(int(n), 32, embeddings_initializer=INITIAL)(inputs[:, i])
                for i, n in enumerate(sizes)
            ],
            axis=1,
        )
        x = keras.layers.Flatten()(keras.layers.Dot(axes=2)([vectors, vectors]))
        for units in (128, 64):
            x = keras.layers.Dense(units, "relu")(x)
        model = keras.Model(inputs, keras.layers.Dense(1)(x))
        model.compile(optimizer, "mse", **compiled)
        return fit_timer(model, ids[: 2 + steps])

    timers = {
        "Fused": make(tso.Adagrad(), tso.layers.Embedding),
        "Portable": make(tso.Adagrad(fused=False), tso.layers.Embedding),
        "Stock Keras": make(keras.optimizers.Adagrad(), keras.layers.Embedding, steps=3),
    }
    relative("A fit step of Adagrad on a DLRM-like model with 26 tables", timers)


class TwoTowers(keras.Model):
    """The score of a pair is the dot product of what the two towers give."""

    def __init__(self, users: Any, items: Any) -> None:
        super().__init__()
        self.users, self.items = users, items

    def call(self, ids: Any) -> Any:
        return keras.ops.sum(self.users(ids[:, 1:]) * self.items(ids[:, :1]), 1, keepdims=True)


def convert() -> None:
    """Two towers of 1,000,000 x 64: a bag of 8 ids for the user, and one id for the item."""
    import keras_rs

    ids = id_batches("zipf", MEDIUM, 4096 * 9, 34).reshape(-1, 4096, 9)

    def make(layer: Any, optimizer: Any, converts: bool = False, steps: int = 32) -> Timer:
        model = TwoTowers(*(layer(MEDIUM, WIDTH, INITIAL, combiner="mean") for _ in range(2)))
        model(ids[0])
        model.compile(optimizer, "mse")
        with contextlib.redirect_stdout(None):
            return fit_timer(tso.convert(model) if converts else model, ids[: 2 + steps])

    timers = {
        "KerasRS and `convert`": make(keras_rs.layers.EmbedReduce, "adam", converts=True),
        '`EmbeddingBag` and `"defer"`': make(tso.layers.EmbeddingBag, tso.Adam(idle_rows="defer")),
        "KerasRS": make(keras_rs.layers.EmbedReduce, "adam", steps=2),
    }
    relative("A fit step of Adam on a two-tower model", timers)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_visible_devices([cpu])
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    sections = {
        f.__name__: f for f in (table_size, options, mixed, defer, online, dlrm, convert, xla)
    }
    if not set(sys.argv[1:]) <= set(sections):
        sys.exit(__doc__)
    for section in sys.argv[1:] or sections:
        sections[section]()
        gc.collect()
