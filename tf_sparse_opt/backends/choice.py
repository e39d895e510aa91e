"""The choice of a variable's back end, made when a function is traced."""

from __future__ import annotations

import functools
import importlib
import pkgutil

import tensorflow as tf

from tf_sparse_opt import backends
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage.variables import copies
from tf_sparse_opt.tf_compat import tf_private


@functools.cache
def _by_rank() -> list[Backend]:
    folders = (module.name for module in pkgutil.iter_modules(backends.__path__) if module.ispkg)
    found = [importlib.import_module(f"{backends.__name__}.{name}").BACKEND for name in folders]
    return sorted(found, key=lambda backend: -backend.rank)


def choose(
    variable: tf.Variable, name: str, rule: Rule | None = None, fused: bool | None = None
) -> Backend:
    """Returns the back end of the highest rank that can serve every copy of the variable.

    `fused` is the optimizer's option. If it is True and only stock ops can serve, a step raises.
    A read, for which `rule` is None, takes the stock ops.
    """
    *own_kernels, stock_ops = _by_rank()
    # A custom op in a saved function would make the SavedModel unloadable without this package.
    if fused is False or tf_private.in_saved_model():
        return stock_ops
    reasons = []
    for backend in own_kernels:
        obstacles = (backend.obstacle(copy, rule, bool(fused)) for copy in copies(variable))
        reason = next(filter(None, obstacles), None)
        if reason is None:
            return backend
        reasons.append(reason)
    if fused and rule is not None:
        raise ValueError(
            f"`fused=True`, but the fused kernel cannot update variable '{name}'. "
            f"{' '.join(reasons)} With `fused=None`, the portable path takes over where needed."
        )
    return stock_ops
