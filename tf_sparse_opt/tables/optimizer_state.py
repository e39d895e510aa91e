"""What one optimizer keeps for one variable, outside a step: reset, resized or deferred."""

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
    """A function that tells once why steps visit all rows. It takes a cause that ends in a remedy.

    It does not keep the variable alive.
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
    """A front end says how its variables are made. `roles` are those of the rule's `Idle`."""

    def __init__(
        self, parameter: Parameter, specs: Sequence[StateSpec], roles: Mapping[str, str]
    ) -> None:
        self.parameter, self.specs, self._roles = parameter, specs, roles
        self._deferred: dict[int, DeferredSlots] = {}

    @staticmethod
    def all_of(variable: tf.Variable) -> list[OptimizerState]:
        """That of each optimizer of this package that is built for the variable."""
        return [
            each for each in Table.of(variable).row_states() if isinstance(each, OptimizerState)
        ]

    @property
    def table(self) -> Table:
        return Table.of(self.parameter.variable)

    def attach(self, fused: bool | None) -> None:
        self.table.attach(self, fused)
        self.deferred_slots()

    def deferred_slots(self) -> list[DeferredSlots | None]:
        """One for each shard; None where there can be no pending steps."""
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
        return [self.parameter.state[spec.name] for spec in self.specs if spec.is_average]

    def by_rows(self) -> list[tf.Variable]:
        return [self.parameter.state[spec.name] for spec in self.specs if spec.by_rows]

    def reset_rows(self, ids: Tensor) -> None:
        """`ids` are distinct. The rows first get their pending steps."""
        self._write_rows(ids, [spec for spec in self.specs if spec.name != MASTER], None)

    def renew_rows(self, ids: Tensor, sources: Tensor | None = None) -> None:
        """The same for rows that have new weights. The first ones take the state of `sources`."""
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
        """The parameter around another variable, with new state; and the specs of that."""

    @abc.abstractmethod
    def _install(self, new: Parameter) -> None:
        """Gives the optimizer that parameter's state, and frees the old."""
