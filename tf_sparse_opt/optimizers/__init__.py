"""The Keras 3 optimizers, under the names that they have in `keras.optimizers`."""

from tf_sparse_opt.optimizers.family import (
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
from tf_sparse_opt.optimizers.loss_scale_optimizer import LossScaleOptimizer
from tf_sparse_opt.optimizers.split_optimizer import SplitOptimizer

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
    "SplitOptimizer",
]
