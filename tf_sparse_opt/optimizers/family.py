"""The Keras 3 optimizers. Each gets its constructor and docstring from its signature."""

from tf_sparse_opt.frontend.signatures import (
    adadelta,
    adagrad,
    adam,
    ftrl,
    lion,
    novograd,
    rmsprop,
    sgd,
)
from tf_sparse_opt.optimizers.base import SparseOptimizer


class SGD(sgd.SGDSignature, SparseOptimizer):
    pass


class Adagrad(adagrad.AdagradSignature, SparseOptimizer):
    pass


class RowwiseAdagrad(adagrad.RowwiseAdagradSignature, SparseOptimizer):
    pass


class RMSprop(rmsprop.RMSpropSignature, SparseOptimizer):
    pass


class Adam(adam.AdamSignature, SparseOptimizer):
    pass


class AdamW(adam.AdamWSignature, SparseOptimizer):
    pass


class LazyAdam(adam.LazyAdamSignature, SparseOptimizer):
    pass


class RowwiseAdam(adam.RowwiseAdamSignature, SparseOptimizer):
    pass


class Ftrl(ftrl.FtrlSignature, SparseOptimizer):
    pass


class NovoGrad(novograd.NovoGradSignature, SparseOptimizer):
    pass


class Adadelta(adadelta.AdadeltaSignature, SparseOptimizer):
    pass


class Adamax(adam.AdamaxSignature, SparseOptimizer):
    pass


class Lion(lion.LionSignature, SparseOptimizer):
    pass


class Nadam(adam.NadamSignature, SparseOptimizer):
    pass
