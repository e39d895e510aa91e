"""One variable's part of a step on one device, and the hooks through which options join in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.protocol import Backend, Gradient, Job
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tf_compat import tf_private


@dataclass(frozen=True, eq=False)
class Source:
    """The gradient that reaches the rule: that of this step, or an accumulated one.

    The gradient comes in one part, except that under XLA an accumulated one is cut into chunks of a
    static size.
    """

    #: Calls a function on each part, and sums the results. With one part, the result is returned as
    #: it is, so it need not be a number.
    over_parts: Callable[[Callable[[Gradient], Any]], Any]
    #: Returns whether the gradient had any entry, not counting zeros that were added for idle rows.
    is_nonempty: Callable[[], Gate]
    #: Whether the rule is applied in this step.
    gate: Gate


@dataclass(eq=False)
class Update:
    """The work of one step on one copy of a variable. Its fields are filled in as the step goes."""

    context: Context
    parameter: Parameter
    backend: Backend
    #: This step's gradient as it was given; None if there is none.
    raw: RawGradient | None
    #: `raw`, after the back end has found its duplicates.
    gradient: Gradient | None = None
    #: Whether the step is taken, and not skipped.
    gate: Gate = None
    #: An instance of each feature that applies to this update.
    features: list[Feature] = field(default_factory=list)
    #: The gradient that reaches the rule; None if the rule has nothing to do.
    source: Source | None = None
    #: If the step defers: the table's pending steps, which touched rows must get before the rule.
    pending: Pending | None = None
    #: For a keyed table: resets the optimizer state of the rows that have passed to new keys.
    renew: Callable[[Parameter], None] | None = None
    #: For a shard in a compiled call, which cannot reach the host: the values of the rule's
    #: per-variable slots. The step replaces them by the new values.
    host_slots: list[Tensor] | None = None

    @property
    def includes_idle_rows(self) -> bool:
        """Whether the rule is applied to every row, with a zero gradient for the idle ones."""
        return self.parameter.idle_rows == "update"

    @property
    def axis(self) -> int | None:
        """0 if this step writes the variable by rows, 1 if by columns, and None if as a whole."""
        if self.gradient is not None:
            return self.gradient.region.axis
        return 0 if self.parameter.shape else None

    @property
    def variable_slots(self) -> list[tf.Variable]:
        """The rule's slots that hold one number for the whole variable, such as NovoGrad's `v`."""
        return [self.parameter.state[name] for name in self.context.rule.slot_names("variable")]

    def before_write(self, region: Region, gate: Gate) -> None:
        """Tells each feature that the weights of a region are about to change."""
        for feature in self.features:
            feature.before_write(self, region, gate)


def batches(updates: Iterable[Update]) -> Iterable[list[Update]]:
    """Groups the updates that one call of a back end can serve: those of one back end and device.

    Under XLA each update is alone in its batch, since it may need its own loop over chunks.
    """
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
        """Lists the optimizer state that the option needs for this parameter."""
        return []

    @staticmethod
    def applies(update: Update) -> bool:
        """Whether the option acts on this update. Only then are the hooks below called."""
        return False

    def collect(self, update: Update) -> None:
        """Called after the checks and before norms are measured. It may replace `update.source`."""

    def begin(self, update: Update, gate: Gate) -> None:
        """Called once before the rule is applied."""

    def before_write(self, update: Update, region: Region, gate: Gate) -> None:
        """Called before the weights of a region change, by the rule or by another feature."""

    def after_write(self, update: Update, region: Region, gate: Gate) -> None:
        """Called after the rule has changed the weights of a region."""

    def end(self, update: Update, job: Job) -> None:
        """Called once after the rule has been applied to every part of the gradient."""

    def close(self, update: Update) -> None:
        """Called after all variables are written, even if the rule left `update.parameter` out."""
