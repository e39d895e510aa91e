"""One optimizer's state for one variable, and what happens to it outside a step."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.precision import MASTER
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.shards import read_common
from tf_sparse_opt.storage.variables import copies, on_device_of
from tf_sparse_opt.tables.deferred.slots import DeferredSlots
from tf_sparse_opt.tables.row_set import RowSet
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private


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
        self._write_rows(ids, [spec for spec in self.specs if spec.name != MASTER], None)

    def renew_rows(self, ids: Tensor, sources: Tensor | None = None) -> None:
        """Resets all state of distinct rows that have new weights, their master weights too.

        With `sources`, the first of the rows take over the state of those other rows instead.
        """
        self._write_rows(ids, self.specs, sources)

    def _write_rows(self, ids: Tensor, specs: Sequence[StateSpec], sources: Tensor | None) -> None:
        for spec in (spec for spec in specs if spec.by_rows):
            variable = self.parameter.state[spec.name]
            with on_device_of(copies(variable)[0]):
                initial = tf.constant(spec.initial, spec.dtype)
                values = tf.fill([tf.size(ids), *spec.shape[1:]], initial)
                if sources is not None:
                    first = tf.range(tf.size(sources))
                    values = rows.replaced(values, first, read_common(variable, sources))
            rows.write(variable, ids, values)
        for each in RowSet.all_of(self.parameter):
            with on_device_of(each.header):
                heirs = None if sources is None else ids[: tf.size(sources)][each.holds(sources)]
                each.remove_rows(ids)
                if heirs is not None:
                    each.add(Region(0, heirs), tf.size(heirs) > 0)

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
