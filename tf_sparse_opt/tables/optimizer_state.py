"""One optimizer's state for one variable, and what happens to it outside a step."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.precision import MASTER
from tf_sparse_opt.storage.regions import Region, along
from tf_sparse_opt.storage.shards import read_common, route, shards_of
from tf_sparse_opt.storage.variables import copies, on_device_of
from tf_sparse_opt.tables.deferred.slots import DeferredSlots
from tf_sparse_opt.tables.row_set import RowSet
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import compiled_calls, ordering, tf_private
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable


def cost_warning(parameter: Parameter) -> Callable[[str], None]:
    """Returns a function that warns, once for each cause, that steps visit all rows of a table.

    The function takes the cause, which must end in a remedy. It does not keep the variable alive.
    """
    table, name = Table.of(parameter.variable), parameter.name
    is_first = parameter.shard is None or parameter.shard.place == 0

    def warn(cause: str) -> None:
        if is_first:
            table.warn_once(
                cause,
                f"Steps cannot defer the idle rows of variable '{name}', so the results are right "
                f"but the cost follows the size of the table: {cause}; or pass "
                '`idle_rows="skip"`, under which idle rows stand still.',
            )

    return warn


class OptimizerState(abc.ABC):
    """One optimizer's slots and other state for one variable, which it resets and resizes.

    Each front end subclasses it to say how variables are created. `roles` maps each role in an idle
    step (see rules/idle.py) to the name of the slot that plays it.
    """

    def __init__(
        self, parameter: Parameter, specs: Sequence[StateSpec], roles: Mapping[str, str]
    ) -> None:
        self.parameter, self.specs, self._roles = parameter, specs, roles
        self._deferred: dict[int, DeferredSlots] = {}

    @staticmethod
    def all_of(variable: tf.Variable) -> list[OptimizerState]:
        """The variable's state in each of this package's optimizers that is built for it."""
        return [
            each for each in Table.of(variable).row_states() if isinstance(each, OptimizerState)
        ]

    @property
    def table(self) -> Table:
        return Table.of(self.parameter.variable)

    def attach(self, fused: bool | None) -> None:
        """Registers the state, and the optimizer's `fused` option, with the variable's table."""
        self.table.attach(self, fused)
        self.deferred_slots()

    def deferred_slots(self) -> list[DeferredSlots | None]:
        """Returns the `DeferredSlots` of each shard, or None for one that cannot be deferred."""
        if tf_private.in_saved_model():
            return [None]
        found: list[DeferredSlots | None] = []
        for number, shard in enumerate(self.parameter.shards()):
            pending = None if shard.overwrite else Table.of(shard.variable).pending
            known = self._deferred.get(number)
            if pending is not None and (known is None or known.pending is not pending):
                warn = cost_warning(shard)
                self._deferred[number] = DeferredSlots(shard, self._roles, pending, warn)
            found.append(None if pending is None else self._deferred[number])
        return found

    def averages(self) -> list[tf.Variable]:
        """The state variables that are moving averages of the weights."""
        return [self.parameter.state[spec.name] for spec in self.specs if spec.is_average]

    def by_rows(self) -> list[tf.Variable]:
        """The state variables that have an entry for each row."""
        return [self.parameter.state[spec.name] for spec in self.specs if spec.by_rows]

    def reset_rows(self, ids: Tensor) -> None:
        """Catches up some distinct rows, and gives their state its initial values."""
        _renew(self.parameter, [spec for spec in self.specs if spec.name != MASTER], ids)

    def renew_rows(self, ids: Tensor, sources: Tensor | None = None) -> None:
        """Resets all state of distinct rows that have new weights, their master weights too.

        With `sources`, the first of the rows take over the state of those other rows instead.
        """
        _renew(self.parameter, self.specs, ids, sources)

    def renewal(self, ids: Tensor, sources: Tensor, pads: bool) -> Callable[[Parameter], None]:
        """Prepares `renew_rows` for a step, and returns a function that does one copy or shard.

        The rows must be caught up already, as those are that a lookup has written since the last
        step. The function takes a copy whose `state` has the slots where the step finds them. With
        `pads` it also works in a compiled call.
        """
        if shards_of(self.parameter.variable) is None:
            by_shard = [(ids, sources)]
        elif not pads:
            self.renew_rows(ids, sources)
            return lambda copy: None
        else:
            # State may have to move between devices, which is rare and no compiled call can do.
            moves = tf.size(sources)
            heirs, ids = ids[:moves], ids[moves:]
            tf.cond(moves > 0, lambda: self.renew_rows(heirs, sources), lambda: None)
            _renew(self.parameter, (), ids)
            shards = (each.shard for each in self.parameter.shards() if each.shard)
            by_shard = [(route(ids, shard.of, shard.number)[0][1], None) for shard in shards]
        packed = [_packed(*each) for each in by_shard if pads]

        def renew(copy: Parameter) -> None:
            place = copy.shard.place if copy.shard else 0
            ids, sources = by_shard[place]
            with on_device_of(copy.variable):
                if tf_private.in_xla():
                    ids, sources = packed[place][:, 0], None if copy.shard else packed[place][:, 1]
                _renew(copy, self.specs, ids, sources)
                if isinstance(copy.state.get(self._roles.get("m", "")), PrivateVariable):
                    (pending,) = Table.of(copy.variable).pending_steps()
                    pending.backlogs[copy.copy].mark_rest(ids)

        return renew

    def resize(self, variable: tf.Variable, kept: Tensor | None) -> Callable[[], None]:
        """Copies the state for a resized table. Returns the function that puts it in place."""
        old, (new, specs) = self.parameter, self._fresh_for(variable)
        for spec in specs:
            if spec.by_rows:
                rows.copy_common(old.state[spec.name], new.state[spec.name], kept)
            elif not RowSet.has_state(old, spec.name):
                new.state[spec.name].assign(old.state[spec.name])
        for source, target in zip(RowSet.all_of(old), RowSet.all_of(new), strict=True):
            with on_device_of(target.header):
                target.copy_from(source, kept)
        fused = self.table.state.fused

        def commit() -> None:
            self._install(new)
            self.parameter, self.specs = new, specs
            self.attach(fused)

        return commit

    @abc.abstractmethod
    def _fresh_for(self, variable: tf.Variable) -> tuple[Parameter, Sequence[StateSpec]]:
        """Creates new state for another variable. Returns its parameter and its specs."""

    @abc.abstractmethod
    def _install(self, new: Parameter) -> None:
        """Gives the optimizer the state of that parameter, and frees the old state."""


def _packed(ids: Tensor, sources: Tensor | None) -> Tensor:
    """Returns the ids and any sources as the columns of one padded tensor."""
    columns = [ids]
    if sources is not None:
        missing = tf.fill([tf.size(ids) - tf.size(sources)], integer(rows.NO_ROW))
        columns.append(tf.concat([sources, missing], 0))
    return compiled_calls.padded([tf.stack(columns, 1)], [rows.NO_ROW])[0]


def _renew(
    parameter: Parameter, specs: Sequence[StateSpec], ids: Tensor, sources: Tensor | None = None
) -> None:
    """Carries out `OptimizerState.renew_rows` for a table, or for one copy or shard of it.

    Under XLA there are as many sources as ids, and `rows.NO_ROW` stands for none.
    """
    for spec in (spec for spec in specs if spec.by_rows):
        variable = parameter.state[spec.name]
        with on_device_of(copies(variable)[0]):
            rows.write(variable, ids, _new_state(variable, spec, ids, sources))
    for each in () if parameter.shard else RowSet.all_of(parameter):  # Shards share their sets.
        with on_device_of(each.header):
            inherits = None if sources is None else each.holds(sources)
            each.remove_rows(ids)
            if inherits is not None:
                each.add(Region(0, ids[: tf.size(inherits)], inherits), tf.reduce_any(inherits))


def _new_state(
    variable: tf.Variable, spec: StateSpec, ids: Tensor, sources: Tensor | None
) -> Tensor:
    """Returns the values that `_renew` writes to one state variable."""
    initial = tf.constant(spec.initial, spec.dtype)
    if sources is None:
        return tf.fill([tf.size(ids), *spec.shape[1:]], initial)
    if isinstance(variable, PrivateVariable):
        moved = Region(0, sources).read(variable)
    else:
        moved = ordering.finish_read(variable, read_common(variable, sources))
    if tf_private.in_xla():
        return tf.where(along(sources < rows.NO_ROW, 0, len(spec.shape)), moved, initial)
    fresh = tf.fill([tf.size(ids) - tf.size(sources), *spec.shape[1:]], initial)
    return tf.concat([moved, fresh], 0)
