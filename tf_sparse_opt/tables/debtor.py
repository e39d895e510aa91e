"""One deferring optimizer's side of one table.

A read needs the slots of whoever owes the steps, so while an optimizer has the table's seat, those
slots live in the backlog. A step first makes sure that its optimizer has the seat, and a traced
step does so before each call. Nothing is moved unless two optimizers, or two settings, take turns.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core import tf_private, tf_views
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.regions import Region
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.core.variables import beside
from tf_sparse_opt.rules.idle import Idle
from tf_sparse_opt.tables.ledger import Ledger, Seat

_NUMBERS = itertools.count(1)
_SHARED = "another optimizer trains it as well. Train it with one"


class Debtor:
    """`ledger` is None, and `obstacle` says why, for a variable that no optimizer can defer."""

    def __init__(
        self,
        parameter: Parameter,
        idle: Idle,
        ledger: Ledger | None,
        fused: bool | None,
        obstacle: str = "",
    ) -> None:
        self.number, self.name, self.roles = next(_NUMBERS), parameter.name, idle.roles
        self.ledger, self._obstacle, self._warned = ledger, obstacle, False
        self._homes = [
            {role: copy.state[name] for role, name in idle.roles.items()}
            for copy in parameter.copies()
        ]
        if ledger is not None:
            ledger.has_debtor, ledger.fused, ledger.last_stepper = True, fused, None
            for index, homes in enumerate(self._homes):
                for role, home in homes.items():
                    tf_views.view(home, _SlotGuard(self, ledger, index, role, tf_views.bare(home)))

    def admit(
        self, parameter: Parameter, raw: RawGradient | None, idle: Idle | None, terms: Hashable
    ) -> list[Parameter]:
        """The parameter's copies as this step treats them. Without `idle`, it must not defer."""
        if tf_private.in_saved_model():
            return parameter.copies()
        ledger, obstacle = self.ledger, self._obstacle_to(parameter, raw, idle)
        told = ledger is not None and ledger.convertible and not ledger.looked_up
        if idle and obstacle and isinstance(raw, Slices) and not told:
            self.warn(obstacle)
        if ledger is None or (obstacle and tf.executing_eagerly() and not ledger.backlogs):
            return parameter.copies()
        if not ledger.prepare():
            return parameter.copies()

        wanted = Seat(self.number, terms, idle, self._homes) if idle and not obstacle else None
        seat = self.claim(ledger, wanted)
        deferred = wanted is not None and seat == wanted
        if wanted and not deferred:
            self.warn("the same function also trains it in another way. Train it in one way")
        elif deferred and raw is not None and not isinstance(raw, Slices):
            self.warn(
                "its gradient is dense. For a tied softmax use `tso.layers.SampledSoftmax`, for an "
                "L2 regularizer `tso.convert(model)`, and otherwise read it with `tso.gather`"
            )
        elif deferred and ledger.read_whole:
            self.warn("the step reads all of it. Read it only with `tso.gather`")
        ledger.read_whole = False
        if seat is None or seat.debtor != self.number:
            return parameter.copies()
        return [
            replace(
                copy,
                state={**copy.state, **{name: backlog.slots[r] for r, name in self.roles.items()}},
                deferred=deferred,
            )
            for copy, backlog in zip(parameter.copies(), ledger.backlogs, strict=True)
        ]

    def claim(self, ledger: Ledger, seat: Seat | None) -> Seat | None:
        """Asks for a seat, or that nobody has one. Within one function, the first to ask has it."""
        claim = tf_private.hook_of(ledger) or _Claim(ledger, seat, self)
        conflict = (
            f"Two of the functions that this one calls step variable '{self.name}' under "
            '`idle_rows="defer"`, with different optimizers or settings. Call them one by one, or '
            'use `idle_rows="update"` for one of them.'
        )
        tf_private.before_each_call(ledger, claim, conflict)
        return claim.seat

    def flush(self) -> None:
        if self.ledger is not None:
            self.ledger.flush(tf_private.local_replica())

    def warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            warn_of_whole_steps(self.name, cause)

    def _obstacle_to(
        self, parameter: Parameter, raw: RawGradient | None, idle: Idle | None
    ) -> str | None:
        if self.ledger is None:
            return self._obstacle
        if not self.ledger.looked_up:
            return (
                "it is read by a stock lookup. Call `tso.convert(model)` before the first `fit` or "
                "`predict`, or read it with `tso.gather`"
            )
        if parameter.constraint is not None:
            return "it has a constraint. Remove that"
        if isinstance(raw, Slices) and raw.axis == 1:
            return "its gradient has columns. Keep what is looked up in rows"
        if idle and idle.roles != self.roles:
            return "the optimizer's slots changed after it was built. Use a new optimizer"
        return self.ledger.obstacle


def warn_of_whole_steps(name: str, cause: str) -> None:
    warnings.warn(
        f"`idle_rows=\"defer\"` brings all of variable '{name}' up to date on every such step, so "
        f"the results are right but the cost follows the size of the table: {cause}; or use "
        '`idle_rows="skip"`.',
        stacklevel=2,
    )


@dataclass(frozen=True)
class _Claim:
    ledger: Ledger
    seat: Seat | None
    debtor: Debtor = field(compare=False)

    def __call__(self) -> None:
        ledger, number = self.ledger, self.debtor.number
        if self.seat is not None:
            if ledger.last_stepper not in (None, number):
                self.debtor.warn(_SHARED)
            ledger.last_stepper = number
        ledger.give_seat(self.seat)


@dataclass(frozen=True, eq=False)
class _SlotGuard:
    """Stands between a slot and everyone but the step."""

    debtor: Debtor
    ledger: Ledger
    index: int
    role: str
    home: tf.Variable

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        with self.ledger.lock:
            if not self._may_have_moved():
                return stored(ids)
            backlog, ids = self.ledger.backlogs[self.index], tf.cast(ids, tf.int64)
            return backlog.slot_rows(self.debtor.number, self.role, self.home, ids)

    def whole(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        with self.ledger.lock:
            if not self._may_have_moved():
                return stored()
            if not tf.executing_eagerly():
                return rows(tf.range(self.home.shape[0], dtype=tf.int64))
            with beside(self.home):
                return tf.concat(list(map(rows, self.ledger.backlogs[self.index].chunks())), 0)

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        with self.ledger.lock:
            holder = self.home
            if self._may_have_moved():
                self.ledger.settle(self.index, ids)
                holder = self.ledger.backlogs[self.index].slots[self.role]
            Region(0, ids).write(holder, values)

    def before_write(self) -> tf.Variable | None:
        if not (self._may_have_moved() and self._is_own(self.debtor.claim(self.ledger, None))):
            return None
        self.ledger.flush(self.index)
        return self.ledger.backlogs[self.index].slots[self.role]

    def after_write(self) -> None:
        pass

    def may_ever_differ(self) -> bool:
        return self.ledger.prepare()

    def _may_have_moved(self) -> bool:
        if tf.executing_eagerly():
            return self._is_own(self.ledger.seat)
        return self.ledger.may_be_owed(self.index)

    def _is_own(self, seat: Seat | None) -> bool:
        return seat is not None and seat.debtor == self.debtor.number
