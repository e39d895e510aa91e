"""What the step and the tables ask of a back end."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.keys import Admission, KeyWeights, Policy
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule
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
    def update(self, rule: Rule, job: Job) -> None:
        """Applies the rule to the region's weights and their per-element and per-row slots."""


class Ungrouped(NamedTuple):
    raw: RawGradient
    parameter: Parameter
    #: Whether idle rows will be added.
    sweeps: bool


class Job(NamedTuple):
    """What a rule is to do to one variable."""

    parameter: Parameter
    coefficients: Any
    transform: Transform
    gate: Gate
    #: The steps before this one, which seed stochastic rounding.
    calls: Tensor | None = None
    #: If the step defers: the rows are first caught up, and get the stamp of this step.
    pending: Pending | None = None


class Backend(abc.ABC):
    """One way to read and update variables. It keeps no state."""

    #: Of the back ends that can serve a variable, that of the highest rank is chosen. Rank 0 is
    #: the one made of stock ops; the others are what `fused=True` asks for.
    rank: int

    @abc.abstractmethod
    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        """Why it cannot serve the variable in the function being traced, if it cannot.

        `rule` is None for a read. `insisted` is whether the user passed `fused=True`.
        """

    @abc.abstractmethod
    def lookup(self, variable: tf.Variable, ids: Tensor, axis: int) -> Tensor:
        """What one copy of a variable stores at these indices, which are in range."""

    def can_gather(self, variable: tf.Variable) -> bool:
        """Whether it has one op, for now, that checks ids, reads their rows and catches them up."""
        return False

    def gather(self, table: Parameter, ids: Tensor, pending: Pending | None) -> Tensor:
        """The rows at int64 ids of any shape. Its gradient for the table is `tf.IndexedSlices`."""
        raise NotImplementedError

    def can_pool(self, variable: tf.Variable, bags: Bags) -> bool:
        """Whether it has something better, for now, than looking up every row and then summing."""
        return False

    def pool(self, table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
        """The weighted sum of each bag's rows, caught up, in the dtype of the arithmetic.

        It checks the ids. Its gradient for the table is `tf.IndexedSlices`, without masked ids.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def admit(
        self, weights: KeyWeights, policy: Policy, keys: Tensor, exempt: Tensor, width: int
    ) -> Admission:
        """Stamps the known ones among a vector of keys, counts the others, and admits those due.

        `exempt` are distinct keys that need not wait for `min_count`. All back ends write the same
        bits, and admit keys in the order in which they first occur. A key that finds no room keeps
        its count.
        """

    @abc.abstractmethod
    def group(self, gradients: Sequence[Ungrouped]) -> list[Gradient]:
        """Checks the gradients of some variables of one device, and finds their duplicates."""

    @abc.abstractmethod
    def update(self, rule: Rule, jobs: Sequence[tuple[Gradient, Job]]) -> None:
        """`Gradient.update` for some distinct variables of one device."""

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
    def add_step(self, job: Job) -> None:
        """Follows the updates of a step that defers: sweeps, and notes the step for all other rows.

        A back end whose `update` does this too does nothing here.
        """

    @abc.abstractmethod
    def settle(self, pending: Pending, ids: Tensor) -> None:
        """Catches up distinct rows in place, whoever the owner is, and marks those at rest."""

    @abc.abstractmethod
    def gather_slot(self, pending: Pending, ids: Tensor, role: str) -> Tensor:
        """What `settle` would make of some rows of the owner's slot. It writes nothing."""
