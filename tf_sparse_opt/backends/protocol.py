"""What the step and the tables ask of a back end."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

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

#: A function that returns the rows at some ids.
RowReader: TypeAlias = Callable[[Tensor], Tensor]


class Gradient(abc.ABC):
    """One variable's gradient in a back end's own form. It acts as if duplicates were summed."""

    #: The part of the variable that the gradient touches.
    region: Region
    #: Ops that raise if it does not fit its variable. Nothing may be written before they ran.
    checks: list[Any]
    #: The number of slices that it came with, if it is sparse and the number is static.
    length: int | None = None
    #: Whether it lies in a state variable, which `update` leaves zeroed.
    clears_itself = False

    @abc.abstractmethod
    def with_idle_rows(self, parameter: Parameter) -> Gradient:
        """Returns the gradient as one of the whole variable, with zeros for idle rows."""

    @abc.abstractmethod
    def is_finite(self, parameter: Parameter) -> Tensor: ...

    @abc.abstractmethod
    def square_sum(self, parameter: Parameter, transform: Transform) -> Tensor:
        """Returns the squared norm of the gradient after `transform`, in float64."""

    @abc.abstractmethod
    def update(self, rule: Rule, job: Job) -> None:
        """Applies the rule to the region's weights and their per-element and per-row slots."""


class Ungrouped(NamedTuple):
    """A gradient as it comes from the front end, before its duplicates are found."""

    raw: RawGradient
    parameter: Parameter
    #: Whether the step will update idle rows too, by `with_idle_rows`.
    includes_idle_rows: bool


class Job(NamedTuple):
    """All that a back end needs, besides the rule and the gradient, to update one variable."""

    parameter: Parameter
    coefficients: Any
    transform: Transform
    gate: Gate
    #: The number of earlier steps, which seeds stochastic rounding.
    calls: Tensor | None = None
    #: The backlog, if the step defers. Touched rows are then first caught up, and get this step's
    #: stamp.
    pending: Pending | None = None


class Backend(abc.ABC):
    """One way to read and update variables. It keeps no state."""

    #: Of the back ends that can serve a variable, that of the highest rank is chosen. Rank 0 is
    #: the one made of stock ops; the others are what `fused=True` asks for.
    rank: int

    @abc.abstractmethod
    def obstacle(self, variable: tf.Variable, rule: Rule | None, insisted: bool) -> str | None:
        """Returns why it cannot serve the variable in the function being traced, or None.

        `rule` is None for a read. `insisted` is whether the user passed `fused=True`.
        """

    @abc.abstractmethod
    def lookup(
        self,
        table: Parameter,
        ids: Tensor,
        pending: Pending | None,
        stored: RowReader | None = None,
    ) -> Tensor:
        """Carries out `Store.read` for one copy or one shard of a table.

        A view passes `stored`, which gathers rows as they lie in memory. The ids then need no
        check of their own, since the caller expects what TensorFlow's gather does with them.
        """

    @abc.abstractmethod
    def pool(self, table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
        """Carries out `Store.pool` for one copy or one shard. Masked ids get no gradient."""

    @abc.abstractmethod
    def admit(
        self, weights: KeyWeights, policy: Policy, keys: Tensor, exempt: Tensor, width: int
    ) -> Admission:
        """Counts the sightings in a vector of keys, and admits the keys that are due.

        `exempt` are distinct keys that need not wait for `min_count`. All back ends write the same
        bits, and admit keys in the order in which they first occur. A key that finds no room keeps
        its count. The key map's header is brought up to date.
        """

    @abc.abstractmethod
    def group(self, gradients: Sequence[Ungrouped]) -> list[Gradient]:
        """Checks the gradients of some variables of one device, and finds their duplicates."""

    @abc.abstractmethod
    def update(self, rule: Rule, jobs: Sequence[tuple[Gradient, Job]]) -> None:
        """Does `Gradient.update` for some distinct variables of one device."""

    @abc.abstractmethod
    def waiting(
        self, name: str, parameter: Parameter, region: Region, includes_idle_rows: bool
    ) -> Gradient:
        """Returns the accumulated gradient that lies in a region of the state variable `name`."""

    @abc.abstractmethod
    def average(
        self,
        parameter: Parameter,
        average: tf.Variable,
        region: Region,
        fractions: Sequence[Tensor],
        gate: Gate,
        overwrite: bool,
    ) -> None:
        """Moves a moving average towards the weights. With `overwrite`, the weights then take it.

        `fractions` says what fraction of the old average is kept: it has a tensor for the rows and,
        in a matrix, one for the columns. An element keeps the larger of its two fractions.
        """

    @abc.abstractmethod
    def add_step(self, job: Job) -> None:
        """Ends a step that defers: sweeps, and records one more pending step for idle rows.

        A back end whose `update` has done that already does nothing here.
        """

    @abc.abstractmethod
    def settle(self, pending: Pending, ids: Tensor) -> None:
        """Catches up distinct rows in place, whichever optimizer defers. Notes those at rest."""

    @abc.abstractmethod
    def gather_slot(self, pending: Pending, ids: Tensor, role: str) -> Tensor:
        """Returns rows of the deferring optimizer's slot, caught up. It writes nothing."""
