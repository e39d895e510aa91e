"""Getting sparse gradients into the compiled calls of a step.

Before the calls, the gradients are checked, and padded so that few programs are compiled. Inside
each call, the parts of a gradient are joined, and a shard masks the ids of the other shards.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.compact_gradients import Compact, parts_of
from tf_sparse_opt.backends.pooled_gradients import joined
from tf_sparse_opt.checks import MASKED, after_checks, check_range
from tf_sparse_opt.core.bags import Spread
from tf_sparse_opt.core.slices import PooledSlices, RawGradient, Slices, swap_axis
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.engine.update import Update
from tf_sparse_opt.storage.gradient_shapes import check_picks, check_shape
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.shards import own_ids
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tf_compat import compiled_calls
from tf_sparse_opt.tf_compat.tf_private import all_copies


class CallInputs:
    """The gradients of the variables that compiled calls update, ready for those calls.

    `variables` has, for each variable or shard, the updates of its copies.
    """

    def __init__(self, variables: Sequence[Sequence[Update]]) -> None:
        #: What nothing may be written before: the ops that check the gradients.
        self.checks: list[Any] = []
        self._parts: dict[Hashable, list[Compact]] = {}
        for first, *_ in variables:
            parameter, raw = first.parameter, first.raw
            with on_device_of(parameter.variable):
                if not isinstance(raw, Slices):
                    self.checks += [] if raw is None else check_shape(raw, parameter)
                elif (key := _key_of(parameter)) not in self._parts:
                    self._parts[key] = self._checked_parts(raw, parameter)
        self._pad()

    def _checked_parts(self, slices: Slices, parameter: Parameter) -> list[Compact]:
        """Returns the parts of a gradient, with any columns as rows, and adds their checks."""
        axis, shape, parts = slices.axis, parameter.unsharded_shape, []
        whole = Compact(tf.cast(slices.indices, tf.int64), slices.values) if axis else None
        for part in [whole] if whole else parts_of(slices):
            if part.checks is not None:
                self.checks += part.checks
                parts.append(part)
                continue
            ids = part.ids if part.ids.shape.rank == 1 else tf.reshape(part.ids, [-1])
            if part.picks is None:
                checks = check_shape(part.rows, parameter, Slices(part.rows, ids, axis))
            else:
                checks = check_picks(ids, part.picks, parameter)
            with after_checks(checks):
                sizes = [None if i == axis else size for i, size in enumerate(shape)]
                rows = swap_axis(tf.ensure_shape(part.rows, sizes), axis)
            if not parameter.workers.are_several:  # Otherwise the senders have checked the ids.
                checks += check_range(ids, parameter.name, shape[axis], axis)
            self.checks += checks
            parts.append(part._replace(ids=ids, rows=rows))
        return [part for part in parts if 0 not in (part.ids.shape[0], part.rows.shape[0])]

    def _pad(self) -> None:
        places = [
            (parts, place, field)
            for parts in self._parts.values()
            for place, part in enumerate(parts)
            for field in (("rows",) if part.is_checked else ("ids", "rows", "picks", "scales"))
            if getattr(part, field) is not None
        ]
        tensors = [getattr(parts[place], field) for parts, place, field in places]
        fills = [MASKED if field == "ids" else 0 for _, _, field in places]
        padded = compiled_calls.padded(tensors, fills)
        for (parts, place, field), tensor in zip(places, padded, strict=True):
            parts[place] = parts[place]._replace(**{field: tensor})

    def gradient(self, update: Update) -> RawGradient | None:
        """Inside a compiled call, returns the gradient of one copy or one shard."""
        parameter, raw = update.parameter, update.raw
        if not isinstance(raw, Slices):
            return raw
        if not (parts := self._parts[_key_of(parameter)]):
            shape = [0 if i == raw.axis else size for i, size in enumerate(parameter.shape)]
            return Slices(tf.zeros(shape, parameter.dtype), tf.zeros([0], tf.int64), raw.axis)
        spreads = list(map(_as_spread, parts))
        spread = joined(spreads) if spreads[1:] else spreads[0]
        ids = tf.concat([part.ids for part in parts], 0)
        if shard := parameter.shard:  # The ids are rows of this worker's share.
            ids = own_ids(ids, shard.of // shard.workers.count, shard.place)
        return (
            Slices(tf.transpose(spread.values), ids, 1) if raw.axis else PooledSlices(spread, ids)
        )


def _key_of(parameter: Parameter) -> Hashable:
    """Returns a key that is equal for all copies and shards of a variable."""
    return parameter.shard.table_id if parameter.shard else id(all_copies(parameter.variable))


def _as_spread(part: Compact) -> Spread:
    picks: Tensor = tf.range(tf.size(part.ids, tf.int32)) if part.picks is None else part.picks
    scales = None if part.scales is None else tf.cast(part.scales, part.rows.dtype)
    return Spread(part.rows, picks, scales)
