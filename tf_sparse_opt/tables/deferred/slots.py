"""Where one optimizer's slots lie, for a table whose steps can be deferred.

A read of the table needs the deferring optimizer's slots, so these move into the table's backlog. A
step that defers first makes its optimizer the deferring one, and a step that does not defer first
takes its slots back. A traced step does that before each call. Nothing moves unless two optimizers,
or two settings of one, take turns.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends import portable
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.idle import Idle
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region, gated
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.storage.whole_values import move_in_chunks
from tf_sparse_opt.tables.deferred.backlog import Backlog
from tf_sparse_opt.tables.deferred.pending_steps import DeferringOptimizer, Flush, PendingSteps
from tf_sparse_opt.tf_compat import call_hooks, tf_private, tf_views


class DeferredSlots:
    """One optimizer's slots for one table, which lie in its own variables or in the backlog.

    `roles` maps each role in an idle step to the name of its slot. `warn` is called with the cause
    if a step has to visit every row.
    """

    def __init__(
        self,
        parameter: Parameter,
        roles: Mapping[str, str],
        pending: PendingSteps,
        warn: Callable[[str], None],
    ) -> None:
        self.number, self.name, self.roles = next(pending.numbers), parameter.name, roles
        self.pending, self.warn = pending, warn
        self._slots = [
            {role: copy.state[name] for role, name in roles.items()} for copy in parameter.copies()
        ]
        for index, slots in enumerate(self._slots):
            for role, slot in slots.items():
                tf_views.view(slot, SlotGuard(self, index, role, tf_views.unguarded_alias(slot)))
        for slot in parameter.state.values():
            move_in_chunks(slot)

    def for_step(self, parameter: Parameter, idle: Idle | None, terms: Hashable) -> list[Parameter]:
        """Returns the parameter's copies, each with the slots where this step will find them.

        With `idle`, the step asks to defer by that closed form, and with the hyper-parameters
        `terms`.
        """
        wanted = DeferringOptimizer(self.number, terms, idle, self._slots) if idle else None
        optimizer = self.claim(wanted)
        deferring = call_hooks.hook_of(self.pending)
        if (wanted and optimizer != wanted) or (deferring and deferring.slots is not self):
            self.warn("the same function also trains it in another way. Train it in one way")
            parameter = replace(parameter, idle_rows="update") if wanted else parameter
        elif wanted and self.pending.had_dense_read:
            self.warn("the step reads all of it. Read it only with `tso.gather`")
        self.pending.had_dense_read = False
        if optimizer is None:
            return parameter.copies()
        return [
            replace(c, state={**c.state, **{n: backlog.slots[r] for r, n in self.roles.items()}})
            for c, backlog in zip(parameter.copies(), self.pending.backlogs, strict=True)
        ]

    def claim(self, wanted: DeferringOptimizer | None) -> DeferringOptimizer | None:
        """Asks to become the deferring optimizer `wanted`, or with None to stop deferring.

        Within one traced function the first request holds. Returns the request that holds, which is
        None if the slots are in the optimizer's own variables.
        """
        is_taken = call_hooks.hook_of(self.pending) or call_hooks.hook_of(Flush(self.pending))
        claim = call_hooks.hook_of(self) or _Claim(self, None if is_taken else wanted)
        claim.run() if tf.executing_eagerly() else claim.nest()
        return claim.optimizer

    def is_deferring(self) -> bool:
        """Whether this optimizer is the deferring one now, so that its slots are in the backlog."""
        return self.pending.optimizer is not None and self.pending.optimizer.number == self.number


@dataclass(frozen=True)
class _Claim:
    """The call hook that moves an optimizer's slots to where a traced function expects them."""

    slots: DeferredSlots
    optimizer: DeferringOptimizer | None

    def nest(self) -> None:
        slots, pending = self.slots, self.slots.pending
        keys = (slots, pending) if self.optimizer else (slots,)
        # In a loop, an earlier step that relies on a flush before the call would come again.
        comes_again = self.optimizer and tf_private.in_loop() and call_hooks.hook_of(Flush(pending))
        if any(call_hooks.hook_of(key) not in (None, self) for key in keys) or (
            comes_again and call_hooks.hook_of(pending) is None
        ):
            raise ValueError(
                "This function calls others that were traced earlier, and that step variable "
                f"'{slots.name}' in different ways: with other optimizers or settings, or with a "
                "sparse and a dense gradient. One of them defers its idle rows. Call this function "
                'before those, or pass `idle_rows="update"` to each optimizer.'
            )
        for key in keys:
            call_hooks.before_each_call(key, self)

    def run(self) -> None:
        slots, pending = self.slots, self.slots.pending
        pending.check_current()
        if (
            pending.optimizer is not None
            and not slots.is_deferring()
            and pending.backlogs[0].has_steps()
        ):
            slots.warn("another optimizer trains it as well. Train it with one")
        if self.optimizer is not None or slots.is_deferring():
            pending.set_deferring_optimizer(self.optimizer)


@dataclass(frozen=True, eq=False)
class SlotGuard:
    """The guard of one copy of a slot, which sends each use to where the slot lies now.

    A traced function that takes no step cannot know whether that is the optimizer's own variable or
    the backlog. So it uses both, and in the wrong one touches only the first row.
    """

    slots: DeferredSlots
    index: int
    role: str
    own: tf.Variable

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        with self.slots.pending.lock:
            if not self._may_have_moved():
                return stored(ids)
            backlog, ids = self._backlog(), tf.cast(ids, tf.int64)
            if self._is_known():
                backend = self.slots.pending.backend(self.index, outside_step=True)
                return backlog.slot_rows(backend, self.role, ids)
            # The kernel would raise if the backlog turned out not to hold such a slot.
            rows = backlog.slot_rows(portable.BACKEND, self.role, ids)
            moved = backlog.holds_slots_of(self.slots.number)
            own = Region(0, ids * tf.cast(~moved, tf.int64)).read(self.own)
            return tf.where(moved, rows, own)

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        with self.slots.pending.lock:
            if not self._may_have_moved():
                return stored()
            if not tf.executing_eagerly():
                return rows(tf.range(self.own.shape[0], dtype=tf.int64))
            with on_device_of(self.own):
                return tf.concat(list(map(rows, self._backlog().chunks())), 0)

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        with self.slots.pending.lock:
            if not self._may_have_moved():
                Region(0, ids).write(self.own, values)
                return
            self.slots.pending.before_outside_write(self.index, ids)
            backlog = self._backlog()
            if self._is_known():
                # Mark the rows as moving first, in case the write is interrupted.
                if self.role == "m" and tf.executing_eagerly():
                    backlog.mark_rest(ids, may_rest=False)
                Region(0, ids).write(backlog.slots[self.role], values)
            else:
                moved = backlog.holds_slots_of(self.slots.number)
                for variable, holds in ((backlog.slots[self.role], moved), (self.own, ~moved)):
                    region = Region(0, ids * tf.cast(holds, tf.int64))
                    region.write(variable, gated(holds, values, region.read(variable)))
            if self.role == "m":
                backlog.mark_rest(ids)

    def before_write(self) -> tf.Variable | None:
        if not self._stays_in_backlog():
            return None
        self.slots.pending.before_outside_write(self.index)
        return self._backlog().slots[self.role]

    def after_write(self) -> None:
        if self.role == "m" and self._stays_in_backlog():
            self._backlog().mark_rest()

    def _stays_in_backlog(self) -> bool:
        """Asks for the slots back. Returns True if a function that also defers prevents that."""
        return bool(self._may_have_moved() and self.slots.claim(None))

    def _backlog(self) -> Backlog:
        backlog = self.slots.pending.backlogs[self.index]
        backlog.declare_use()
        return backlog

    def _may_have_moved(self) -> bool:
        """Whether the slot is in the backlog or, in a trace, may be there when that runs."""
        if tf.executing_eagerly():
            return self.slots.is_deferring()
        if not tf_private.in_lasting_function():
            return False
        return not self._is_known() or self.slots.claim(None) is not None

    def _is_known(self) -> bool:
        """Whether it is certain where the slot lies: eagerly, or after the function's `claim`."""
        return bool(tf.executing_eagerly()) or call_hooks.hook_of(self.slots) is not None
