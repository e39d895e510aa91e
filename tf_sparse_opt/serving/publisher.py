"""`Publisher`: an export, and then updates for it."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.files import npz
from tf_sparse_opt.files.folder import Folder
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import (
    require_built_model,
    require_model,
    table_of,
    variables_of,
)
from tf_sparse_opt.serving import server
from tf_sparse_opt.serving.tracing import Inference
from tf_sparse_opt.serving.weights import FACTOR, Decaying, Plain, Scaled
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.storage.variables import HOST
from tf_sparse_opt.tables.changes import Change, Changes, is_tracked, not_finite_message

#: A table whose rows have shrunk by more than this since they were all sent is sent again.
_LEAST_FACTOR = 1e-12


@dataclass
class _Published:
    """What a server has after the last file."""

    export: uuid.UUID
    number: int
    digest: bytes
    changes: Changes
    #: For each weight, the product of its factors so far.
    factors: list[float]


class Publisher:
    """Exports a model once, and then writes small updates that a running server applies.

    The server needs only TensorFlow and NumPy.

    Args:
        model: A built Keras 3 model, such as one tower of the model that you train.
        directory: A folder of its own, anywhere that `tf.io.gfile` reaches.
        quantize: `"int8"` stores and sends the rows of this package's tables in 8 bits.
        update_signature: Makes `update` a serving signature, which any client could call.
        input_signature: As in `model.export`. A subclassed model needs it unless its inputs are
            float32.

    Example:

    >>> import tempfile
    >>> table = tso.layers.Embedding(10_000, 2)
    >>> model = keras.Sequential([keras.Input((), dtype="int64"), table])
    >>> publisher = tso.Publisher(model, tempfile.mkdtemp())
    >>> served = tf.saved_model.load(publisher.publish())
    >>> table.assign_rows([7], [[1.0, 2.0]])
    >>> _ = served.update(**np.load(publisher.publish()))
    >>> print(served.serve(np.array([7])).numpy())
    [[1. 2.]]
    """

    def __init__(
        self,
        model: Any,
        directory: Any,
        quantize: str | None = None,
        update_signature: bool = False,
        *,
        input_signature: Sequence[Any] | None = None,
    ) -> None:
        require_model(model, "Publisher")
        if quantize not in (None, "int8"):
            raise ValueError(f'`quantize` must be None or "int8". Received: quantize={quantize!r}')
        if not isinstance(update_signature, bool):
            raise TypeError(f"`update_signature` must be a bool. Received: {update_signature!r}")
        self._model, self._signature = model, input_signature
        self._folder = Folder(directory, counts_folders=True)
        self._quantizes, self._update_signature = quantize is not None, update_signature
        self._published: _Published | None = None

    def publish(self, full: bool = False) -> str:
        """Writes an update for the last file, and returns its path, which ends in `.npz`.

        It writes a SavedModel instead on the first call, and whenever more than weights has
        changed, such as the size of a table or the vocabulary of a lookup layer.

        Weight decay shrinks all untouched rows alike, and is sent as one factor. Every row is sent
        again once that has fallen below 1e-12, as under `Ftrl` it does in each `fit`, and after a
        checkpoint with weight decay is restored.

        Args:
            full: Writes a SavedModel in any case, from which new servers can start.

        Raises:
            ValueError: If a served weight holds a NaN or an infinity. Nothing is written then.
        """
        require_built_model(self._model, "publish")
        if not tf.executing_eagerly():
            raise RuntimeError("`publish` cannot be called inside `tf.function`.")
        for variable in variables_of(self._model):
            if spans_workers(keras_private.tf_variable(variable)):
                raise ValueError(
                    f"Variable '{variable.path}' is sharded over workers, and a server needs all "
                    "of it. Publish from a process of its own, which builds the model without the "
                    "strategy and restores the run's saves with a `CheckpointManager`."
                )
        with tf.device(HOST):
            weights = self._served_weights()
        inference = self._inference(weights)
        variables = variables_of(self._model)
        sources = [keras_private.tf_variable(variables[place]) for place in inference.weights]
        last, digest = self._published, inference.digest()
        if (
            full
            or last is None
            or last.digest != digest
            or not last.changes.follows(sources)
            or last.number != self._folder.newest()
        ):
            return self._export(inference, sources, digest)
        return self._update(last, inference, sources)

    def _served_weights(self) -> list[Plain]:
        variables, weights = variables_of(self._model), list[Plain]()
        if self._quantizes:
            _check_quantizable(self._model)
        for variable in variables:
            table, source = table_of(variable), keras_private.tf_variable(variable)
            is_quantized = self._quantizes and _is_table(variable)
            may_decay = is_tracked(source) and bool(table.pending_steps())
            weights.append(
                Scaled(source, is_quantized) if is_quantized or may_decay else Plain(source)
            )
        return weights

    def _inference(self, weights: list[Plain]) -> Inference:
        signature = keras_private.export_signature(self._model, self._signature)
        inference = Inference(self._model, signature, weights)
        whole = [
            place
            for place, weight in enumerate(weights)
            if isinstance(weight, Scaled) and weight.is_read_whole
            if not weight.is_quantized and weight.dtype.size > 2
        ]
        with tf.device(HOST):
            for place in whole:
                weights[place] = Decaying(weights[place].stand_in)
        return Inference(self._model, signature, weights) if whole else inference

    def _require_finite(self, changes: Changes) -> None:
        if bad := changes.not_finite():
            paths = {id(keras_private.tf_variable(v)): v.path for v in variables_of(self._model)}
            raise ValueError(not_finite_message(paths[id(bad[0])], "published"))

    def _export(self, inference: Inference, sources: list[Any], digest: bytes) -> str:
        number, export = self._folder.next_number(), uuid.uuid4()
        weights, path = list(inference.weights.values()), self._folder.entry(number, "")
        changes = Changes(sources)
        self._require_finite(changes)
        try:
            with tf.device(HOST):
                for weight, source in zip(weights, sources, strict=True):
                    weight.fill(source)
            with self._folder.creating(path) as draft:
                server.save(inference, export, number, draft, self._update_signature)
        finally:
            for weight in weights:
                weight.empty()
        self._published = _Published(export, number, digest, changes, [1.0] * len(weights))
        return path

    def _update(self, last: _Published, inference: Inference, sources: list[Any]) -> str:
        number, factors = self._folder.next_number(after=last.number), list[float]()
        header = {"export": np.frombuffer(last.export.bytes, np.uint8), "number": number}
        found = last.changes.find()
        self._require_finite(last.changes)
        each = zip(inference.weights.items(), sources, found, last.factors, strict=True)
        path = self._folder.entry(number)
        with self._folder.creating(path) as draft, npz.writing(draft) as file, tf.device(HOST):
            for name, value in (header | {"parent": last.number}).items():
                spec = server.HEADER[name]
                file.add(name, spec.shape, spec.dtype, [tf.constant(value, spec.dtype)])
            for (place, weight), source, change, factor in each:
                factor *= change.factor
                if change.ids is None or not abs(factor) >= _LEAST_FACTOR:
                    change, factor = Change(), 1.0
                _write(file, place, weight, source, change, factor)
                factors.append(factor)
        # Until the number is set, an interruption leads to an export.
        last.changes.forget()
        last.factors, last.number = factors, number
        return path


def _write(
    file: npz.Writer, place: int, weight: Plain, source: Any, change: Change, factor: float
) -> None:
    count = change.shape(source)[:1]
    if weight.has_ids:
        ids = np.arange(*count, dtype=np.int64) if change.ids is None else change.ids
        file.add(server.entry_name(place, "ids"), count, tf.int64, [ids])
    if FACTOR in weight.scalars:
        file.add(server.entry_name(place, FACTOR), (), tf.float64, [np.float64(factor)])
    for name, variable in weight.arrays.items():
        shape, parts = (*count, *variable.shape[1:]), weight.encoded(name, source, change, factor)
        file.add(server.entry_name(place, name), shape, variable.dtype, parts)


def _is_table(variable: Any) -> bool:
    is_matrix = len(variable.shape) == 2 and tf.as_dtype(variable.dtype).is_floating
    return is_matrix and table_of(variable).owned_by_layer


def _check_quantizable(model: Any) -> None:
    for layer in keras_private.all_layers(model):
        table = keras_private.embedding_table(layer)
        is_stock = isinstance(layer, keras.layers.Embedding) and not _is_table(table)
        if is_stock and tf.as_dtype(table.dtype).is_floating:
            raise ValueError(
                f"`quantize` cannot serve layer '{layer.name}', a stock Embedding. Call "
                "`tso.convert(model)` first."
            )
    if not any(map(_is_table, model.weights)):
        raise ValueError(
            "`quantize` is for the tables of this package's layers; the model has none."
        )
