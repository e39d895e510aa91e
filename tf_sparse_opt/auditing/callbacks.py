"""Findings about Keras's callbacks that read whole tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tf_sparse_opt.auditing.causes import Weight
from tf_sparse_opt.auditing.findings import Finding

_INCREMENTS = "Use tso.callbacks.IncrementalCheckpoint, which writes only what has changed."


def checked_callbacks(callbacks: Any) -> list[keras.callbacks.Callback]:
    """Returns a flat list from what `fit` takes: None, a callback, a nest or a `CallbackList`."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    given = [] if callbacks is None else keras.tree.flatten(callbacks)
    for each in given:
        if not isinstance(each, keras.callbacks.Callback):
            raise TypeError(f"`callbacks` must be Keras 3 callbacks. Received: {each!r}")
    return given


def in_callbacks(table: Weight, callbacks: Sequence[keras.callbacks.Callback]) -> Iterator[Finding]:
    """Yields a finding for each way in which one of the callbacks reads the whole table."""
    for callback in callbacks:
        for action, when, fix in _whole_reads(callback):
            cause = f"{type(callback).__name__} {action} {when}"
            yield Finding(table.variable.path, cause, fix, 0, bytes_per_call=table.size)


def _whole_reads(callback: keras.callbacks.Callback) -> Iterator[tuple[str, str, str]]:
    """Yields what the callback does to a whole table, when it does so, and the fix."""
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
