"""One variable's share of a step on one device, and the hooks through which options join in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.protocol import Backend, Gradient, Job
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tf_compat import tf_private


@dataclass(frozen=True, eq=False)
class Source:
    """The gradient that reaches the rule.

    It comes in parts. There is one, except for an accumulated gradient under XLA, which is cut
    into chunks of a static size.
    """

    #: Sums a function over the parts. For one part, it returns whatever the function does.
    over_parts: Callable[[Callable[[Gradient], Any]], Any]
    #: Whether it had any entry before idle rows were added.
    is_nonempty: Callable[[], Gate]
    #: Whether it is applied.
    gate: Gate


@dataclass(eq=False)
class Update:
    context: Context
    parameter: Parameter
    backend: Backend
    #: The gradient of this call, as it came and with its duplicates found; None without one.
    raw: RawGradient | None
    gradient: Gradient | None = None
    #: Whether this call counts.
    gate: Gate = None
    features: list[Feature] = field(default_factory=list)
    #: None if the rule has nothing to do.
    source: Source | None = None
    #: If the step defers, the steps that its rows must get first.
    pending: Pending | None = None

    @property
    def includes_idle_rows(self) -> bool:
        """Whether each step visits the idle rows too."""
        return self.parameter.idle_rows == "update"

    @property
    def axis(self) -> int | None:
        """The axis along which this step visits the variable; None for all of it at once."""
        if self.gradient is not None:
            return self.gradient.region.axis
        return 0 if self.parameter.shape else None

    def before_write(self, region: Region, gate: Gate) -> None:
        """Whoever is about to change weights says so here."""
        for feature in self.features:
            feature.before_write(self, region, gate)


def batches(updates: Iterable[Update]) -> Iterable[list[Update]]:
    """The updates, by back end and device. Under XLA, where each has its own loop, one by one."""
    by_key: dict[Hashable, list[Update]] = {}
    is_alone = tf_private.in_xla()
    for update in updates:
        key = update if is_alone else (update.backend, update.parameter.variable.device)
        by_key.setdefault(key, []).append(update)
    return by_key.values()


class Feature:
    """What one option does in one update. The hooks are listed in the order of their calls."""

    @staticmethod
    def state(parameter: Parameter, options: Options) -> list[StateSpec]:
        """The variables that the optimizer must keep for it."""
        return []

    @staticmethod
    def applies(update: Update) -> bool:
        """Whether this update gets an instance, and so calls of the hooks below."""
        return False

    def collect(self, update: Update) -> None:
        """All checks have passed, and no norm is taken yet. It may replace `update.source`."""

    def begin(self, update: Update, gate: Gate) -> None:
        """The rule is about to be applied."""

    def before_write(self, update: Update, region: Region, gate: Gate) -> None:
        """The weights of a region are about to change."""

    def after_write(self, update: Update, region: Region, gate: Gate) -> None:
        """The rule has changed them."""

    def end(self, update: Update, job: Job) -> None:
        """The rule has been applied to every part."""

    def close(self, update: Update) -> None:
        """Every variable has been updated. Also called where the rule had nothing to do."""
