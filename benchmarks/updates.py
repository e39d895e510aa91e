"""The optimizer's step alone: dense gradients, column gradients, loss scaling and each option.

Usage: python benchmarks/updates.py [dense] [columns] [loss_scaling] [options]
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from fit_steps import MEDIUM, OPTIONS, SIZES, against_size
from measuring import (
    IDS,
    WIDTH,
    Timer,
    digits,
    extra_memory,
    id_batches,
    interleave,
    print_table,
    spread,
    timer,
)

#: Our class, its arguments, and the Keras class to compare with where it has another name.
RULES: list[tuple[str, dict[str, Any], str]] = [
    ("SGD", {}, "SGD"),
    ("SGD", {"momentum": 0.9, "nesterov": True}, "SGD"),
    ("Adagrad", {}, "Adagrad"),
    ("RowwiseAdagrad", {}, "Adagrad"),
    ("RMSprop", {}, "RMSprop"),
    ("RMSprop", {"momentum": 0.9, "centered": True}, "RMSprop"),
    ("Adam", {}, "Adam"),
    ("AdamW", {"amsgrad": True}, "AdamW"),
    ("Ftrl", {}, "Ftrl"),
    ("NovoGrad", {}, "Adam"),
]


def stepper(optimizer: Any, shape: tuple[int, ...], constraint: Any = None) -> Callable[[Any], Any]:
    variable = keras.Variable(keras.initializers.Ones(), shape)
    variable.constraint = constraint
    optimizer.build([variable])
    return tf.function(lambda gradient: optimizer.apply([gradient], [variable]))


def time_and_memory(steps: dict[str, tuple[Any, Any]], size: int) -> dict[str, tuple[Any, float]]:
    """For each (step, gradient): its times, and its peak extra memory as a share of `size`."""
    times = interleave({name: timer(step, [g]) for name, (step, g) in steps.items()}, rounds=3)
    return {
        name: (times[name], extra_memory(lambda step=step, g=g: step(g)) / size)
        for name, (step, g) in steps.items()
    }


def dense() -> None:
    shape, size = (2**19, WIDTH), 2**27
    gradient = tf.random.normal(shape)

    def rows() -> Iterator[list[str]]:
        for name, arguments, stock in RULES:
            kinds = {"ours": getattr(tso, name), "stock": getattr(keras.optimizers, stock)}
            steps = {
                key: (stepper(kind(**arguments), shape), gradient) for key, kind in kinds.items()
            }
            (ours, copies), (theirs, their_copies) = time_and_memory(steps, size).values()
            label = ", ".join([name, *arguments]) + (f" (Keras: {stock})" * (stock != name))
            ratio = digits(np.median(theirs) / np.median(ours), 2)
            yield [
                label,
                spread(ours),
                spread(theirs),
                ratio,
                f"{copies:.3f}",
                f"{their_copies:.1f}",
            ]

    header = [
        "",
        "Fused, ms",
        "Keras, ms",
        "Speed-up",
        "Extra copies, fused",
        "Extra copies, Keras",
    ]
    print_table("A dense step on a 128 MB variable", header, rows())


def columns() -> None:
    shape = (512, 1_000_000)
    ids = np.random.default_rng(0).permutation(shape[1])[: shape[1] // 10]
    slices = tso.ColumnSlices(tf.random.normal((shape[0], len(ids))), ids)

    def results() -> Iterator[tuple[str, tuple[Any, float]]]:
        # One after another: together they would not fit in 24 GB.
        for mode in ("skip", "update"):
            step = stepper(tso.SGD(momentum=0.9, idle_rows=mode), shape)
            yield from time_and_memory({f'`"{mode}"`': (step, slices)}, 4 * np.prod(shape)).items()
            del step
            gc.collect()
        step = stepper(keras.optimizers.SGD(momentum=0.9), shape)
        stock = {"Keras, dense gradient": (step, tf.fill(shape, 0.5))}
        yield from time_and_memory(stock, 4 * np.prod(shape)).items()

    measured = dict(results())
    slowest = np.median(measured["Keras, dense gradient"][0])
    print_table(
        "Momentum on [512, 1,000,000] with 10% of the columns",
        ["", "ms", "Speed-up", "Extra memory, % of the matrix"],
        [
            (k, spread(t), digits(slowest / np.median(t), 2), f"{100 * m:.2f}")
            for k, (t, m) in measured.items()
        ],
    )


def sparse_timer(
    optimizer: Any, rows: int, constraint: Any = None, cycle: int = 1, count: int = IDS
) -> Timer:
    values = tf.random.normal((count, WIDTH))
    batches = [
        tf.IndexedSlices(values, tf.constant(ids))
        for ids in id_batches("uniform", rows, count, 16 * IDS // count)
    ]
    step = stepper(optimizer, (rows, WIDTH), constraint)
    groups = [batches[i : i + cycle] for i in range(0, len(batches), cycle)]
    run = timer(lambda group: [step(gradient) for gradient in group], groups)
    return lambda: [ms / cycle for ms in run()]


def loss_scaling() -> None:
    def rows() -> Iterator[list[str]]:
        for name in ("SGD", "Adagrad", "Adam", "NovoGrad"):
            kind = getattr(tso, name)
            optimizers = kind(idle_rows="skip"), tso.LossScaleOptimizer(kind(idle_rows="skip"))
            timers = {i: sparse_timer(optimizer, MEDIUM) for i, optimizer in enumerate(optimizers)}
            plain, scaled = interleave(timers, rounds=20).values()
            yield [
                name,
                spread(plain),
                spread(scaled),
                f"{np.median(scaled) / np.median(plain) - 1:.0%}",
            ]

    header = ["", "Plain, ms", "Loss-scaled, ms", "Added"]
    print_table("A fused update of 1,000,000 rows, with and without loss scaling", header, rows())


def options() -> None:
    def make(rows: int, constraint: Any = None, **arguments: Any) -> Timer:
        return sparse_timer(
            tso.Adam(idle_rows="skip", **arguments), rows, constraint, cycle=4, count=1024
        )

    rows = ([name, *against_size(lambda n, o=o: make(n, **o))] for name, o in OPTIONS.items())
    print_table("An update of Adam by 1,024 ids, with each option", ["Option", *SIZES], rows)


if __name__ == "__main__":
    tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))
    sections = {f.__name__: f for f in (dense, columns, loss_scaling, options)}
    if not set(sys.argv[1:]) <= set(sections):
        sys.exit(__doc__)
    for section in sys.argv[1:] or sections:
        sections[section]()
        gc.collect()
