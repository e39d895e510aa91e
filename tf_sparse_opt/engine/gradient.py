"""What the step needs of a gradient, whichever path carries it."""

from __future__ import annotations

import abc
from typing import Any

from tf_sparse_opt.engine.parameter import Parameter
from tf_sparse_opt.engine.regions import Gate, Region
from tf_sparse_opt.engine.transform import Transform
from tf_sparse_opt.rules.base import Rule, Tensor


class Gradient(abc.ABC):
    """The gradient of one variable, which acts as if its duplicates were summed."""

    #: The elements that it touches.
    region: Region
    #: Ops that raise if it does not fit its variable. Nothing may be written before they ran.
    checks: list[Any]
    #: The number of slices that it came with, if it is sparse and the number is static.
    length: int | None = None

    @abc.abstractmethod
    def with_idle_rows(self, parameter: Parameter) -> Gradient:
        """The same gradient over the whole variable, zero where it had no entry."""

    @abc.abstractmethod
    def is_finite(self, parameter: Parameter) -> Tensor: ...

    @abc.abstractmethod
    def square_sum(self, parameter: Parameter, transform: Transform) -> Tensor:
        """The squared norm after `transform`, in float64."""

    @abc.abstractmethod
    def update(
        self,
        parameter: Parameter,
        rule: Rule,
        coefficients: Any,
        transform: Transform,
        gate: Gate,
        rounding_key: Tensor | None = None,
    ) -> None:
        """Applies the rule to the region's weights and their per-element and per-row slots."""
