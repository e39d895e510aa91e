"""An optimizer's state for some rows, outside a step: put back to its start, or carried over."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_sparse_opt.core import rows
from tf_sparse_opt.core.parameter import Parameter, State
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.core.variables import beside
from tf_sparse_opt.engine.features.accumulation import WAITING
from tf_sparse_opt.engine.features.averaging import CHANGED
from tf_sparse_opt.engine.features.row_set import RowSet


def reset(parameter: Parameter, specs: Sequence[State], ids: Tensor) -> None:
    """`ids` are distinct. Rows first get the steps that they are owed."""
    for spec in specs:
        if spec.by_rows:
            initial = tf.fill([len(ids), *spec.shape[1:]], tf.constant(spec.initial, spec.dtype))
            rows.write(parameter.state[spec.name], ids, initial)
    ends = tf.concat([tf.sort(ids), tf.constant([-1], tf.int64)], 0)

    def others(members: Tensor) -> Tensor:
        return tf.not_equal(tf.gather(ends, tf.searchsorted(ends[:-1], members)), members)

    for each in _sets(parameter):
        with beside(each.header):
            each.take_from(each, others)


def carry_over(old: Parameter, new: Parameter, specs: Sequence[State]) -> None:
    """Copies what a resized variable keeps of its state, which is fresh."""
    of_sets = {spec.name for name in (WAITING, CHANGED) for spec in RowSet.state(new, name)}
    for spec in specs:
        if spec.by_rows:
            copy_rows(old.state[spec.name], new.state[spec.name])
        elif spec.name not in of_sets:
            new.state[spec.name].assign(old.state[spec.name])
    for source, target in zip(_sets(old), _sets(new), strict=True):
        with beside(target.header):
            target.take_from(source, lambda members: members < new.rows)


def copy_rows(source: tf.Variable, target: tf.Variable) -> None:
    """Those that both have."""
    for _, ids in rows.in_parts(min(tuple(source.shape), tuple(target.shape))):
        rows.write(target, ids, rows.read(source, ids))


def _sets(parameter: Parameter) -> Iterator[RowSet]:
    for copy in parameter.copies():
        for name in (WAITING, CHANGED):
            if RowSet.state(copy, name)[0].name in copy.state:
                yield RowSet(copy, name)
