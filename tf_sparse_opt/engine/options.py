"""The options that every optimizer shares."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    idle_rows: str = "skip"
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
