"""`Table`: the one object through which a variable's rows are read, written and resized."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.portable.rows import checked, read_rows
from tf_sparse_opt.checks import first_bad, out_of_range, without_zeros
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.keys import FIRST_STEP
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.bad_ids import BadIdRecords
from tf_sparse_opt.storage.parameter import FLOAT_DTYPES
from tf_sparse_opt.storage.shards import Shards, parts_of
from tf_sparse_opt.storage.variables import copies, invalidate, on_device_of, renew_handles
from tf_sparse_opt.tables.deferred.pending_steps import PendingSteps
from tf_sparse_opt.tables.keys.key_map import KeyMap
from tf_sparse_opt.tables.row_state import RowState
from tf_sparse_opt.tables.stores.compiled import prepare
from tf_sparse_opt.tables.stores.computed import ComputedStore
from tf_sparse_opt.tables.stores.deferred import allow_deferral
from tf_sparse_opt.tables.stores.local import LocalStore
from tf_sparse_opt.tables.stores.protocol import UNPREPARED, Preparation, Store
from tf_sparse_opt.tables.table_state import TableState, Tracking
from tf_sparse_opt.tf_compat import tf_private, tf_views
from tf_sparse_opt.tf_compat.origin import open_control_flow
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable, export_with

_Value = TypeVar("_Value")


class Table:
    """Ties a variable to everything that has an entry for each of its rows.

    Layers and optimizers both talk to the table, and so need not know of each other. There is one
    `Table` for a variable with all its copies, and one for each shard. It keeps neither the
    variable nor an optimizer alive.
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
        self.bad_ids = BadIdRecords()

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
        """Returns the table of a TensorFlow variable. The copies of a mirrored one share it."""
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
        """The tables of this worker's shards. An unsharded table gives itself."""
        return list(map(Table.of, parts_of(self.variable)))

    def by_rows(self) -> list[tf.Variable]:
        """The other variables that have an entry for each of the table's rows."""
        of_optimizers = [variable for state in self._row_states for variable in state.by_rows()]
        return of_optimizers + (self._keys.by_rows() if self._keys else [])

    # Reads. These are the one way to a table's rows.

    def read(
        self,
        ids: Tensor,
        name: str,
        preparation: Preparation = UNPREPARED,
        variable: tf.Variable | None = None,
    ) -> Tensor:
        """Returns the rows at int64 ids of any shape. See `Store`.

        It reads the copy of the current replica, unless `variable` is one particular copy.
        """
        with self._lookup(ids, name):
            return self._prepared_store(preparation, variable).read(ids, name)

    def pool(self, bags: Bags, name: str, preparation: Preparation = UNPREPARED) -> Tensor:
        """Returns a row for each bag. See `Store`."""
        ids = bags.ids
        if tf_private.in_xla():  # The gradient has these very ids, so XLA checks them only once.
            ids = tf.reshape(ids, [-1])
            ids = without_zeros(ids) if bags.mask_zero else ids
        with self._lookup(ids, name):
            return self._prepared_store(preparation).pool(bags, name)

    def read_columns(self, ids: Tensor, name: str, axis: int, variable: tf.Variable) -> Tensor:
        """Returns the slices at int64 indices into another axis than the first."""
        copy = tf_private.local_copy(variable)

        def columns_at(ids: Tensor) -> Tensor:
            # This read shares the variable's memory, and lets go of it once the columns are taken.
            whole = copy.read_value() if tf_private.in_xla() else copy.read_value_no_copy()
            return tf.gather(whole, ids, axis=axis)

        with self._lookup(ids, name, axis):
            return checked(columns_at, ids, name, copy.shape, axis)

    def _prepared_store(self, preparation: Preparation, variable: Any = None) -> Store:
        """Returns the store for a lookup. Unless that is a compiled one, it prepares the rows."""
        copy = tf_private.local_copy(self.variable if variable is None else variable)
        store = self._store(copy)
        if (compiled := store.compiled(preparation)) is None:
            prepare(parts_of(copy), preparation)
        return compiled or store

    def _store(self, copy: tf.Variable) -> Store:
        guard = tf_views.guard_of(copy)
        if isinstance(guard, Shards):
            if tf_private.in_saved_model():  # In an export, the variable holds all rows itself.
                return LocalStore(copy, fused=False)
            tf_private.note_access(copy)
        if isinstance(guard, Store):
            return guard
        if guard is None and copy.dtype in FLOAT_DTYPES and copy.shape.is_fully_defined():
            return LocalStore(copy, self._state.fused)
        return ComputedStore(functools.partial(read_rows, copy), copy.shape)

    def _lookup(
        self, ids: Tensor, name: str, axis: int = 0
    ) -> contextlib.AbstractContextManager[Any]:
        """Records a lookup, and returns the scope for its ops: a host table is read on the host."""
        self.note_lookup()
        size = self.variable.shape[axis]
        self.watch_ids(ids, size, out_of_range(name, size, min(axis, 1)))
        on_host = self._state.devices == (HOST,) and not tf_private.in_saved_model()
        return tf.device(HOST) if on_host else contextlib.nullcontext()

    # Ids that are out of range under XLA, which cannot raise.

    def watch_ids(self, ids: Tensor, size: int, complaint: str, subject: str = "Index") -> None:
        """In a step under XLA, records the first int64 id that is out of range, for a later error.

        A function that may be exported is no step, and records nothing.
        """
        if tf_private.in_xla() and tf_private.in_step() and not tf_private.in_vectorized_map():
            self.keep_bad_id(first_bad(ids, size), complaint, subject, tf_private.under_tape())

    def keep_bad_id(
        self, bad_id: Tensor, complaint: str, subject: str = "Index", trains: bool = True
    ) -> None:
        """Has a result of `first_bad` reported later, in the error "<subject> <id> <complaint>"."""
        if tf_private.in_lasting_function():
            record = self.bad_ids.on_device(tf_private.local_copy(self.variable).device)
            export_with(self.variable, self.private_variables)
            record.note(bad_id, subject, complaint, trains)

    # What layers and optimizers tell the table.

    def place(self, devices: tuple[str, ...]) -> None:
        """Records the devices that the layer's `placement` has given to the table."""
        for table in (self, *self.parts()):
            table._change(devices=devices)

    def set_keys(self, keys: KeyMap) -> None:
        self._keys = keys

    def adopt(self, name: str) -> None:
        """Records that a layer owns the variable, and lets its steps be deferred.

        The layer must have just created the variable, or have called `cut_off_traces` for it.
        """
        for table in (self, *self.parts()):
            if not table.state.owned_by_layer:
                table._change(tracking=Tracking.OWNED)
        for part in self.parts():
            part._allow_deferral(name)

    def adopt_with_stock_traces(self) -> None:
        """Records that `convert` gave the variable to a layer, but left earlier traces working."""
        self._change(tracking=Tracking.OWNED_WITH_STOCK_TRACES)

    def cut_off_traces(self) -> None:
        """Makes every function that was traced with the variable so far raise when it is called."""
        self._retire()
        for old in renew_handles(self.variable):
            # The scalar behind the old handle makes lookups raise, but not ops that broadcast it.
            if kernels.fused_available():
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
        self._pending = self._pending or allow_deferral(self.variable, name, self._state.fused)
        return self._pending is not None

    def watch_steps(self, counter: tf.Variable) -> None:
        """Keeps an optimizer's step count for `was_trained`, even after the optimizer is gone."""
        self._step_counters.append(counter)

    def was_trained(self) -> bool:
        """Whether one of this package's optimizers has trained the table.

        For a keyed table, a step of any other optimizer counts too.
        """
        has_key_steps = self._keys and self._keys.weights.read_header().step > FIRST_STEP
        return bool(has_key_steps) or any(counter.numpy() for counter in self._step_counters)

    def attach(self, state: RowState, fused: bool | None) -> None:
        """Registers the state of an optimizer that has just been built for the table."""
        self._row_states.add(state)
        self.set_fused(fused)
        # The optimizer that has been deferring gets its slots back, to be freed with it.
        with tf.init_scope():
            for pending in self.pending_steps():
                pending.set_deferring_optimizer(None)

    def row_states(self) -> list[RowState]:
        """The state of each of this package's optimizers that is built for the table."""
        return list(self._row_states)

    def note_loaded(self, state: RowState, source: Hashable) -> None:
        """Tells the key map that an optimizer's state was loaded. See tables/keys/loading.py."""
        if self.keys is not None:
            self.keys.loader.note_state(state, source)

    @property
    def has_optimizer(self) -> bool:
        """Whether one of this package's optimizers is built for the table."""
        return bool(self._row_states)

    def set_fused(self, fused: bool | None) -> None:
        for table in (self, *self.parts()):
            table._change(fused=fused)
            if table.pending is not None:
                table.pending.fused = fused

    def pending_steps(self) -> list[PendingSteps]:
        """The pending steps of the table, or of each of this worker's shards."""
        return [part.pending for part in self.parts() if part.pending is not None]

    def private_variables(self) -> list[PrivateVariable]:
        """The variables that traced functions use with the table, but that no model holds."""
        deferred = (
            each for pending in self.pending_steps() for each in pending.private_variables()
        )
        return [*deferred, *(record.variable for record in self.bad_ids.records)]

    # Writes, eagerly or in a traced function. `ids` are distinct.

    def assign_rows(self, ids: Tensor, values: Tensor) -> None:
        """Writes rows. Their moving averages are written too, or they would undo the write."""
        stored = tf.cast(values, self.variable.dtype)
        for target in (self.variable, *(a for state in self._row_states for a in state.averages())):
            rows.write(target, ids, stored)

    def reset_rows(self, ids: Tensor, state: RowState | None = None) -> None:
        """Resets the optimizer state of some rows: in `state`, or by default in every optimizer."""
        for each in list(self._row_states) if state is None else [state]:
            each.reset_rows(ids)

    def clear_rows(self, ids: Tensor) -> None:
        """Makes the rows zero, and leaves no trace of them in any optimizer."""
        rows.write(self.variable, ids, tf.zeros([tf.size(ids), *self.variable.shape[1:]]))
        for state in list(self._row_states):
            state.renew_rows(ids)

    def flush(self) -> None:
        """Applies all pending steps. Within a replica, only that replica's copy gets them."""
        for pending in self.pending_steps():
            pending.flush(tf_private.local_replica())

    def resize(
        self, new: tf.Variable, install: Callable[[], None], kept: Tensor | None = None
    ) -> Callable[[], None]:
        """Eagerly copies the rows and their optimizer state into variables of another size.

        The table is unchanged until the returned function is called. That calls `install`, which
        must give the layer its new variable, and then frees the old memory. `kept` lists the old
        rows that become the first new ones; by default, rows keep their ids.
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
        """Drops the pending steps, after applying them, because the table moves to other memory."""
        for part in self.parts():
            if part.pending is not None:
                part.pending.retire()
                part._pending = None

    # Lookups and steps.

    def is_traced_otherwise(self, name: str, fused: bool | None) -> bool:
        """Whether the function being traced has read the table on another back end.

        The comparison is with the back end that an optimizer with this `fused` option would get.
        """
        variable = self.variable
        if not (self._state.by_rows and any(map(tf_private.is_captured, copies(variable)))):
            return False
        so_far = choose(variable, name, fused=self._state.fused)
        return so_far is not choose(variable, name, fused=fused)

    def note_lookup(self) -> None:
        """Records that the table is being looked up, and in which traced functions."""
        self.note_use(by_rows=True)
        self._change(control_flow=self._state.control_flow | open_control_flow())
        for graph in tf_private.traced_graphs():
            _looked_up_in(graph).add(self)

    @staticmethod
    def looked_up() -> set[Table]:
        """The tables that the functions being traced have looked up so far."""
        return {table for graph in tf_private.traced_graphs() for table in _looked_up_in(graph)}

    def note_use(self, by_rows: bool) -> None:
        """Records that a lookup or a step is about to use the variable, by rows or whole.

        Raises under XLA if the table is sharded or has `placement="host"`.
        """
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
        """Notes that the open branches and loops enclose a step, and so pad no gradient."""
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


def _looked_up_in(graph: tf.Graph) -> weakref.WeakSet[Table]:
    return tf_private.once_per_graph(Table, weakref.WeakSet, graph)
