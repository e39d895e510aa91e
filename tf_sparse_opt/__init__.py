"""Exact, fast sparse optimizers for huge embedding tables in TensorFlow and Keras.

The optimizers and layers here are for Keras 3; those in `legacy` are for Keras 2. Importing the
package registers its classes for loading, for each Keras that is installed.
"""

import contextlib as _contextlib
import importlib as _importlib
import typing as _typing

from tf_sparse_opt import _keras_version
from tf_sparse_opt.core.slices import ColumnSlices
from tf_sparse_opt.gathering import gather
from tf_sparse_opt.kernels import fused_available

__all__ = ["ColumnSlices", "fused_available", "gather"]

if _typing.TYPE_CHECKING or _keras_version.HAS_KERAS_3:
    from tf_sparse_opt import callbacks, distribute, layers, optimizers
    from tf_sparse_opt.auditing.auditor import audit
    from tf_sparse_opt.checkpointing.manager import CheckpointManager
    from tf_sparse_opt.converting.converter import convert
    from tf_sparse_opt.optimizers import (
        SGD,
        Adadelta,
        Adagrad,
        Adam,
        Adamax,
        AdamW,
        Ftrl,
        LazyAdam,
        Lion,
        LossScaleOptimizer,
        Nadam,
        NovoGrad,
        RMSprop,
        RowwiseAdagrad,
        RowwiseAdam,
        SplitOptimizer,
    )
    from tf_sparse_opt.resizing import resize
    from tf_sparse_opt.serving.publisher import Publisher
    from tf_sparse_opt.warm_starting.starter import warm_start

    __all__ += [
        "SGD",
        "Adadelta",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "CheckpointManager",
        "Ftrl",
        "LazyAdam",
        "Lion",
        "LossScaleOptimizer",
        "Nadam",
        "NovoGrad",
        "Publisher",
        "RMSprop",
        "RowwiseAdagrad",
        "RowwiseAdam",
        "SplitOptimizer",
        "audit",
        "callbacks",
        "convert",
        "distribute",
        "layers",
        "optimizers",
        "resize",
        "warm_start",
    ]

# A missing or broken Keras 2 must not break this import. Whoever asks for `legacy` gets the error
# then, from `__getattr__`.
with _contextlib.suppress(Exception):
    from tf_sparse_opt import legacy as legacy

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name == "legacy":
            return _importlib.import_module("tf_sparse_opt.legacy")
        hint = ""
        if not _keras_version.HAS_KERAS_3 and not name.startswith("_"):
            hint = f". Keras 3 is not installed; the classes for Keras 2 are in {__name__}.legacy"
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
