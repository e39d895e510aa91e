"""`Table`: a variable, and all that has an entry for each of its rows."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.core.keys import FIRST_STEP
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.bad_ids import BadIdRecord
from tf_sparse_opt.storage.shards import parts_of
from tf_sparse_opt.storage.variables import copies, invalidate, on_device_of, renew_handles
from tf_sparse_opt.tables.deferred.pending_steps import PendingSteps
from tf_sparse_opt.tables.keys.key_map import KeyMap
from tf_sparse_opt.tables.row_state import RowState
from tf_sparse_opt.tables.table_state import TableState, Tracking
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.origin import open_control_flow
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable

_Value = TypeVar("_Value")


class Table:
    """There is one `Table` for a variable with all its copies, and one for each of its shards.

    It keeps neither the variable nor an optimizer alive.
    """

    _by_variable: ClassVar[dict[int, Table]] = {}

    def __init__(self, variable: tf.Variable) -> None:
        self._variable, self._lock = weakref.ref(variable), threading.Lock()
        self._state = TableState()
        self._row_states: weakref.WeakSet[RowState] = weakref.WeakSet()
        self._pending: PendingSteps | None = None
        self._keys: KeyMap | None = None
        self._step_counters: list[tf.Variable] = []
        self._remembered: dict[Hashable, Any] = {}
        self.bad_id_records: list[BadIdRecord] = []

    @property
    def state(self) -> TableState:
        return self._state

    @property
    def pending(self) -> PendingSteps | None:
        """The steps that idle rows still lack. None if some read could miss them."""
        return self._pending

    @property
    def keys(self) -> KeyMap | None:
        """The map from keys to rows. None unless the table belongs to a keyed layer."""
        return self._keys

    def _change(self, **fields: Any) -> None:
        if any(getattr(self._state, name) != value for name, value in fields.items()):
            self._state = replace(self._state, **fields)

    @classmethod
    def of(cls, variable: Any) -> Table:
        """The table of a TensorFlow variable, or of the mirrored one of which it is a copy."""
        variable = tf_private.all_copies(variable)
        key = id(variable)
        if key not in cls._by_variable:
            cls._by_variable.setdefault(key, cls(variable))
            weakref.finalize(variable, cls._by_variable.pop, key, None)
        return cls._by_variable[key]

    @property
    def variable(self) -> tf.Variable:
        return self._variable()

    def parts(self) -> list[Table]:
        """The tables of its shards; without any, itself."""
        return list(map(Table.of, parts_of(self.variable)))

    def by_rows(self) -> list[tf.Variable]:
        """The other variables that have an entry for each of the table's rows."""
        of_optimizers = [variable for state in self._row_states for variable in state.by_rows()]
        return of_optimizers + (self._keys.by_rows() if self._keys else [])

    # What layers and optimizers tell the table.

    def place(self, devices: tuple[str, ...]) -> None:
        for table in (self, *self.parts()):
            table._change(devices=devices)

    def set_keys(self, keys: KeyMap) -> None:
        self._keys = keys

    def adopt(self, name: str) -> None:
        """A layer has just created the variable, or has called `cut_off_traces` for it."""
        for table in (self, *self.parts()):
            if not table.state.owned_by_layer:
                table._change(tracking=Tracking.OWNED)
        for part in self.parts():
            part._allow_deferral(name)

    def adopt_with_stock_traces(self) -> None:
        """`convert` has given the variable to a layer, and lets earlier traces go on reading it."""
        self._change(tracking=Tracking.OWNED_WITH_STOCK_TRACES)

    def cut_off_traces(self) -> None:
        """Makes every function that was traced with the variable so far raise when it is called."""
        self._retire()
        for old in renew_handles(self.variable):
            if kernels.fused_available():  # A scalar stops lookups, but not what broadcasts.
                with on_device_of(old):  # A fresh tensor, since a gather would copy a shared one.
                    kernels.ops().tso_invalidate(old.handle, tf.logical_not(True))
        self._change(tracking=Tracking.UNTRACKED)

    def track(self, name: str) -> None:
        """Lets steps defer a variable of no layer, unless a traced function reads it directly."""
        with self._lock:
            if self._state.tracking is not Tracking.UNTRACKED:
                return
            each = copies(self.variable) if tf_private.in_lasting_function() else ()
            if any(map(tf_private.is_captured, each)):
                self._change(tracking=Tracking.TRACED_DIRECTLY)
            elif self._allow_deferral(name):
                self._change(tracking=Tracking.GATHERED)

    def _allow_deferral(self, name: str) -> bool:
        if self._pending is None and PendingSteps.can_hold(self.variable):
            self._pending = PendingSteps(self.variable, name, self._state.fused)
        return self._pending is not None

    def watch_steps(self, counter: tf.Variable) -> None:
        """Keeps an optimizer's step count for `was_trained`, even after the optimizer is gone."""
        self._step_counters.append(counter)

    def was_trained(self) -> bool:
        """Whether one of this package's optimizers has stepped it; for a keyed table, any has."""
        has_key_steps = self._keys and self._keys.weights.read_header().step > FIRST_STEP
        return bool(has_key_steps) or any(counter.numpy() for counter in self._step_counters)

    def attach(self, state: RowState, fused: bool | None) -> None:
        """An optimizer has been built for the table."""
        self._row_states.add(state)
        self.set_fused(fused)
        # The owner so far gets its slots back, so that they are freed with it.
        with tf.init_scope():
            for pending in self.pending_steps():
                pending.set_owner(None)

    def row_states(self) -> list[RowState]:
        """That of each optimizer of this package that is built for it."""
        return list(self._row_states)

    def note_loaded(self, state: RowState, source: Hashable) -> None:
        """An optimizer has been given its state. See tables/keys/loading.py for `source`."""
        if self.keys is not None:
            self.keys.loader.note_state(state, source)

    @property
    def has_optimizer(self) -> bool:
        """Whether one of this package's has been built for it."""
        return bool(self._row_states)

    def set_fused(self, fused: bool | None) -> None:
        for table in (self, *self.parts()):
            table._change(fused=fused)
            if table.pending is not None:
                table.pending.fused = fused

    def pending_steps(self) -> list[PendingSteps]:
        return [part.pending for part in self.parts() if part.pending is not None]

    def private_variables(self) -> list[PrivateVariable]:
        """Those that traced functions use with the table, and that are no part of a model."""
        deferred = (
            each for pending in self.pending_steps() for each in pending.private_variables()
        )
        return [*deferred, *(record.variable for record in self.bad_id_records)]

    # Writes, eagerly or in a traced function. `ids` are distinct.

    def assign_rows(self, ids: Tensor, values: Tensor) -> None:
        """Writes rows, and their averages, which would bring the old rows back."""
        stored = tf.cast(values, self.variable.dtype)
        for target in (self.variable, *(a for state in self._row_states for a in state.averages())):
            rows.write(target, ids, stored)

    def reset_rows(self, ids: Tensor, state: RowState | None = None) -> None:
        """Puts the rows' state back to its start: one optimizer's, or that of all."""
        for each in list(self._row_states) if state is None else [state]:
            each.reset_rows(ids)

    def clear_rows(self, ids: Tensor) -> None:
        """Makes the rows zero, and leaves no trace of them in any optimizer."""
        rows.write(self.variable, ids, tf.zeros([tf.size(ids), *self.variable.shape[1:]]))
        for state in list(self._row_states):
            state.renew_rows(ids)

    def flush(self) -> None:
        """Applies all pending steps; within a replica, to its own copy."""
        for pending in self.pending_steps():
            pending.flush(tf_private.local_replica())

    def resize(
        self, new: tf.Variable, install: Callable[[], None], kept: Tensor | None = None
    ) -> Callable[[], None]:
        """Eagerly copies the rows into a variable of another size, and all their state likewise.

        That changes nothing. The function that it returns does: it calls `install`, which gives
        the layer its new variable, and frees the old memory. See `rows.copy_common` for `kept`.
        """
        old = self.variable
        rows.copy_common(old, new, kept)
        moves = [state.resize(new, kept) for state in list(self._row_states)]

        def commit() -> None:
            self._retire()
            Table.of(new)._step_counters += self._step_counters
            install()
            for move in moves:
                move()
            self._row_states.clear()
            for part in parts_of(old):
                invalidate(part)

        return commit

    def _retire(self) -> None:
        for part in self.parts():
            if part.pending is not None:
                part.pending.retire()
                part._pending = None

    # Lookups and steps.

    def reading(self) -> contextlib.AbstractContextManager[Any]:
        """The scope of a lookup's ops. A table on the host is read there, whoever asks."""
        on_host = self._state.devices == (HOST,) and not tf_private.in_saved_model()
        return tf.device(HOST) if on_host else contextlib.nullcontext()

    def note_lookup(self) -> None:
        self.note_use(by_rows=True)
        self._change(control_flow=self._state.control_flow | open_control_flow())
        for graph in tf_private.traced_graphs():
            tf_private.once_per_graph(Table, weakref.WeakSet, graph).add(self)

    @staticmethod
    def looked_up() -> set[Table]:
        """The tables that the functions being traced have looked up so far."""
        graphs = tf_private.traced_graphs()
        return {t for g in graphs for t in tf_private.once_per_graph(Table, weakref.WeakSet, g)}

    def note_use(self, by_rows: bool) -> None:
        """A lookup or a step is about to use the variable."""
        state = self._state
        if state.devices and tf_private.in_xla() and not tf_private.in_saved_model():
            raise ValueError(
                'XLA cannot reach a table with `placement="host"` or `"sharded"`. Compile with '
                "`jit_compile=False`, or compile only the part of the model after the lookups."
            )
        self._change(by_rows=state.by_rows or by_rows)
        if state.tracking is Tracking.UNTRACKED and tf_private.in_lasting_function():
            self._change(tracking=Tracking.TRACED_DIRECTLY)

    def note_idle_rows_updated(self) -> None:
        self._change(updates_idle_rows=True)

    def note_enclosing_step(self) -> None:
        """A step is being traced. The branches and loops around it are not differentiated."""
        self._change(control_flow=self._state.control_flow - open_control_flow())

    def remember(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        """The result of `compute`, which is called only once for this table and key."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        return self._remembered[key]

    def has_warned(self, topic: str) -> bool:
        return topic in self._remembered

    def warn_once(self, topic: str, message: str) -> None:
        if not tf_private.in_saved_model():
            self.remember(topic, lambda: warnings.warn(message, stacklevel=2))
