"""Each module here makes one sparse update of a table in the libraries of one environment."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

RATE, EPSILON = 0.01, 1e-7


@dataclass
class Contestant:
    """A table of ones, its optimizer and its state."""

    #: Turns ids and values into the library's gradient. Not timed.
    gradient: Callable[[np.ndarray, Any], Any]
    #: Turns NumPy values into the library's tensor, which all batches share.
    tensor: Callable[[np.ndarray], Any]
    step: Callable[[Any], Any]
    weights: Callable[[], np.ndarray]
