"""`Publisher`: an export, and then updates for it."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.arguments import check_kept
from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.files.npz import DamageError
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.tasks import require_trainer
from tf_sparse_opt.keras3.variables import (
    require_built_model,
    require_model,
    table_of,
    variables_of,
)
from tf_sparse_opt.serving import server, updates
from tf_sparse_opt.serving.catalog import Catalog, Chain
from tf_sparse_opt.serving.mirror import Mirror
from tf_sparse_opt.serving.tracing import Inference
from tf_sparse_opt.serving.updates import Part, Version
from tf_sparse_opt.serving.weights import Decaying, Plain, Scaled
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.tables.changes import Change, Changes, is_tracked, not_finite_message

#: The most bytes of an update that goes to a signature. No request can have more than 2 GB.
MOST_BYTES = 10**9


class Publisher:
    """Exports a model once, and then writes small updates that a running server applies.

    The server needs only TensorFlow and NumPy. A publisher goes on from the entries that its folder
    already has, so a job that runs once a day also sends updates.

    An export has three functions. `serve` answers requests, `update` takes the arrays of an update
    by their names, and `last_update` gives the number of the last entry that it has applied.

    In the signature `serving_default`, a `keras.Input` has its name, or else its key in a dict, as
    far as TensorFlow allows its characters. A ragged one comes as `NAME_values` and
    `NAME_row_splits`, and a sparse one as `NAME_indices`, `NAME_values` and `NAME_dense_shape`.

    TensorFlow Serving loads the exports and ignores the updates. For those, pass
    `update_signature=True`, and do this for each replica, again and again:

    - Call the signature `last_update`, with 0 for its one input. A replica that has restarted gives
      the number of its export.
    - Send the updates that follow that number to the signature `update`, in order. By REST, the
      body has `"signature_name": "update"`, and `"inputs"` has `tolist()` of each array.
    - Leave `--enable_batching` off, since it wraps every signature and refuses an update. To batch
      other models of the same server, add `--enable_per_model_batching_parameters`, and give
      this one no `batching_params.pbtxt`.

    Args:
        model: A built Keras 3 model, such as one tower of the model that you train.
        directory: A folder of its own, anywhere that `tf.io.gfile` reaches.
        quantize: `"int8"` stores and sends the rows of this package's tables in 8 bits.
        update_signature: Makes `update` and `last_update` serving signatures, which any client
            could call.
        input_signature: As in `model.export`. A subclassed model needs it unless its inputs are
            float32.
        max_to_keep: How many exports to keep, each with its updates. None keeps all. Older ones are
            deleted whenever an export is written.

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
        max_to_keep: int | None = 2,
    ) -> None:
        require_model(model, "Publisher")
        if quantize not in (None, "int8"):
            raise ValueError(f'`quantize` must be None or "int8". Received: quantize={quantize!r}')
        if not isinstance(update_signature, bool):
            raise TypeError(f"`update_signature` must be a bool. Received: {update_signature!r}")
        self._model, self._signature = model, input_signature
        self._catalog, self._max_to_keep = Catalog(directory), check_kept(max_to_keep)
        self._quantizes, self._update_signature = quantize is not None, update_signature
        self._mirror: Mirror | None = None
        #: What has happened to the weights since the version `_since` was published from them.
        self._changes: Changes | None = None
        self._since: Version | None = None

    def publish(self, full: bool = False) -> str:
        """Writes an update for the folder's newest entry, and returns the path of its `.npz`.

        The update holds the rows that differ from those that servers have, and small weights whole.
        To find the rows, the publisher keeps a copy of the served tables in a temporary file.

        Weight decay that is deferred shrinks all untouched rows alike, and is sent as one factor.
        Where steps cannot defer it, or a table has 16 bits, each row is rounded in its own way and
        comes to differ. By default that includes tables of up to 262,144 elements, unless the
        optimizer has `idle_rows="defer"`.

        It writes an export, which is a SavedModel, in these cases:

        - The folder has no export, or a file of the newest or of its updates is gone or cut short.
          A new publisher also checks the checksums of their tables.
        - More than weights has changed, such as the size of a table, a vocabulary or a layer.
        - A weight has changed that no update can reach, because it holds strings or is read within
          a `tf.function` of the model's own.
        - The updates since the newest export have more bytes than that export.
        - With `update_signature`, the update would have more than 1 GB.

        Args:
            full: Writes an export in any case.

        Raises:
            ValueError: If a served weight holds a NaN or an infinity. Nothing is written then.
        """
        require_built_model(self._model, "publish")
        require_trainer(self._model, "publish")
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
        digest = f"{inference.digest().hex()}-{self._update_signature:d}"
        changes, found = self._find_changes(sources)
        with tf.device(HOST):
            chain = None if full else self._catalog.chain(digest)
            version = self._update(chain, inference, sources, found) if chain else None
        is_export = version is None
        version = version or self._export(inference, sources, digest)
        changes.forget()
        self._since = version  # If this is not reached, the next update compares every row.
        if is_export:
            self._catalog.prune(self._max_to_keep)
        return self._catalog.path_of(version.number, is_export)

    def _served_weights(self) -> dict[int, Plain]:
        variables, weights = variables_of(self._model), dict[int, Plain]()
        if self._quantizes:
            _check_quantizable(self._model)
        for place, variable in enumerate(variables):
            table, source = table_of(variable), keras_private.tf_variable(variable)
            is_quantized = self._quantizes and _is_table(variable)
            may_decay = is_tracked(source) and bool(table.pending_steps())
            if is_quantized or may_decay:
                weights[place] = Scaled(source, is_quantized)
            elif source.dtype != tf.string:  # An update cannot hold strings.
                weights[place] = Plain(source)
        return weights

    def _inference(self, weights: dict[int, Plain]) -> Inference:
        signature = keras_private.export_signature(self._model, self._signature)
        inference = Inference(self._model, signature, weights)
        whole = [
            place
            for place, weight in weights.items()
            if isinstance(weight, Scaled) and weight.is_read_whole
            if not weight.is_quantized and weight.dtype.size > 2
        ]
        with tf.device(HOST):
            for place in whole:
                weights[place] = Decaying(weights[place].stand_in)
        return Inference(self._model, signature, weights) if whole else inference

    def _find_changes(self, sources: list[Any]) -> tuple[Changes, list[Change]]:
        """Raises if one of the sources is not finite."""
        if self._changes is not None and self._changes.follows(sources):
            found = self._changes.find()
        else:
            self._changes = self._since = None  # Frees the old checksums first.
            self._changes, found = Changes(sources), [Change()] * len(sources)
        if bad := self._changes.not_finite():
            paths = {id(keras_private.tf_variable(v)): v.path for v in variables_of(self._model)}
            raise ValueError(not_finite_message(paths[id(bad[0])], "published"))
        return self._changes, found

    def _export(self, inference: Inference, sources: list[Any], digest: str) -> Version:
        version, self._mirror = Version.new(uuid.uuid4(), self._catalog.next_number()), None
        try:
            with tf.device(HOST):
                for weight, source in zip(inference.weights.values(), sources, strict=True):
                    weight.fill(source)
            with self._catalog.adding_export(version, digest) as draft:
                server.save(inference, version, draft, self._update_signature)
        finally:
            for weight in inference.weights.values():
                weight.empty()
        return version

    def _update(
        self, chain: Chain, inference: Inference, sources: list[Any], found: list[Change]
    ) -> Version | None:
        """It writes nothing and returns None if an export is needed."""
        try:
            if self._mirror is None or not self._mirror.is_start_of(chain):
                self._mirror = None  # Deletes the old file first.
                self._mirror = Mirror(chain, inference.weights)
            self._mirror.catch_up(chain)
        except (DamageError, tf.errors.DataLossError, tf.errors.NotFoundError):
            return None
        parent, parts = self._mirror.version, []
        for (place, weight), source, known in zip(
            inference.weights.items(), sources, found, strict=True
        ):
            known = known if parent == self._since else Change()
            parts.append(Part(place, weight, source, self._mirror.change_of(place, source, known)))
        if self._update_signature and updates.size_of(parts) > MOST_BYTES:
            return None
        version = Version.new(parent.export, self._catalog.next_number(parent.number))
        with self._catalog.adding_update(version) as draft:
            updates.write(draft, version, parent, parts)
        return version


def _is_table(variable: Any) -> bool:
    is_matrix = len(variable.shape) == 2 and tf.as_dtype(variable.dtype).is_floating
    return is_matrix and table_of(variable).state.owned_by_layer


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
