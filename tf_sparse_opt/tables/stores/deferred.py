"""The store for rows that may lack some idle steps, which every use must take into account."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.portable.rows import with_pending_steps
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import copies
from tf_sparse_opt.storage.whole_values import move_in_chunks
from tf_sparse_opt.tables.deferred.pending_steps import PendingSteps
from tf_sparse_opt.tables.stores.local import LocalStore
from tf_sparse_opt.tf_compat import tf_private, tf_views


def allow_deferral(variable: tf.Variable, name: str, fused: bool | None) -> PendingSteps | None:
    """Gives each copy of the variable a `DeferredStore`, and returns their pending steps.

    Returns None for a variable whose steps cannot be deferred, such as one on a parameter server.
    """
    has_rows = all(variable.shape or [0])
    is_float = variable.dtype.is_floating and variable.dtype.size > 1
    if not (has_rows and is_float and all(map(_can_guard, copies(variable)))):
        return None
    steps = PendingSteps(variable, name, fused)
    for index, copy in enumerate(copies(variable)):
        tf_views.view(copy, DeferredStore(copy, steps, index))
    move_in_chunks(variable)
    return steps


def _can_guard(copy: tf.Variable) -> bool:
    guard = tf_views.guard_of(copy)
    return tf_views.can_view(copy) if guard is None else isinstance(guard, DeferredStore)


class DeferredStore(LocalStore):
    """The store of one copy of a table whose steps can be deferred, and that copy's guard.

    As a guard it sees every use of the variable but the optimizer's step:

    - A read returns the rows as they would be by now, and writes nothing.
    - A write first catches up the rows that it may change.
    - A traced function does both from the backlog's variables, so it is right whenever it runs.
    """

    deferrable = True

    def __init__(self, copy: tf.Variable, steps: PendingSteps, index: int) -> None:
        super().__init__(copy, steps.fused)
        self._steps, self._index = steps, index

    def _backend(self, name: str) -> Backend:
        return self._steps.backend(self._index)

    def pending(self) -> Pending | None:
        if not self._steps.may_have_steps(self._index):
            return None
        return self._steps.backlogs[self._index].for_reading()

    # The methods of `tf_views.Guard`.

    def rows(self, stored: Callable[[Tensor], Tensor], ids: Any) -> Tensor:
        pending = self.pending()
        if pending is None or not tf.convert_to_tensor(ids).dtype.is_integer:
            return stored(ids)  # TensorFlow refuses ids that are no integers.
        table = pending.table
        return self._backend(table.name).lookup(table, tf.cast(ids, tf.int64), pending, stored)

    def dense(self, stored: Callable[[], Tensor], rows: Callable[[Tensor], Tensor]) -> Tensor:
        self._steps.had_dense_read |= tf_private.under_tape() and not tf_private.in_dry_run()
        if (pending := self.pending()) is None:
            return stored()
        # Chunks need no large temporaries, but forward mode has no derivative for them.
        if tf.executing_eagerly() and not tf_private.has_tangent(pending.table.variable):
            return tf.concat([rows(ids) for ids in self._steps.backlogs[self._index].chunks()], 0)
        return with_pending_steps(pending, None, stored())

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        self._steps.before_outside_write(self._index, ids)
        self._steps.forget_projection(self._index)
        Region(0, ids).write(self._variable(), values)

    def before_write(self) -> None:
        self._steps.before_outside_write(self._index)
        self._steps.forget_projection(self._index)

    def after_write(self) -> None:
        pass
