"""The Keras 3 optimizers: each is a shared signature on the one base class."""

import keras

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

_register = keras.saving.register_keras_serializable("tf_sparse_opt")


@_register
class SGD(sgd.SGDSignature, SparseOptimizer):
    pass


@_register
class Adagrad(adagrad.AdagradSignature, SparseOptimizer):
    pass


@_register
class RowwiseAdagrad(adagrad.RowwiseAdagradSignature, SparseOptimizer):
    pass


@_register
class RMSprop(rmsprop.RMSpropSignature, SparseOptimizer):
    pass


@_register
class Adam(adam.AdamSignature, SparseOptimizer):
    pass


@_register
class AdamW(adam.AdamWSignature, SparseOptimizer):
    pass


@_register
class LazyAdam(adam.LazyAdamSignature, SparseOptimizer):
    pass


@_register
class RowwiseAdam(adam.RowwiseAdamSignature, SparseOptimizer):
    pass


@_register
class Ftrl(ftrl.FtrlSignature, SparseOptimizer):
    pass


@_register
class NovoGrad(novograd.NovoGradSignature, SparseOptimizer):
    pass


@_register
class Adadelta(adadelta.AdadeltaSignature, SparseOptimizer):
    pass


@_register
class Adamax(adam.AdamaxSignature, SparseOptimizer):
    pass


@_register
class Lion(lion.LionSignature, SparseOptimizer):
    pass


@_register
class Nadam(adam.NadamSignature, SparseOptimizer):
    pass
