"""The Keras 2 optimizers: each is a shared signature on the one base class."""

from typing import Any

from tf_sparse_opt.frontend.signatures import adagrad, adam, ftrl, novograd, rmsprop, sgd
from tf_sparse_opt.legacy.base import SparseOptimizer
from tf_sparse_opt.legacy.keras_private import register as _register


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
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) > 5:  # In Keras 2, `name` is the sixth argument.
            args, kwargs["name"] = args[:5] + args[6:], args[5]
        super().__init__(*args, **kwargs)


@_register
class NovoGrad(novograd.NovoGradSignature, SparseOptimizer):
    pass
