"""Keras 3 layers whose forward pass and gradient cost only what the batch touches."""

from tf_sparse_opt.layers import converted as converted  # So that Keras can load its class.
from tf_sparse_opt.layers.embedding import Embedding
from tf_sparse_opt.layers.embedding_bag import EmbeddingBag
from tf_sparse_opt.layers.keyed_embedding import KeyedEmbedding, KeyedEmbeddingBag
from tf_sparse_opt.layers.partial_fc import PartialFC
from tf_sparse_opt.layers.sampled_softmax import SampledSoftmax

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "KeyedEmbedding",
    "KeyedEmbeddingBag",
    "PartialFC",
    "SampledSoftmax",
]
