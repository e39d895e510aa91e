"""Mirrored strategies under which Keras 3's `fit`, `evaluate` and `predict` work."""

from tf_sparse_opt.distribute.strategies import MirroredStrategy, MultiWorkerMirroredStrategy

__all__ = ["MirroredStrategy", "MultiWorkerMirroredStrategy"]
