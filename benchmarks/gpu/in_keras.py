"""Measures both of this package's paths, and stock Keras."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from gpu import figures, keras_models
from gpu.figures import Figures
from gpu.lineup import DEFAULT, STOCK, Job
from gpu.workloads import Model, Pass
from tf_sparse_opt.backends.cuda import support

_GPUS = tf.config.list_physical_devices("GPU")
ON_GPU = bool(_GPUS)
VERSIONS = f"TensorFlow {tf.__version__}, Keras {keras.__version__}"
_KIND = "GPU" if ON_GPU else "CPU"
#: The memory of each half of a lone GPU.
_HALF_MB = 12_000
#: An epoch goes through the batches this often, so that its start and end count for little.
_LAPS = 4
#: The variants that have no step of their own to time.
_ONLY_IN_FIT = {"8_steps", "prefetch", "two_devices"}
_wait = tf.test.experimental.sync_devices


def set_up(jobs: Sequence[Job]) -> str:
    """Makes two devices if a job needs them, and returns the name of the first."""
    if len(_GPUS) < 2 and any("two_devices" in job.variants for job in jobs):
        half = tf.config.LogicalDeviceConfiguration(_HALF_MB if ON_GPU else None)
        whole = tf.config.list_physical_devices(_KIND)[0]
        tf.config.set_logical_device_configuration(whole, [half, half])
    return tf.config.experimental.get_device_details(_GPUS[0])["device_name"] if ON_GPU else "CPU"


def measure(job: Job, workload: Pass | Model) -> Figures:
    # The default would fall back to the portable path, and the report would show that path twice.
    if ON_GPU and job.contestant == DEFAULT and (reason := support.absence("/GPU:0")):
        raise RuntimeError(reason)
    keras.utils.set_random_seed(0)
    return _pass(job, workload) if isinstance(workload, Pass) else _model(job, workload)


def _pass(job: Job, workload: Pass) -> Figures:
    ids = workload.ids() + workload.rows * np.arange(workload.tables)[:, None]
    batches = [tf.identity(batch.ravel()) for batch in ids]
    shape = workload.tables * workload.rows, workload.width
    table = keras.Variable(keras.initializers.RandomUniform(), shape, "float32", name="table")

    def lookup(ids: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape():  # As in training.
            return (tf.gather if job.contestant == STOCK else tso.gather)(table, ids)

    def update(ids: tf.Tensor) -> None:
        optimizer.apply([tf.IndexedSlices(gradient, ids, tf.constant(shape))], [table])

    if workload.rule:
        gradient = tf.random.normal([ids[0].size, workload.width])
        optimizer = keras_models.optimizer_for(job, workload.rule, idle_rows="skip")
        optimizer.build([table])
    function = tf.function(update if workload.rule else lookup, jit_compile=True, autograph=False)
    _reset_peak()
    first = figures.seconds(function, batches[:1], _wait)
    times = figures.step_times(function.get_concrete_function(batches[0]), batches, _wait)
    return {figures.PASS: times, figures.FIRST: [first], figures.MEMORY: [_peak() / 1e9]}


def _model(job: Job, workload: Model) -> Figures:
    dataset = keras_models.dataset_for(job, workload)
    if "prefetch" in job.variants:
        dataset = dataset.apply(tf.data.experimental.prefetch_to_device(f"{_KIND}:0", 4))
    with _strategy().scope() if "two_devices" in job.variants else contextlib.nullcontext():
        model = keras_models.compiled_model(job, workload)
    fit = functools.partial(model.fit, dataset, verbose=0, shuffle=False)

    _reset_peak()
    first = figures.seconds(lambda n: fit(steps_per_epoch=n), [model.steps_per_execution], _wait)
    clock, steps = _EpochClock(), _LAPS * workload.batches
    losses = fit(epochs=1 + figures.ROUNDS, steps_per_epoch=steps, callbacks=[clock]).history[
        "loss"
    ]
    if not all(map(math.isfinite, losses)):
        raise FloatingPointError(f"The losses are {losses}.")
    measured = {
        figures.FIT: [1e3 * epoch / steps for epoch in clock.seconds[1:]],
        figures.FIRST: [first],
        figures.MEMORY: [_peak() / 1e9],
    }
    if _ONLY_IN_FIT.isdisjoint(job.variants):
        batches = [tf.nest.map_structure(tf.identity, x) for x in dataset.take(workload.batches)]
        step = tf.function(model.train_step, jit_compile=model.jit_compile, autograph=False)
        concrete = step.get_concrete_function(batches[0])
        measured[figures.STEP] = figures.step_times(concrete, batches, _wait)
    return measured


class _EpochClock(keras.callbacks.Callback):
    """A hook for batches would make Keras wait for the device after each."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        _wait()
        self.seconds.append(time.perf_counter() - self._start)


@functools.cache
def _strategy() -> Any:
    """One for the process, as TensorFlow holds a second one to the shapes of the first."""
    return tso.distribute.MirroredStrategy([f"{_KIND}:0", f"{_KIND}:1"])


def _reset_peak() -> None:
    for device in tf.config.list_logical_devices("GPU"):
        tf.config.experimental.reset_memory_stats(device.name)


def _peak() -> int:
    """The bytes of all devices together."""
    if not ON_GPU:
        return figures.peak_of_process()
    devices = tf.config.list_logical_devices("GPU")
    return sum(tf.config.experimental.get_memory_info(device.name)["peak"] for device in devices)
