"""`Table`: a variable, and all that has an entry for each of its rows."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.bad_ids import BadIdRecord
from tf_sparse_opt.storage.shards import parts_of
from tf_sparse_opt.storage.variables import HOST, beside, copies, invalidate, renew_handles
from tf_sparse_opt.tables.deferred.pending_steps import PendingSteps
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.origin import open_control_flow
from tf_sparse_opt.tf_compat.private_variables import Private


class RowState(Protocol):
    """What one optimizer keeps for a table: slots, averages, waiting gradients and stamps."""

    def averages(self) -> list[tf.Variable]: ...

    def by_rows(self) -> list[tf.Variable]: ...

    def reset_rows(self, ids: Tensor) -> None: ...

    def renew_rows(self, ids: Tensor, sources: Tensor | None = None) -> None: ...

    def resize(self, variable: tf.Variable, kept: Tensor | None) -> Callable[[], None]:
        """Makes the state for a resized table. Returns the function that puts it in place."""


class Keys(Protocol):
    """What hands out the rows of a keyed table."""

    #: The `TapedLookups` that say whether its keys were admitted.
    lookups: Any
    #: The `Loader` that replaces the whole map.
    loader: Any

    def by_rows(self) -> list[tf.Variable]: ...

    def marked_rows(self) -> Tensor:
        """Those whose state the next step will renew. It looks at every row."""

    def end_step(self, state: RowState) -> None:
        """The step of that state's optimizer is about to write."""


@dataclass
class Usage:
    """What the lookups and steps so far have shown about a variable."""

    #: Whether anything reads or writes it by rows.
    by_rows: bool = False
    #: Whether a step was asked for `idle_rows="update"`, and so for a dense optimizer's very bits.
    updates_idle_rows: bool = False
    #: Whether a function may hold it that knows nothing of pending steps.
    has_plain_traces: bool = False
    #: The names of the traced branches and loop bodies that look it up, and hold no step.
    control_flow: set[str] = field(default_factory=set)
    #: For each constraint and axis met so far: the constraint, and whether it mixes slices.
    constraints: dict[Hashable, tuple[Any, bool]] = field(default_factory=dict)
    #: The topics of which its user has been warned.
    warned: set[str] = field(default_factory=set)
    #: Whether Keras 2 has loaded it from a file since its optimizer's last step.
    just_loaded: bool = False


class Table:
    """There is one for a variable and all its copies, and one for each of its shards.

    It keeps alive neither the variable nor an optimizer.
    """

    _by_variable: ClassVar[dict[int, Table]] = {}

    def __init__(self, variable: tf.Variable) -> None:
        self._variable, self._lock = weakref.ref(variable), threading.Lock()
        self._states: weakref.WeakSet[RowState] = weakref.WeakSet()
        self.usage = Usage()
        #: The deferred steps. None unless every use of the variable takes them into account.
        self.pending: PendingSteps | None = None
        #: Whether a Keras 3 layer of this package has it as its table.
        self.owned_by_layer = False
        #: Whether `convert` left it within reach of functions that were traced with a stock layer.
        self.keeps_stock_traces = False
        #: The devices that share out its rows, by its layer's `placement`. Empty if it has none.
        self.devices: tuple[str, ...] = ()
        #: The `fused` of the optimizer that was last built for it, which lookups follow too.
        self.fused: bool | None = None
        #: None unless it is looked up by keys.
        self.keys: Keys | None = None
        #: The step count of each optimizer of this package that was ever built for it.
        self.step_counters: list[tf.Variable] = []
        #: Where compiled steps keep its bad ids, and those of the tables that are used with it.
        self.bad_id_records: list[BadIdRecord] = []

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
        """The other variables whose rows go with its own."""
        holders: list[RowState | Keys] = [*self._states, *([self.keys] if self.keys else [])]
        return [variable for holder in holders for variable in holder.by_rows()]

    # Its layer, and its optimizers.

    def adopt(self, name: str) -> None:
        """A layer has just made the variable, or `cut_off_traces` has made it as good as new."""
        self.owned_by_layer = True
        for part in self.parts():
            part.owned_by_layer = True
            if part.pending is None and PendingSteps.can_hold(part.variable):
                part.pending = PendingSteps(part.variable, name, part.fused)

    def cut_off_traces(self) -> None:
        """Functions that were traced with the variable so far raise from now on."""
        self._retire()
        for old in renew_handles(self.variable):
            if kernels.fused_available():  # A scalar stops lookups, but not what broadcasts.
                with beside(old):  # A fresh tensor, since a gather would copy a shared one.
                    kernels.ops().tso_invalidate(old.handle, tf.logical_not(True))
        self.usage.has_plain_traces = self.keeps_stock_traces = False

    def track(self, name: str) -> None:
        """Lets a variable of no layer be deferred, unless that is known to be too late."""
        if self.pending is not None or self.owned_by_layer:
            return
        if tf_private.in_lasting_function():
            self.usage.has_plain_traces |= any(map(tf_private.is_captured, copies(self.variable)))
        with self._lock:
            if not self.usage.has_plain_traces and PendingSteps.can_hold(self.variable):
                self.pending = self.pending or PendingSteps(self.variable, name, self.fused)

    def attach(self, state: RowState, fused: bool | None) -> None:
        """An optimizer has been built for the table."""
        self._states.add(state)
        self.set_fused(fused)
        # The owner so far gets its slots back, so that they are freed with it.
        with tf.init_scope():
            for pending in self.pending_steps():
                pending.set_owner(None)

    def states(self) -> list[RowState]:
        """That of each optimizer of this package that is built for it."""
        return list(self._states)

    def note_loaded(self, state: RowState, source: Hashable) -> None:
        """An optimizer has been given its state. See tables/keys/loading.py for `source`."""
        if self.keys is not None:
            self.keys.loader.note_state(state, source)

    @property
    def has_optimizer(self) -> bool:
        """Whether one of this package's has been built for it."""
        return bool(self._states)

    def set_fused(self, fused: bool | None) -> None:
        for table in (self, *self.parts()):
            table.fused = fused
            if table.pending is not None:
                table.pending.fused = fused

    def pending_steps(self) -> list[PendingSteps]:
        return [part.pending for part in self.parts() if part.pending is not None]

    def private_variables(self) -> list[Private]:
        """Those that traced functions use with the table, and that are no part of a model."""
        deferred = (
            each for pending in self.pending_steps() for each in pending.private_variables()
        )
        return [*deferred, *(record.variable for record in self.bad_id_records)]

    # Writes, eagerly or in a traced function. `ids` are distinct.

    def assign_rows(self, ids: Tensor, values: Tensor) -> None:
        """Writes rows, and their averages, which would bring the old rows back."""
        stored = tf.cast(values, self.variable.dtype)
        for target in (self.variable, *(a for state in self._states for a in state.averages())):
            rows.write(target, ids, stored)

    def reset_rows(self, ids: Tensor, state: RowState | None = None) -> None:
        """Puts the rows' state back to its start: one optimizer's, or that of all."""
        for each in list(self._states) if state is None else [state]:
            each.reset_rows(ids)

    def clear_rows(self, ids: Tensor) -> None:
        """Makes the rows zero, and leaves no trace of them in any optimizer."""
        rows.write(self.variable, ids, tf.zeros([tf.size(ids), *self.variable.shape[1:]]))
        for state in list(self._states):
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
        moves = [state.resize(new, kept) for state in list(self._states)]

        def commit() -> None:
            self._retire()
            Table.of(new).step_counters += self.step_counters
            install()
            for move in moves:
                move()
            self._states.clear()
            for part in parts_of(old):
                invalidate(part)

        return commit

    def _retire(self) -> None:
        for part in self.parts():
            if part.pending is not None:
                part.pending.retire()
                part.pending = None

    # Lookups and steps.

    def reading(self) -> contextlib.AbstractContextManager[Any]:
        """The scope of a lookup's ops. A table on the host is read there, whoever asks."""
        on_host = self.devices == (HOST,) and not tf_private.in_saved_model()
        return tf.device(HOST) if on_host else contextlib.nullcontext()

    def note_lookup(self) -> None:
        self.note_use(by_rows=True)
        self.usage.control_flow |= open_control_flow()
        for graph in tf_private.traced_graphs():
            tf_private.once_per_graph(Table, weakref.WeakSet, graph).add(self)

    @staticmethod
    def looked_up() -> set[Table]:
        """The tables that the functions being traced have looked up so far."""
        graphs = tf_private.traced_graphs()
        return {t for g in graphs for t in tf_private.once_per_graph(Table, weakref.WeakSet, g)}

    def note_use(self, by_rows: bool) -> None:
        """A lookup or a step is about to use the variable."""
        if self.devices and tf_private.in_xla() and not tf_private.in_saved_model():
            raise ValueError(
                'XLA cannot reach a table with `placement="host"` or `"sharded"`. Compile with '
                "`jit_compile=False`, or compile only the part of the model after the lookups."
            )
        self.usage.by_rows |= by_rows
        self.usage.has_plain_traces |= self.pending is None and tf_private.in_lasting_function()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.usage.warned and not tf_private.in_saved_model():
            self.usage.warned.add(topic)
            warnings.warn(message, stacklevel=2)
