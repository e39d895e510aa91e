"""A workload's model and dataset in Keras, for each contestant and variant."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from gpu.lineup import PORTABLE, STOCK, Job
from gpu.workloads import HIDDEN, RATE, Model


def optimizer_for(job: Job, rule: str, **ours: Any) -> Any:
    """Stock Keras gets none of the keywords."""
    if job.contestant == STOCK:
        return getattr(keras.optimizers, rule)(RATE)
    return getattr(tso, rule)(RATE, fused=False if job.contestant == PORTABLE else None, **ours)


def compiled_model(job: Job, workload: Model) -> keras.Model:
    """In `mixed_float16`, but for stock Keras on two devices, whose loss scaling is not safe."""
    is_stock, optimizer = job.contestant == STOCK, optimizer_for(job, workload.rule)
    mixed = not (is_stock and "two_devices" in job.variants)
    keras.mixed_precision.set_global_policy("mixed_float16" if mixed else "float32")
    try:
        model = _model(job, workload)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    model.compile(
        optimizer if is_stock else tso.LossScaleOptimizer(optimizer),  # Keras wraps its own.
        keras.losses.BinaryCrossentropy(from_logits=True),
        jit_compile=False if "no_xla" in job.variants else "auto",
        steps_per_execution=8 if "8_steps" in job.variants else 1,
    )
    return model


def dataset_for(job: Job, workload: Model) -> tf.data.Dataset:
    """The workload's batches, ready in the host's memory."""
    ids, labels = workload.data()
    inputs = ids.swapaxes(1, 2) if "packed" in job.variants else tuple(ids.swapaxes(0, 1))
    options = tf.data.Options()
    options.autotune.enabled = False  # The end of a `fit` would wait for the tuner's thread.
    with tf.device("CPU:0"):
        batches = tf.data.Dataset.from_tensor_slices((inputs, labels)).cache()
        return batches.repeat().prefetch(4).with_options(options)


def _model(job: Job, workload: Model) -> keras.Model:
    inputs, bags = _bags(job, workload)
    x = keras.layers.Flatten()(
        keras.layers.Dot(axes=2)([bags, bags]) if len(workload.sizes) > 1 else bags
    )
    for units in HIDDEN:
        x = keras.layers.Dense(units, "relu")(x)
    return keras.Model(inputs, keras.layers.Dense(1, dtype="float32")(x))


def _bags(job: Job, workload: Model) -> tuple[Any, Any]:
    """The model's inputs, and the sums of its bags, as [bags, tables, width]."""
    sizes, shape = workload.sizes, (workload.length,)
    if "packed" in job.variants:
        inputs = ids = keras.Input((len(sizes), *shape), dtype="int64")
    else:
        inputs = tuple(keras.Input(shape, dtype="int64") for _ in sizes)
        if "stacked" not in job.variants:
            sums = [_sum(job, n, workload.width, x) for n, x in zip(sizes, inputs, strict=True)]
            return inputs, keras.ops.stack(sums, 1)
        ids = keras.ops.stack(inputs, 1)
    first_rows = np.cumsum(sizes) - sizes
    return inputs, _sum(job, sum(sizes), workload.width, ids + first_rows[:, None])


def _sum(job: Job, rows: int, width: int, ids: Any) -> Any:
    if job.contestant == STOCK:
        return keras.ops.sum(keras.layers.Embedding(rows, width)(ids), axis=-2)
    layer = tso.layers.KeyedEmbeddingBag if "keyed" in job.variants else tso.layers.EmbeddingBag
    placement = next((v for v in job.variants if v in ("host", "sharded")), "replicated")
    return layer(rows, width, combiner="sum", placement=placement)(ids)
