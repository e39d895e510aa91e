"""What a step does about pending steps: it either adds one to them, or flushes them first."""

from __future__ import annotations

from tf_sparse_opt.backends.protocol import Job
from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine.update import Feature, Update
from tf_sparse_opt.tables.table import Table


class Deferral(Feature):
    """Has touched rows caught up before the rule, and notes one more pending step for the rest."""

    @staticmethod
    def applies(update: Update) -> bool:
        return update.parameter.idle_rows == "defer"

    def begin(self, update: Update, gate: Gate) -> None:
        pending, idle = Table.of(update.parameter.variable).pending, update.context.idle
        assert pending is not None and idle is not None
        update.pending = pending.backlogs[update.parameter.copy].for_step(idle)

    def end(self, update: Update, job: Job) -> None:
        update.backend.add_step(job)


class Flushing(Feature):
    """Before a step that does not defer, applies the steps that any optimizer has left pending."""

    @staticmethod
    def applies(update: Update) -> bool:
        may_apply_rule = update.gradient is not None or update.context.due is not None
        may_write = may_apply_rule or bool(update.context.options.ema_overwrite_frequency)
        return may_write and update.parameter.idle_rows != "defer"

    def collect(self, update: Update) -> None:
        if pending := Table.of(update.parameter.variable).pending:
            pending.before_plain_step(update.parameter.copy)
