"""The options that every optimizer shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """The keywords of an optimizer that are no part of its rule, as the engine needs them."""

    #: The user's `idle_rows`, or the mode of engine/idle_rows.py that "auto" means for the class.
    idle_rows: str = "skip"
    #: The values of the rule's hyper-parameters and of `weight_decay`, by name. A value is None if
    #: it may change from step to step. The whole mapping is None for Keras 2, which cannot defer.
    fixed: Mapping[str, float | None] | None = None
    fused: bool | None = None
    l2: float = 0.0
    master_weights: bool = False
    clipvalue: float | None = None
    clipnorm: float | None = None
    global_clipnorm: float | None = None
    #: How many steps add up their gradients for one application of the rule.
    accumulation_steps: int = 1
    #: The momentum of the weights' moving average; None without `use_ema`.
    ema_momentum: float | None = None
    ema_overwrite_frequency: int | None = None
