"""The choice of `idle_rows` for a converted model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.rules.idle import Shrinking

_DENSE = "the dense optimizer's results"


def dense_mode(optimizer: SparseOptimizer, variables: Sequence[Any], l2: float) -> tuple[str, str]:
    """The cheapest mode with the dense optimizer's results, and what to tell the user about it."""
    moved = l2 or optimizer.l2 or optimizer.weight_decay or any(v.constraint for v in variables)
    if isinstance(optimizer._make_rule().idle(), Shrinking) and not moved:
        return "skip", f"{_DENSE}, since this rule never moves an idle row"
    return deferring_mode(optimizer, l2)


def deferring_mode(optimizer: SparseOptimizer, l2: float) -> tuple[str, str]:
    if reason := optimizer._obstacle_to_deferring(l2):
        return "update", (
            f"{_DENSE}, but each step visits every row, since {reason}. The flat choice is "
            '`tso.convert(model, idle_rows="skip")`, under which idle rows stand still'
        )
    return "defer", _DENSE
