"""`idle_rows="defer"`: rows are caught up before they change; the others are owed the step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tf_sparse_opt.core.regions import Region
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.update import Feature, Update
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.tables.backlog import Backlog


def check(name: str, rule: Rule, options: Options, fixed: Mapping[str, float | None]) -> None:
    """Refuses an optimizer whose idle steps have no closed form."""
    idle = rule.idle()
    if idle is None:
        reason: str | None = "its idle steps have no closed form"
    elif options.l2 and not idle.takes_l2:
        reason = "with `l2` its idle steps have no closed form (with `weight_decay` they have)"
    elif options.ema_momentum is not None:
        reason = "with `use_ema` its idle steps have no closed form"
    else:
        reason = idle.objection(fixed)
    if reason:
        raise ValueError(
            f'{name} cannot use `idle_rows="defer"`: {reason}. `idle_rows="update"` gives the '
            "dense optimizer's results for any arguments, at the cost of a pass over the table."
        )


class Deferral(Feature):
    @staticmethod
    def applies(update: Update) -> bool:
        return update.parameter.deferred

    def begin(self, update: Update, gate: Gate) -> None:
        self._backlog = Backlog(update.parameter, update.context.rule, update.backend)
        self._backlog.sweep(gate)

    def before_write(self, update: Update, region: Region, gate: Gate) -> None:
        self._backlog.before_write(region, gate)

    def end(self, update: Update, coefficients: Any, transform: Transform, gate: Gate) -> None:
        self._backlog.add_step(coefficients, transform, gate)
