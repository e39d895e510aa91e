"""Keras 3 layers whose forward pass and gradient cost only what the batch touches."""

from tf_sparse_opt.layers.embedding import Embedding
from tf_sparse_opt.layers.embedding_bag import EmbeddingBag
from tf_sparse_opt.layers.partial_fc import PartialFC

__all__ = ["Embedding", "EmbeddingBag", "PartialFC"]
