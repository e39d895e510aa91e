"""What the step and the tables ask of a back end."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import Idle
from tf_sparse_opt.storage import precision
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region


class Gradient(abc.ABC):
    """The gradient of one variable, which acts as if its duplicates were summed."""

    #: The elements that it touches.
    region: Region
    #: Ops that raise if it does not fit its variable. Nothing may be written before they ran.
    checks: list[Any]
    #: The number of slices that it came with, if it is sparse and the number is static.
    length: int | None = None
    #: Whether it lies in a state variable, which `update` leaves zeroed.
    clears_itself = False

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
        catch_up: CatchUp | None = None,
    ) -> None:
        """Applies the rule to the region's weights and their per-element and per-row slots."""


@dataclass(frozen=True, eq=False)
class Pending:
    """The idle steps that one copy of a table has yet to get. See rules/idle.py."""

    table: Parameter
    #: For each row, its place in `factors`; and a slot for each role. A variable that is not in
    #: use has a single row of zeros.
    stamps: tf.Variable
    slots: Mapping[str, tf.Variable]
    factors: Tensor
    #: Whether "stamps" and each role are in use: a bool if that is known, else an int64 0 or 1.
    in_use: Mapping[str, bool | Tensor]
    #: The number of steps since the last flush, and the optimizer's count at the last of them.
    steps: Tensor
    last_step: Tensor

    def rounding_key(self) -> Tensor | None:
        return precision.rounding_key(self.table, self.last_step)


class CatchUp(NamedTuple):
    """A catch-up of the rows of an update, which then get this stamp."""

    pending: Pending
    idle: Idle
    stamp: Tensor


class Backend(abc.ABC):
    """One way to read and update variables. It keeps no state."""

    #: Of the back ends that can serve a variable, that of the highest rank is chosen. Rank 0 is
    #: the one made of stock ops; the others are what `fused=True` asks for.
    rank: int

    @abc.abstractmethod
    def catches_up_in_update(self) -> bool:
        """Whether `Gradient.update` by rows takes a `catch_up`, and so saves a pass over them."""

    @abc.abstractmethod
    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        """Why it cannot serve the variable in the function being traced, if it cannot.

        `rule` is None for a read. `insisted` is whether the user passed `fused=True`.
        """

    @abc.abstractmethod
    def lookup(self, variable: tf.Variable, ids: Tensor, axis: int) -> Tensor:
        """What one copy of a variable stores at these indices, which are in range."""

    def can_pool(self, variable: tf.Variable, bags: Bags) -> bool:
        """Whether it has something better, for now, than looking up every row and then summing."""
        return False

    def pool(self, table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
        """The weighted sum of each bag's rows, caught up, in the dtype of the arithmetic.

        It checks the ids. Its gradient for the table is `tf.IndexedSlices`, without masked ids.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def group(self, raw: RawGradient, parameter: Parameter, sweeps: bool) -> Gradient:
        """Checks a gradient and finds its duplicates. With `sweeps`, idle rows will be added."""

    @abc.abstractmethod
    def waiting(self, name: str, parameter: Parameter, region: Region, sweeps: bool) -> Gradient:
        """The gradient that lies in a region of the parameter's state variable `name`."""

    @abc.abstractmethod
    def average(
        self,
        parameter: Parameter,
        average: tf.Variable,
        region: Region,
        shares: Sequence[Tensor],
        gate: Gate,
        overwrite: bool,
    ) -> None:
        """Moves an average towards the weights, and with `overwrite` the weights onto it.

        `shares` has a tensor for the rows and, in a matrix, one for the columns. An element keeps
        the larger of its two shares.
        """

    @abc.abstractmethod
    def catch_up(self, pending: Pending, ids: Tensor, stamp: Tensor, gate: Gate) -> None:
        """Applies to distinct rows the factors that their stamps pick, and stamps them anew."""

    @abc.abstractmethod
    def caught_up(self, pending: Pending, ids: Tensor, stored: Tensor) -> Tensor:
        """What `catch_up` would make of the rows `stored` at `ids`, which have any shape.

        It writes nothing, and passes a gradient on to `stored` as if those were up to date.
        """
