"""`idle_rows="defer"`: rows are caught up before they change; the others are owed the step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.regions import Region
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.update import Feature, Update
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.tables.table import Table


def obstacle(rule: Rule, options: Options, fixed: Mapping[str, float | None]) -> str | None:
    """Why an optimizer cannot defer, if so."""
    idle = rule.idle()
    if idle is None:
        return "its idle steps have no closed form"
    if options.l2 and not idle.takes_l2:
        return "with `l2` its idle steps have no closed form (with `weight_decay` they have)"
    if options.ema_momentum is not None:
        return "with `use_ema` its idle steps have no closed form"
    return idle.objection(fixed)


class Deferral(Feature):
    @staticmethod
    def applies(update: Update) -> bool:
        return update.parameter.deferred

    def begin(self, update: Update, gate: Gate) -> None:
        ledger, idle = Table.of(update.parameter.variable).ledger, update.context.idle
        assert ledger is not None and idle is not None
        self._backlog = ledger.backlogs[update.parameter.copy]
        self._catch_up = self._backlog.begin_step(update.backend, idle, gate)

    def before_write(self, update: Update, region: Region, gate: Gate) -> None:
        if region.axis == 0 and update.backend.catches_up_in_update():
            update.catch_up = self._catch_up
        else:
            self._backlog.catch_up(update.backend, self._catch_up, region, gate)

    def end(self, update: Update, coefficients: Any, transform: Transform, gate: Gate) -> None:
        self._backlog.add_step(self._catch_up.idle, coefficients, transform, gate)


class Settling(Feature):
    """A step that is not deferred first applies what the table is owed, by whichever optimizer."""

    @staticmethod
    def applies(update: Update) -> bool:
        options = update.context.options
        writes = (
            update.gradient or update.context.due is not None or options.ema_overwrite_frequency
        )
        return bool(writes) and not update.parameter.deferred

    def collect(self, update: Update) -> None:
        if ledger := Table.of(update.parameter.variable).ledger:
            ledger.flush(update.parameter.copy)
            if update.context.options.idle_rows != "defer" and not tf_private.in_saved_model():
                ledger.last_stepper = 0
