"""`Publisher`, which decides between an export and an update, and writes it."""

from __future__ import annotations

import os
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
    is_table_of_layer,
    require_built_model,
    require_model,
    variables_of,
)
from tf_sparse_opt.serving import server, updates
from tf_sparse_opt.serving.catalog import Catalog, ExportChain
from tf_sparse_opt.serving.mirror import Mirror
from tf_sparse_opt.serving.tracing import Inference
from tf_sparse_opt.serving.updates import Version
from tf_sparse_opt.serving.weights import Decaying, Plain, Scaled
from tf_sparse_opt.storage.shards import spans_workers
from tf_sparse_opt.tables.changes import Change, Changes, is_tracked, not_finite_message
from tf_sparse_opt.tables.table import Table

#: The largest update that is written for a serving signature. A request cannot exceed 2 GB.
MAX_UPDATE_BYTES = 10**9


class Publisher:
    """Exports a model once, and then writes small updates that a running server applies.

    The server needs only TensorFlow and NumPy. A new publisher continues from the exports and
    updates that its folder already has, so a job that runs once a day also sends updates.

    An export has three functions. `serve` answers requests, `update` takes the arrays of an update
    by their names, and `last_update` gives the number of the last update that was applied, or else
    the number of the export.

    In the signature `serving_default`, each input has the name of its `keras.Input`, or else its
    key in a dict. Characters that TensorFlow does not allow become underscores. A ragged input
    comes as `NAME_values` and `NAME_row_splits`, and a sparse one as `NAME_indices`, `NAME_values`
    and `NAME_dense_shape`.

    TensorFlow Serving loads the exports and ignores the updates. To send it updates, pass
    `update_signature=True`, and repeat the following for each server:

    - Call the signature `last_update`, with 0 for its one input. A server that has restarted gives
      the number of its export.
    - Send the updates that follow that number to the signature `update`, in order. By REST, the
      body has `"signature_name": "update"`, and `"inputs"` has `tolist()` of each array.
    - Leave `--enable_batching` off, since it wraps every signature and refuses an update. To batch
      other models of the same server, add `--enable_per_model_batching_parameters`, and give
      this one no `batching_params.pbtxt`.

    Args:
        model: A built Keras 3 model, such as one tower of the model that you train.
        directory: A folder for this model alone, anywhere that `tf.io.gfile` reaches.
        quantize: `"int8"` stores and sends the rows of this package's tables in 8 bits. None
            keeps their dtype.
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
        model: keras.Model,
        directory: str | os.PathLike[str],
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
        #: Tracks which rows of the live weights have changed since the version `_since` was
        #: published.
        self._changes: Changes | None = None
        self._since: Version | None = None

    def publish(self, full: bool = False) -> str:
        """Writes an update, or an export if one is needed, and returns its path.

        An update is an `.npz` file that follows the folder's newest export or update. It holds the
        rows that differ from those that servers have, and the whole of each small weight.
        To find those rows, the publisher keeps the served tables in a temporary file.

        Weight decay that is deferred shrinks all idle rows alike, and is sent as one factor. If
        steps do not defer it, or a table has a 16-bit dtype, each row is rounded in its own way and
        soon has to be sent. Steps do not defer tables of up to 262,144 elements, unless the
        optimizer has `idle_rows="defer"`.

        It writes an export, which is a SavedModel, in these cases:

        - The folder has no export, or the newest export or one of its updates is missing a file or
          is cut short. A new publisher also verifies the checksums of the tables in those files.
        - Something other than the values of weights has changed, such as the size of a table, a
          vocabulary or a layer.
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
        inference = self._trace()
        digest = f"{inference.digest().hex()}-{self._update_signature:d}"
        tracker, found = self._find_changes(inference.weights)
        with tf.device(HOST):
            chain = None if full else self._catalog.chain(digest)
            version = self._update(chain, inference.weights, found) if chain else None
        is_export = version is None
        version = version or self._export(inference, digest)
        tracker.forget()
        self._since = version  # If this is not reached, the next update compares every row.
        if is_export:
            self._catalog.prune(self._max_to_keep)
        return self._catalog.path_of(version.number, is_export)

    def _trace(self) -> Inference:
        """Traces the model on the served forms of its weights.

        Only a trace shows which tables the model reads whole. A `Scaled` one would be decoded for
        each request, so it becomes `Decaying` and the model is traced again. Quantized and 16-bit
        tables stay `Scaled`, since they are too coarse to be multiplied by each update's factor.
        """
        weights = _served_weights(self._model, self._quantizes)
        signature = keras_private.export_signature(self._model, self._signature)
        inference = Inference(self._model, signature, weights)
        read_whole = {
            place: Decaying(weight.live)
            for place, weight in weights.items()
            if isinstance(weight, Scaled) and weight.is_read_whole
            if not weight.is_quantized and weight.dtype.size > 2
        }
        return Inference(self._model, signature, weights | read_whole) if read_whole else inference

    def _find_changes(self, weights: dict[int, Plain]) -> tuple[Changes, dict[int, Change]]:
        """Returns the tracker of changed rows, and each weight's change since the last `publish`.

        No changes are returned if tracking only starts now. Raises if a weight is not finite.
        """
        variables = [weight.live for weight in weights.values()]
        if self._changes is not None and self._changes.follows(variables):
            found = dict(zip(weights, self._changes.find(), strict=True))
        else:
            self._changes = self._since = None  # Frees the old checksums first.
            self._changes, found = Changes(variables), {}
        if bad := self._changes.not_finite():
            paths = {id(keras_private.tf_variable(v)): v.path for v in variables_of(self._model)}
            raise ValueError(not_finite_message(paths[id(bad[0])], "published"))
        return self._changes, found

    def _export(self, inference: Inference, digest: str) -> Version:
        """Writes an export with the current weights, and returns its version."""
        version, self._mirror = Version.new(uuid.uuid4(), self._catalog.next_number()), None
        try:
            with tf.device(HOST):
                for weight in inference.weights.values():
                    weight.fill()
            with self._catalog.adding_export(version, digest) as draft:
                server.save(inference, version, draft, self._update_signature)
        finally:
            for weight in inference.weights.values():
                weight.free()
        return version

    def _update(
        self, chain: ExportChain, weights: dict[int, Plain], found: dict[int, Change]
    ) -> Version | None:
        """Adds an update to the chain, and returns its version. `found` is from `_find_changes`.

        It writes nothing and returns None if the chain is damaged or the update would be too large.
        """
        try:
            if self._mirror is None or not self._mirror.is_start_of(chain):
                self._mirror = None  # Deletes the old temporary file first.
                self._mirror = Mirror(chain, weights)
            self._mirror.apply_updates(chain)
        except (DamageError, tf.errors.DataLossError, tf.errors.NotFoundError):
            return None
        parent = self._mirror.version
        changes = self._mirror.changes(weights, found if parent == self._since else {})
        if self._update_signature and updates.size_of(weights, changes) > MAX_UPDATE_BYTES:
            return None
        version = Version.new(parent.export, self._catalog.next_number(parent.number))
        with self._catalog.adding(version.number) as draft:
            updates.write(draft, version, parent, weights, changes)
        return version


def _served_weights(model: keras.Model, quantizes: bool) -> dict[int, Plain]:
    """Chooses the served form of each of the model's variables, by its position."""
    weights: dict[int, Plain] = {}
    for place, variable in enumerate(variables_of(model)):
        live = keras_private.tf_variable(variable)
        if spans_workers(live):
            raise ValueError(
                f"Variable '{variable.path}' is sharded over workers, and a server needs all of "
                "it. Publish from a process of its own, which builds the model without the "
                "strategy and restores the run's saves with a `CheckpointManager`."
            )
        is_quantized = quantizes and _is_quantizable(variable)
        may_decay = is_tracked(live) and bool(Table.of(live).pending_steps())
        if is_quantized or may_decay:
            weights[place] = Scaled(live, is_quantized)
        elif live.dtype != tf.string:  # An update cannot hold strings.
            weights[place] = Plain(live)
    if quantizes:
        _check_quantizable(model)
    return weights


def _is_quantizable(variable: keras.Variable) -> bool:
    """Returns whether a variable is a float matrix, and a table of this package's layers."""
    is_matrix = len(variable.shape) == 2 and tf.as_dtype(variable.dtype).is_floating
    return is_matrix and is_table_of_layer(variable)


def _check_quantizable(model: keras.Model) -> None:
    """Raises if `quantize` would miss a stock `Embedding`, or would find no table at all."""
    for layer in keras_private.all_layers(model):
        table = keras_private.embedding_table(layer)
        is_stock = isinstance(layer, keras.layers.Embedding) and not _is_quantizable(table)
        if is_stock and tf.as_dtype(table.dtype).is_floating:
            raise ValueError(
                f"`quantize` cannot serve layer '{layer.name}', a stock Embedding. Call "
                "`tso.convert(model)` first."
            )
    if not any(map(_is_quantizable, model.weights)):
        raise ValueError(
            "`quantize` is for the tables of this package's layers; the model has none."
        )
