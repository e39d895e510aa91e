"""`EmbeddingBag` for Keras 3."""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.backends.portable import pooling
from tf_sparse_opt.core.arguments import check_choice
from tf_sparse_opt.frontend.table_warnings import as_integers
from tf_sparse_opt.gathering import pool
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.regularizers import note_rows
from tf_sparse_opt.layers.embedding import Embedding, with_lora
from tf_sparse_opt.tables.combiners import combined
from tf_sparse_opt.tables.pooling import COMBINERS, Pooler


@keras.saving.register_keras_serializable("tf_sparse_opt")
class EmbeddingBag(Embedding):
    """Looks up bags of ids, and pools the rows of each bag without storing a row for each id.

    `layer(ids, weights=None)` pools the last axis of the ids, which may be a tensor, a
    `tf.RaggedTensor` or a `tf.SparseTensor`. `weights` has their shape and form, and has a
    gradient. An empty bag gives zeros, as does one whose divisor is zero.

    Rows are summed in at least 32 bits. No mask is passed on.

    On the fused path, and in any traced step on a GPU, the gradient of `weights` reads the table
    again. It raises if the table has changed, so take all gradients before you apply any. Under XLA
    that gradient is NaN unless the lookup is in the same function and branch. The fused one on a
    CPU has no second derivative.

    Given a symbolic input that is ragged or sparse, or whose bags have no fixed length, the layer
    keeps `compile` from using XLA, which would compile the step for each size of batch.

    In these cases the layer does store a row for each id, and gives the same results:

    - in both passes, wherever stock ops run: with `fused=False`, under XLA on a CPU, in a
      SavedModel, in forward mode and in `tf.vectorized_map`, which with `mask_zero` raises unless
      all its examples have equally many zeros;
    - in a function that is traced without a tape, so that it can be frozen or converted. That
      includes `predict` and `evaluate` on a CPU, but not on a GPU;
    - in a gradient that you change, also by `get_unscaled_gradients`, or give to a stock optimizer;
    - in the gradient of a lookup inside a branch, a loop or an inner `tf.function`;
    - in the gradient of a replicated table on several workers;
    - without `tf.function`, in the gradient of several lookups or replicas;
    - for the gradient of the `weights` of a sharded table, except in a traced step on the GPUs of
      one machine.

    Args:
        combiner: `"sum"` adds the weighted rows. `"mean"` then divides by the sum of the weights,
            and `"sqrtn"` by the root of the sum of their squares. Without weights, each is 1.
        *args, **kwargs: As for `Embedding`. With `mask_zero`, id 0 is not pooled, and its entry in
            `weights` is ignored.

    Example:

    >>> table = np.array([[9.0], [1.0], [2.0]])
    >>> layer = tso.layers.EmbeddingBag(3, 1, mask_zero=True, weights=table)
    >>> print(layer(tf.constant([[1, 2, 0], [0, 0, 0]])).numpy())
    [[1.5]
     [0. ]]
    """

    def __init__(self, *args: Any, combiner: str = "mean", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.combiner = check_choice("combiner", combiner, COMBINERS)
        self.supports_masking = True  # The layer ignores a mask, and Keras need not warn of that.

    def quantize(self, mode: Any = None, type_check: bool = True, *args: Any, **kwargs: Any) -> Any:
        type_check = type_check and type(self) is not EmbeddingBag
        return super().quantize(mode, type_check, *args, **kwargs)

    def call(self, ids: Any, weights: Any = None) -> Any:
        ids, how = as_integers(ids, self.name, self.input_dim), (self.combiner, self.mask_zero)
        note_rows(table := keras_private.embedding_table(self), ids, self.mask_zero)
        rows = pool(table, ids, weights, *how)
        if self.lora_enabled:
            rows = with_lora(self, rows, pool(self.lora_embeddings_a, ids, weights, *how))
        return tf.cast(rows, self.compute_dtype)

    def quantized_call(self, ids: Any, weights: Any = None) -> Any:
        sums = functools.partial(pooling.pool, rows_at=super().quantized_call)
        rows = functools.partial(combined, sums)
        pooler = Pooler(rows, self.path, tf.float32, self.combiner, self.mask_zero)
        ids = as_integers(ids, self.name, self.input_dim)
        return tf.cast(pooler(ids, weights), self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, ids_shape: Any) -> tuple[int | None, ...]:
        return (*ids_shape[:-1], self.output_dim)

    def compute_output_spec(self, ids: Any, weights: Any = None) -> keras.KerasTensor:
        check_weights_spec(self.name, ids, weights)
        self._avoid_xla_for(ids)
        if len(ids.shape) > 1 and ids.shape[-1] is None:
            # XLA would compile for each length of bag. Outside it, the kernels pad the bags.
            self.supports_jit = False
        shape = self.compute_output_shape(ids.shape)
        ragged = getattr(ids, "ragged", False) and len(ids.shape) > 2
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ragged)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "combiner": self.combiner}


def check_weights_spec(layer: str, ids: Any, weights: Any) -> None:
    """Raises if the symbolic weights of a bag layer's call cannot have the shape of its ids."""
    if weights is not None and not tf.TensorShape(weights.shape).is_compatible_with(ids.shape):
        raise ValueError(
            f"The weights of layer '{layer}' must have the shape of the ids. "
            f"Received: {weights.shape} and {ids.shape}"
        )
