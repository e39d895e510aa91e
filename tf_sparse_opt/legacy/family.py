"""The public optimizers for Keras 2.

Each class joins the Keras 2 base class to a signature from `frontend/signatures`, which gives it
the constructor, docstring and rule that it shares with the Keras 3 class of the same name.
"""

from typing import Any

from tf_sparse_opt.core.ranges import NON_NEGATIVE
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
from tf_sparse_opt.legacy.base import SparseOptimizer
from tf_sparse_opt.legacy.keras_private import register as _register
from tf_sparse_opt.rules import nadam
from tf_sparse_opt.rules.base import Rule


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


@_register
class Adadelta(adadelta.AdadeltaSignature, SparseOptimizer):
    pass


@_register
class Adamax(adam.AdamaxSignature, SparseOptimizer):
    pass


@_register
class Lion(lion.LionSignature, SparseOptimizer):
    def __init__(
        self,
        learning_rate: Any = 0.0001,  # Keras 2's default, a tenth of Keras 3's.
        beta_1: Any = 0.9,
        beta_2: Any = 0.99,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, *args, **kwargs)


@_register
class Nadam(adam.NadamSignature, SparseOptimizer):
    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # In Keras 2's Nadam, `decay` sets how fast the momentum warms up. It does not lower the
        # learning rate, as it does in the other classes.
        schedule_decay = kwargs.pop("schedule_decay", kwargs.pop("decay", 0.004))
        super().__init__(learning_rate, beta_1, beta_2, epsilon, *args, **kwargs)
        self._schedule_decay = NON_NEGATIVE.check("schedule_decay", schedule_decay)

    def _make_rule(self) -> Rule:
        return nadam.Nadam(self._schedule_decay)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "decay": self._schedule_decay}
