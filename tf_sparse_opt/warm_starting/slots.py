"""Writing the optimizer state of one weight: some slots are copied, and the others are reset.

A *role* says what a state variable is for, such as Adam's "m" or the moving average.
"""

from __future__ import annotations

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.engine.features.accumulation import SUM, WAITING
from tf_sparse_opt.engine.features.averaging import AVERAGE, CHANGED, STAMPS
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.state.description import Entry
from tf_sparse_opt.storage.precision import MASTER
from tf_sparse_opt.storage.regions import WHOLE, Region
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tables.optimizer_state import OptimizerState
from tf_sparse_opt.tables.row_set import RowSet
from tf_sparse_opt.warm_starting import copying
from tf_sparse_opt.warm_starting.copying import RowMap
from tf_sparse_opt.warm_starting.source import Source

#: The roles of the state that is valid only at the step count at which it was saved.
STEP_BOUND_ROLES = {AVERAGE, *STAMPS, SUM, *RowSet.names(CHANGED), *RowSet.names(WAITING)}
#: The roles of the state that belongs to an option of the optimizer, and not to its rule.
OPTION_ROLES = {*STEP_BOUND_ROLES, MASTER}


def write_sparse(
    state: OptimizerState, source: Source, taken: Mapping[str, Entry], row_map: RowMap | None
) -> None:
    """Writes the state that one of this package's optimizers keeps for a weight.

    `taken` has the source's variables to copy, by role, and all other state is reset. `row_map` is
    None unless the weight is a table of another size.

    A moving average that is reset has stamps of zero, so it starts from the weights at any step
    count.
    """
    parameter = state.parameter
    for spec in state.specs:
        slot, rows_taken = parameter.state[spec.name], row_map if spec.by_rows else None
        initial = parameter.variable if spec.is_average else spec.initial
        if spec.name not in taken or (row_map and RowSet.has_state(parameter, spec.name)):
            copying.fill(slot, initial)
        else:
            copying.copy(source, taken[spec.name], slot, rows_taken, initial)
    # The row sets of a table of another size were emptied above, and are refilled with new ids.
    for name in (CHANGED, WAITING):
        header, _, members = RowSet.names(name)
        regions = []
        if header in taken and row_map:
            regions = _regions(source, taken[header], taken[members], row_map)
        elif name == CHANGED and AVERAGE in taken and header in parameter.state.keys() - taken:
            regions = [WHOLE]  # The source did not record which rows differ from their average.
        for region in regions:
            for row_set in (RowSet(copy, name) for copy in parameter.copies()):
                with on_device_of(row_set.header):
                    row_set.add(region, None)


def _regions(source: Source, header: Entry, members: Entry, row_map: RowMap) -> list[Region]:
    """Returns what a saved `RowSet` covers in a table of another size: one region, or none."""
    count, axis, is_dense = map(int, source.read(header))
    if is_dense or not count:
        return [WHOLE] * is_dense
    found = np.zeros(count, np.int64)
    for places, values in source.rows(members):
        found[places[places < count]] = values.numpy()[places < count]
    return [Region(axis, tf.constant(found if axis else row_map.find(found)[1], tf.int64))]


def write_stock(
    optimizer: keras.Optimizer,
    weight: keras.Variable,
    slots: Mapping[str, tf.Variable],
    source: Source,
    taken: Mapping[str, Entry],
    row_map: RowMap | None,
) -> None:
    """Writes the state that an optimizer from outside this package keeps for a weight.

    `slots` are its variables for that weight, by role. `taken` and `row_map` are as in
    `write_sparse`. If the optimizer has taken no step, its slots need no reset, except for those
    that start from the weights.
    """
    variable = keras_private.tf_variable(weight)
    has_stepped = bool(keras_private.call_counter(optimizer).numpy())
    for role, slot in slots.items():
        initial = variable if _starts_from_weights(optimizer, role) else None
        if initial is None and has_stepped:
            initial = float(getattr(optimizer, f"initial_{role}_value", 0))
        if role in taken:
            copying.copy(source, taken[role], slot, row_map if slot.shape.rank else None, initial)
        elif initial is not None:
            copying.fill(slot, initial)
    for each in keras_private.listed_state(optimizer, weight) if has_stepped else ():
        # Also reset state whose name does not tell its weight, such as Adafactor's row sums.
        if id(slot := keras_private.tf_variable(each)) not in map(id, slots.values()):
            copying.fill(slot, 0)


def _starts_from_weights(optimizer: keras.Optimizer, role: str) -> bool:
    """Returns whether a stock optimizer's slot begins with the values of its weight."""
    is_schedule_free = isinstance(optimizer, getattr(keras.optimizers, "ScheduleFreeAdamW", ()))
    return role == AVERAGE or (is_schedule_free and role == "momentum")
