"""Each module here makes sparse updates and pooled steps in the libraries of one environment."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

RATE, EPSILON = 0.01, 1e-7
#: The hidden layers of the DLRM, which take the products of all pairs of its bags.
HIDDEN = (128, 64)


@dataclass
class Contestant:
    """A table of ones, its optimizer and its state."""

    #: Turns ids and values into the library's gradient. Not timed.
    gradient: Callable[[np.ndarray, Any], Any]
    #: Turns NumPy values into the library's tensor, which all batches share.
    tensor: Callable[[np.ndarray], Any]
    step: Callable[[Any], Any]
    weights: Callable[[], np.ndarray]


@dataclass
class Pooled:
    """Tables of ones whose bags are summed, with their optimizer."""

    #: From ids of shape [batches, tables, bags, length] and the gradient of the bags, of shape
    #: [tables, bags, width], makes the library's inputs. Not timed.
    batches: Callable[[np.ndarray, np.ndarray], list[Any]]
    #: Looks up, pools, goes backward and updates. Returns the bags.
    step: Callable[[Any], Any]
    #: Gives those as [bags, tables * width].
    as_array: Callable[[Any], np.ndarray]
    #: What lies in the memory of the deferred tables and their slots.
    stored: Callable[[], Iterable[np.ndarray]] = tuple


@dataclass(frozen=True)
class Keyed:
    """A pooled table by raw key, with Adagrad."""

    tensor: Callable[[np.ndarray], Any]
    #: Takes bags of keys, and their gradient.
    step: Callable[[Any, Any], Any]
    #: The keys admitted so far.
    admitted: Callable[[], int]
