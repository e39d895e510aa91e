"""The optimizers and layers for Keras 2: `tf_keras`, or `tf.keras` in TensorFlow 2.15."""

from tf_sparse_opt.legacy import layers
from tf_sparse_opt.legacy.family import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    LazyAdam,
    Lion,
    Nadam,
    NovoGrad,
    RMSprop,
    RowwiseAdagrad,
    RowwiseAdam,
)
from tf_sparse_opt.legacy.loss_scale_optimizer import LossScaleOptimizer

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "LazyAdam",
    "Lion",
    "LossScaleOptimizer",
    "Nadam",
    "NovoGrad",
    "RMSprop",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "layers",
]
