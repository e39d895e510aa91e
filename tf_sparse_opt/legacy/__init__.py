"""The optimizers and layers for Keras 2: `tf_keras`, or `tf.keras` in TensorFlow 2.15."""

from tf_sparse_opt.legacy import layers
from tf_sparse_opt.legacy.family import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Ftrl,
    LazyAdam,
    NovoGrad,
    RMSprop,
    RowwiseAdagrad,
    RowwiseAdam,
)
from tf_sparse_opt.legacy.loss_scale_optimizer import LossScaleOptimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Ftrl",
    "LazyAdam",
    "LossScaleOptimizer",
    "NovoGrad",
    "RMSprop",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "layers",
]
