"""The options that every optimizer shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    #: As the user gave it, or a mode of engine/idle_rows.py that stands for the class's "auto".
    idle_rows: str = "skip"
    #: The rule's arguments and `weight_decay`, with None for each that may change within a trace.
    #: None for Keras 2, which cannot defer.
    fixed: Mapping[str, float | None] | None = None
    fused: bool | None = None
    l2: float = 0.0
    master_weights: bool = False
    clipvalue: float | None = None
    clipnorm: float | None = None
    global_clipnorm: float | None = None
    #: How many calls make one update.
    accumulation_steps: int = 1
    #: None without a moving average.
    ema_momentum: float | None = None
    ema_overwrite_frequency: int | None = None
