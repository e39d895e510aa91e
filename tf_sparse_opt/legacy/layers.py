"""Keras 2 layers whose forward pass and gradient cost only what the batch touches."""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.arguments import check_choice
from tf_sparse_opt.frontend.table_warnings import as_integers, warn_of_regularizer
from tf_sparse_opt.gathering import gather, pool
from tf_sparse_opt.legacy import keras_private
from tf_sparse_opt.tables.pooling import COMBINERS

__all__ = ["Embedding", "EmbeddingBag"]


@keras_private.register
class Embedding(keras_private.Embedding):
    """An `Embedding` for Keras 2 that never reads, copies or casts the whole table.

    That also holds for a mirrored table. The arguments, masking and weight files are those of the
    stock layer.

    Example:

    >>> layer = tso.legacy.layers.Embedding(1_000_000, 8)
    >>> layer(tf.constant([[7, 999_999, 0]])).shape
    TensorShape([1, 3, 8])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._one_hot = bool(kwargs.get("use_one_hot_matmul"))
        if self.embeddings_regularizer is not None:
            warn_of_regularizer(self.name)
        if self._one_hot:
            warnings.warn(
                f"`use_one_hot_matmul` makes every step of layer '{self.name}' multiply by the "
                "whole table. Leave it out to read only the rows of the batch.",
                stacklevel=2,
            )

    def call(self, inputs: Any) -> Any:
        if self._one_hot:
            return super().call(inputs)
        inputs = as_integers(inputs, self.name, self.input_dim)
        if self.sparse and isinstance(inputs, tf.SparseTensor):
            rows = self._sparse_rows(inputs)
        else:
            rows = gather(self.embeddings, inputs)
            rows = tf.sparse.from_dense(rows) if self.sparse else rows
        return tf.cast(rows, self.compute_dtype)

    def _sparse_rows(self, ids: tf.SparseTensor) -> tf.SparseTensor:
        """Looks up sparse ids. The result has entries only where `ids` has one."""
        width = self.output_dim
        columns = tf.tile(tf.range(width, dtype=tf.int64), [tf.size(ids.values)])
        return tf.SparseTensor(
            tf.concat([tf.repeat(ids.indices, width, axis=0), columns[:, None]], axis=1),
            tf.reshape(gather(self.embeddings, ids.values), [-1]),
            tf.concat([ids.dense_shape, [width]], axis=0),
        )


@keras_private.register
class EmbeddingBag(Embedding):
    """`tso.layers.EmbeddingBag` with the arguments and results of TensorFlow Addons' layer.

    As in Addons, the default combiner is `"sum"`, and `mask_zero` leaves no id out.

    Example:

    >>> layer = tso.legacy.layers.EmbeddingBag(1_000_000, 8)
    >>> layer(tf.constant([[7, 999_999, 0]]), tf.constant([[0.5, 2.0, 0.0]])).shape
    TensorShape([1, 8])
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        combiner: str = "sum",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            input_dim,
            output_dim,
            embeddings_initializer,
            embeddings_regularizer,
            embeddings_constraint=embeddings_constraint,
            mask_zero=mask_zero,
            **kwargs,
        )
        self.combiner = check_choice("combiner", combiner, COMBINERS)
        if not {"input_shape", "batch_input_shape"} & kwargs.keys() and self.input_length is None:
            # `Embedding` makes up a shape, from which `Sequential` would make a float32 input and
            # round large ids. Without one, the input takes the dtype of the first batch.
            keras_private.forget_input_shape(self)

    def call(self, indices: Any, weights: Any = None) -> Any:
        indices = as_integers(indices, self.name, self.input_dim)
        rows = pool(self.embeddings, indices, weights, self.combiner, mask_zero=False)
        return tf.cast(rows, self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> tf.TensorShape:
        return tf.TensorShape(input_shape)[:-1].concatenate([self.output_dim])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "combiner": self.combiner}
