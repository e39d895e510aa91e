"""The Keras 3 optimizers, under the names that they have in `keras.optimizers`."""

from tf_sparse_opt.optimizers.family import (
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
from tf_sparse_opt.optimizers.loss_scale_optimizer import LossScaleOptimizer
from tf_sparse_opt.optimizers.split_optimizer import SplitOptimizer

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
    "SplitOptimizer",
]
