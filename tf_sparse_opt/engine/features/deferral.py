"""Deferred steps: rows are caught up before they change, and the others have one more pending."""

from __future__ import annotations

from typing import Any

from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine.update import Feature, Update
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tables.table import Table


class Deferral(Feature):
    @staticmethod
    def applies(update: Update) -> bool:
        return update.parameter.idle_rows == "defer"

    def begin(self, update: Update, gate: Gate) -> None:
        pending, idle = Table.of(update.parameter.variable).pending, update.context.idle
        assert pending is not None and idle is not None
        self._backlog = pending.backlogs[update.parameter.copy]
        self._catch_up = self._backlog.begin_step(update.backend, idle, gate)

    def before_write(self, update: Update, region: Region, gate: Gate) -> None:
        if region.axis == 0 and update.backend.catches_up_in_update():
            update.catch_up = self._catch_up
        else:
            self._backlog.catch_up(update.backend, self._catch_up, region, gate)

    def end(self, update: Update, coefficients: Any, transform: Transform, gate: Gate) -> None:
        calls = update.context.calls
        self._backlog.add_step(self._catch_up.idle, coefficients, transform, calls, gate)


class Flushing(Feature):
    """A step that is not deferred first applies the table's pending steps, whoever the owner is."""

    @staticmethod
    def applies(update: Update) -> bool:
        options = update.context.options
        writes = (
            update.gradient or update.context.due is not None or options.ema_overwrite_frequency
        )
        return bool(writes) and update.parameter.idle_rows != "defer"

    def collect(self, update: Update) -> None:
        if pending := Table.of(update.parameter.variable).pending:
            pending.before_plain_step(update.parameter.copy)
