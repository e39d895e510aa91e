"""The Keras 3 optimizers, under the names that they have in `keras.optimizers`.

Any other name of that module, such as `schedules` or `Lamb`, is here too, and is Keras's own.
"""

import sys as _sys
from typing import Any as _Any

import keras as _keras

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

_sys.modules[f"{__name__}.schedules"] = _keras.optimizers.schedules


def get(identifier: _Any) -> _Any:
    """As `keras.optimizers.get`, but a name such as `"adam"` gives this package's class."""
    ours = {name.lower(): globals()[name] for name in __all__}
    kind = ours.get(identifier.lower()) if isinstance(identifier, str) else None
    return kind() if kind else _keras.optimizers.get(identifier)


def __getattr__(name: str) -> _Any:
    if name.startswith("_") or not hasattr(_keras.optimizers, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_keras.optimizers, name)
