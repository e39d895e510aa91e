"""`KeyedEmbedding` and `KeyedEmbeddingBag`."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.arguments import check_choice
from tf_sparse_opt.core.keys import PADDING
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.gathering import gather_prepared, pool
from tf_sparse_opt.layers import raw_keys
from tf_sparse_opt.layers.embedding_bag import check_weights_spec
from tf_sparse_opt.layers.keyed_lookup import KeyedLookup
from tf_sparse_opt.tables.lookup import to_dense
from tf_sparse_opt.tables.pooling import COMBINERS
from tf_sparse_opt.tables.stores.protocol import Preparation
from tf_sparse_opt.tf_compat import converters


@keras.saving.register_keras_serializable("tf_sparse_opt")
class KeyedEmbedding(KeyedLookup):
    """An embedding that is looked up by raw keys, and gives a key its row when training meets it.

    Keys may be a tensor, a `tf.RaggedTensor` or a `tf.SparseTensor`. Only a call with
    `training=True` admits keys, and a step that trains any other call raises. All keys without a
    row of their own share the *unknown row*, which starts from the initializer.

    The keys to evict are chosen from a sample of the rows: 16 for each new key, and at least 8,192.
    So the order of eviction is exact only in a table that small. In a larger one, an evicted key is
    among the sixteenth of the sample that the policy ranks lowest.

    Args:
        capacity: The most keys that have rows at one time.
        output_dim: The width of a row.
        embeddings_initializer: The distribution of new rows: one of Keras's uniform, normal or
            variance-scaling initializers, or a constant.
        key_dtype: `"int64"` or `"string"`.
        min_count: How often training must meet a key before the key gets a row.
        evict: Which keys make room in a full table. `"lru"`: those seen longest ago. `"lfu"`:
            those seen least often. `None`: no key does, and new ones share the unknown row.
        max_idle_steps: A key is evicted after more than this many consecutive steps without it.
            With `None`, keys do not expire.
        mask_key: The key that stands for padding. It gives zeros and is masked.
        seed: The initial row of a key depends only on this seed and the key.
        placement: As for `Embedding`.
        admit: With False, training gives no key a row, and trains those that have one. It is also
            an attribute; after changing it, `compile` again, as after changing `trainable`.
        **kwargs: The arguments of any Keras layer, such as `name` and `dtype`.

    Example:

    >>> layer = tso.layers.KeyedEmbedding(1000, 2, key_dtype="string")
    >>> _ = layer(tf.constant(["seen"]), training=True)
    >>> seen, never, other = layer(tf.constant(["seen", "never", "other"])).numpy().tolist()
    >>> seen == never, never == other
    (False, True)
    """

    def call(self, keys: Any, training: Any = None) -> Any:
        ids, preparation, is_unadmitted = self._ids(keys, training)
        rows = self._rows_of_any(ids, preparation)
        return self._unadmitted(rows) if is_unadmitted else rows

    @tf.autograph.experimental.do_not_convert
    def _rows_of_any(self, ids: Any, preparation: Preparation) -> Any:
        """The rows at dense, ragged or sparse ids. The gaps of sparse ids give zeros."""
        if isinstance(ids, tf.SparseTensor):
            return self._rows(to_dense(ids), preparation, has_padding=True)
        return tf.ragged.map_flat_values(self._rows, ids, preparation, self.mask_key is not None)

    def _rows(self, ids: Tensor, preparation: Preparation, has_padding: bool) -> Tensor:
        """The rows at dense ids. With `has_padding`, the id `PADDING` gives zeros."""
        rows = tf.cast(gather_prepared(self.embeddings, ids, preparation), self._row_dtype)
        if not has_padding:
            return rows
        rows = converters.without_bfloat16(rows)
        rows = tf.where(tf.not_equal(ids, PADDING)[..., None], rows, tf.zeros([], rows.dtype))
        return tf.cast(rows, self._row_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if (padding := self._policy.mask_key) is None:
            return None
        if isinstance(inputs, keras.KerasTensor):
            if inputs.sparse:
                return keras.KerasTensor(inputs.shape, "bool")
            # Older releases of Keras make the mask a part of the model's graph.
            return keras.ops.not_equal(inputs, self.mask_key)
        keys = self._checked(inputs)
        is_key = raw_keys.map_keys(lambda keys: tf.not_equal(keys, integer(padding)), keys)
        return to_dense(is_key) if isinstance(is_key, tf.SparseTensor) else is_key

    def compute_output_shape(self, keys_shape: Any) -> tuple[int | None, ...]:
        return (*keys_shape, self.output_dim)

    def compute_output_spec(self, keys: Any, training: Any = None) -> keras.KerasTensor:
        return self._output_spec(keys, self.compute_output_shape(keys.shape))


@keras.saving.register_keras_serializable("tf_sparse_opt")
class KeyedEmbeddingBag(KeyedLookup):
    """A `KeyedEmbedding` that pools the rows of each bag of keys.

    It is called as `EmbeddingBag` is: `layer(keys, weights=None)`.

    Args:
        combiner: `"sum"`, `"mean"` or `"sqrtn"`, as for `EmbeddingBag`.
        *args, **kwargs: As for `KeyedEmbedding`. A key that equals `mask_key` is not pooled, and
            its entry in `weights` is ignored.

    Example:

    >>> layer = tso.layers.KeyedEmbeddingBag(1000, 1, mask_key=0)
    >>> layer.assign([-7, 2**62], [[1.0], [2.0]])
    >>> print(layer(np.array([[-7, 2**62, 0]])).numpy())
    [[1.5]]
    """

    def __init__(self, *args: Any, combiner: str = "mean", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.combiner = check_choice("combiner", combiner, COMBINERS)

    def call(self, keys: Any, weights: Any = None, training: Any = None) -> Any:
        # Weights that do not fit would stop the lookup, which so must not write the new rows.
        ids, preparation, is_unadmitted = self._ids(keys, training, may_wait=weights is None)
        is_masked = self.mask_key is not None
        sums = pool(self.embeddings, ids, weights, self.combiner, is_masked, preparation)
        sums = tf.cast(sums, self._row_dtype)
        return self._unadmitted(sums) if is_unadmitted else sums

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, keys_shape: Any) -> tuple[int | None, ...]:
        return (*keys_shape[:-1], self.output_dim)

    def compute_output_spec(self, keys: Any, weights: Any = None, training: Any = None) -> Any:
        check_weights_spec(self.name, keys, weights)
        return self._output_spec(keys, self.compute_output_shape(keys.shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "combiner": self.combiner}

    @classmethod
    def _arguments_like(cls, embedding: keras.layers.Embedding) -> dict[str, Any]:
        return {"combiner": getattr(embedding, "combiner", "mean")}
