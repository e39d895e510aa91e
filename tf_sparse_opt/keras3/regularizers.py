"""What a Keras regularizer amounts to."""

from __future__ import annotations

from typing import Any

from keras.regularizers import L1, L1L2, L2


def as_l2(regularizer: Any) -> float | None:
    """The optimizer's `l2` that has the same gradient; None if there is no such number."""
    if regularizer is None:
        return 0.0
    if type(regularizer) not in (L1, L2, L1L2) or vars(regularizer).get("l1"):
        return None
    return 2 * float(vars(regularizer).get("l2", 0))


def is_zero(regularizer: Any) -> bool:
    return as_l2(regularizer) == 0
