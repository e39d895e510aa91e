"""Pooling bags of ids: dense, ragged and sparse ids, and their weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_sparse_opt.checks import after_checks, check_equal, with_shape_of
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import converters, tf_private, xla_ops

COMBINERS = ("sum", "mean", "sqrtn")


@dataclass(frozen=True, eq=False)
class Pooler:
    """Turns ids of any form into `Bags`, and has them pooled."""

    #: Returns a row for each bag, as `Table.pool` does.
    pool: Callable[[Bags], Tensor]
    #: The name of the table, for errors.
    name: str
    #: The dtype of the weights and of the result.
    dtype: tf.DType
    combiner: str
    mask_zero: bool

    def __call__(self, ids: Any, weights: Any = None) -> Any:
        kinds = [
            type(x).__name__ if isinstance(x, tf.RaggedTensor | tf.SparseTensor) else "dense"
            for x in (ids, weights)
        ]
        if weights is not None and kinds[0] != kinds[1]:
            raise ValueError(f"{self._must_fit()} Received: {kinds[0]} ids, {kinds[1]} weights")
        if isinstance(ids, tf.RaggedTensor):
            return self._of_ragged(ids, weights)
        if isinstance(ids, tf.SparseTensor):
            return self._of_sparse(ids, weights)
        return self._pooled(ids, None, weights)

    def _must_fit(self) -> str:
        return f"The weights for variable `{self.name}` must have the shape and form of the ids."

    def _of_ragged(self, ids: tf.RaggedTensor, weights: tf.RaggedTensor | None) -> Any:
        if weights is not None:
            with after_checks(check_equal(ids.row_splits, weights.row_splits, self._must_fit())):
                weights = tf.identity(weights.values)
        if ids.shape.rank > 2:
            return ids.with_values(self(ids.values, weights))
        return self._pooled(ids.values, tf.cast(ids.row_splits, tf.int64), weights)

    def _of_sparse(self, ids: tf.SparseTensor, weights: tf.SparseTensor | None) -> Tensor:
        places, values = _in_order(ids)
        if weights is not None:
            theirs, given = _in_order(weights)
            pairs = (places, ids), (theirs, weights)
            ours, theirs = (tf.concat([at, x.dense_shape], 0) for at, x in pairs)
            with after_checks(check_equal(ours, theirs, self._must_fit())):
                weights = tf.identity(given)
            if tf_private.in_xla():  # XLA cannot raise.
                fits = tf.reduce_all(tf.equal(ours, theirs))
                weights = tf.where(fits, tf.cast(weights, self.dtype), math.nan)
        outer = ids.dense_shape[:-1]
        bag_of = places // tf.maximum(ids.dense_shape[-1], 1)
        splits = tf.searchsorted(bag_of, tf.range(tf.reduce_prod(outer) + 1), out_type=tf.int64)
        pooled = self._pooled(values, splits, weights)
        result = tf.reshape(pooled, tf.concat([outer, tf.shape(pooled, tf.int64)[1:]], 0))
        result.set_shape(ids.shape[:-1].concatenate(pooled.shape[1:]))
        return result

    def _pooled(self, ids: Any, splits: Tensor | None, weights: Any) -> Tensor:
        ids = tf.cast(ids, tf.int64)
        if ids.shape.rank == 0:
            raise ValueError(f"The ids for variable `{self.name}` need an axis to pool.")
        if weights is not None:
            weights = self._checked(
                tf.cast(tf.convert_to_tensor(weights, dtype_hint=self.dtype), self.dtype), ids
            )
        if splits is not None:
            splits = converters.refused_by_onnx(
                splits,
                f"The ragged or sparse bags of variable `{self.name}` cannot be exported to ONNX. "
                "Pad them to one length, and mask the padding.",
            )
        bags = Bags(ids, splits, weights, self.mask_zero, combiner=self.combiner)
        return tf.cast(self.pool(bags), self.dtype)

    def _checked(self, weights: Tensor, ids: Tensor) -> Tensor:
        """Returns the weights, after checking that they have the shape of the ids."""
        if not weights.shape.is_compatible_with(ids.shape):
            raise ValueError(f"{self._must_fit()} Received: {weights.shape} and {ids.shape}")
        return with_shape_of(ids, weights, self._must_fit())


def _in_order(sparse: tf.SparseTensor) -> tuple[Tensor, Tensor]:
    """Returns the entries' places in the flattened tensor, in rising order, and their values."""
    is_compiled = tf_private.in_xla()  # XLA has no `tf.sparse.reorder`.
    sparse = sparse if is_compiled else tf.sparse.reorder(sparse)
    strides = tf.math.cumprod(sparse.dense_shape, exclusive=True, reverse=True)
    places = tf.reduce_sum(sparse.indices * strides, axis=1)
    if not is_compiled:
        return places, sparse.values
    places, order = xla_ops.sort_by_key(places, tf.range(tf.size(places)))
    return places, tf.gather(sparse.values, order)
