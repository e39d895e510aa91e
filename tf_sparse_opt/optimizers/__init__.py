"""The Keras 3 optimizers, under the names that they have in `keras.optimizers`.

Every other public name of `keras.optimizers`, such as `schedules` or `Lamb`, can be used through
this module too, and gives Keras's own object.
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

_CLASSES = {name.lower(): globals()[name] for name in __all__}
for _kind in _CLASSES.values():
    _keras.saving.register_keras_serializable("tf_sparse_opt")(_kind)

# This makes `from tf_sparse_opt.optimizers.schedules import ...` work.
_sys.modules[f"{__name__}.schedules"] = _keras.optimizers.schedules


def get(identifier: _Any) -> _keras.Optimizer:
    """Works like `keras.optimizers.get`, but a name such as `"adam"` gives our optimizer."""
    kind = _CLASSES.get(identifier.lower()) if isinstance(identifier, str) else None
    return kind() if kind else _keras.optimizers.get(identifier)


def __getattr__(name: str) -> _Any:
    if name.startswith("_") or not hasattr(_keras.optimizers, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_keras.optimizers, name)
