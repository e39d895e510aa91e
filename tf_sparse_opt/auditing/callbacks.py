"""Keras's callbacks that read whole tables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tf_sparse_opt.auditing.findings import Finding
from tf_sparse_opt.keras3 import private as keras_private

_INCREMENTS = "Use tso.callbacks.IncrementalCheckpoint, which writes only what has changed."


def checked(callbacks: Any) -> list[Any]:
    """As `fit` takes them: one, a nest of them, or a `CallbackList`."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    given = [] if callbacks is None else keras.tree.flatten(callbacks)
    for each in given:
        if not isinstance(each, keras.callbacks.Callback):
            raise TypeError(f"`callbacks` must be Keras 3 callbacks. Received: {each!r}")
    return given


def in_callbacks(table: Any, callbacks: Sequence[Any]) -> Iterator[Finding]:
    size = math.prod(table.shape) * keras_private.tf_variable(table).dtype.size
    for callback in callbacks:
        for action, when, fix in _whole_reads(callback):
            cause = f"{type(callback).__name__} {action} {when}"
            yield Finding(table.path, cause, fix, 0, size)


def _whole_reads(callback: Any) -> Iterator[tuple[str, str, str]]:
    """What it does to a table, when, and the remedy."""
    kinds = keras.callbacks
    if isinstance(callback, kinds.TensorBoard):
        if epochs := callback.histogram_freq:
            action = "makes a histogram of the whole table"
            yield action, _every(epochs, "epoch"), "Pass histogram_freq=0."
        if epochs := callback.embeddings_freq:
            yield "saves the whole table", _every(epochs, "epoch"), "Pass embeddings_freq=0."
    if isinstance(callback, kinds.ModelCheckpoint | kinds.BackupAndRestore):
        batches = callback.save_freq
        when = _every(1, "epoch") if batches == "epoch" else _every(batches or 1, "step")
        when = "on each improvement" if getattr(callback, "save_best_only", False) else when
        yield "saves the whole table", when, _INCREMENTS
    if isinstance(callback, kinds.EarlyStopping) and callback.restore_best_weights:
        fix = "Leave out restore_best_weights, and restore a save of a tso.CheckpointManager."
        yield "copies the whole table", "on each improvement", fix
    if isinstance(callback, kinds.SwapEMAWeights):
        fix = "Leave it out. The end of `fit` puts the average into the weights."
        yield "swaps the whole table", "around each evaluation", fix


def _every(count: int, unit: str) -> str:
    return f"every {unit}" if count == 1 else f"every {count} {unit}s"
