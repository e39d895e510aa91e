"""`RowSet`: a set of rows or columns that lasts between steps, at a cost that follows its size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Gate, Number, Tensor
from tf_sparse_opt.storage import integer_state
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.storage.regions import WHOLE, Region, both_gates, gated
from tf_sparse_opt.storage.shards import route
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tf_compat import tf_private

#: Under XLA, the rows per pass over a set when this step has no gradient to take the size from.
_DEFAULT_CHUNK = 1024


def chunk_size(gradient: Gradient | None) -> int:
    """Under XLA, how many members of a set to visit at a time: as many as the gradient has ids."""
    return (gradient.length if gradient else None) or _DEFAULT_CHUNK


class RowSet:
    """A set of ids, kept in three state variables of a parameter.

    It is the sparse set of Briggs and Torczon (1993), which is emptied by setting its count to
    zero. Id `i` is a member if `places[i] < count` and `members[places[i]] == i`. The header holds
    the count, whether the ids are of rows or of columns, and whether the set is dense. A dense set
    stands for all rows. A set becomes dense by a dense gradient, or by gradients of both rows and
    columns. The shards of a table use one set, and each worker holds the whole of it.
    """

    def __init__(self, parameter: Parameter, name: str) -> None:
        self.shard = parameter.shard
        self.shape = parameter.unsharded_shape
        self.header, self.places, self.members = (
            parameter.state[spec.name] for spec in self.state(parameter, name)
        )

    @staticmethod
    def state(parameter: Parameter, name: str) -> list[StateSpec]:
        """The state variables that a parameter needs for a set of that name."""
        # The vectors have one spare entry at the end, for writes that must have no effect.
        size = 1 + (max(parameter.shape) if len(parameter.shape) == 2 else parameter.rows)
        header, *vectors = RowSet.names(name)
        return [
            StateSpec(header, (3,), tf.int64, by_rows=False),
            *(
                StateSpec(x, (size,), tf.int64, by_rows=False, scattered_integers=True)
                for x in vectors
            ),
        ]

    @staticmethod
    def names(name: str) -> tuple[str, str, str]:
        """The names of the header, the places and the members of a set."""
        return f"{name}_header", f"{name}_places", f"{name}_members"

    @classmethod
    def all_of(cls, parameter: Parameter) -> list[RowSet]:
        """The sets in a parameter's state, for each copy."""
        names = [key.removesuffix("_header") for key in parameter.state if key.endswith("_header")]
        return [cls(copy, name) for copy in parameter.copies() for name in sorted(names)]

    @staticmethod
    def has_state(parameter: Parameter, name: str) -> bool:
        """Whether the parameter's state variable of that name is part of a set."""
        return f"{name.rpartition('_')[0]}_header" in parameter.state

    def add(self, region: Region, gate: Gate) -> None:
        """Adds the ids of a region, if the gate is open."""
        header = read(self.header)
        count, axis, dense = tf.unstack(header)
        if region.axis is None:
            assign(self.header, gated(gate, tf.constant([0, 0, 1], tf.int64), header))
            return
        if self.shard:
            ids = self.shard.unsharded_ids(region.ids)
            ids = ids if region.counted is None else ids[region.counted]
            region = Region(0, self.shard.workers.concat("changed rows", ids).values)
        place = integer_state.read(self.places, Region(0, region.ids))
        present = (place < count) & tf.equal(self._members_at(place), region.ids)
        crossing = both_gates(gate, (count > 0) & tf.not_equal(axis, region.axis))
        fresh = both_gates(both_gates(gate, region.counted), ~(present | crossing))
        added = tf.cast(fresh, tf.int64)
        place = count + tf.cumsum(added, exclusive=True)
        spare = self.places.shape[0] - 1
        for vector, at, new in (
            (self.members, place, region.ids),
            (self.places, region.ids, place),
        ):
            integer_state.write(vector, Region(0, tf.where(fresh, at, spare)), added * new)
        axis = tf.where(count > 0, axis, region.axis)
        dense = tf.maximum(dense, tf.cast(crossing, tf.int64))
        assign(
            self.header, gated(gate, tf.stack([count + tf.reduce_sum(added), axis, dense]), header)
        )

    def holds(self, ids: Tensor) -> Tensor:
        """Whether each of these rows is a member. A dense set counts only its listed members."""
        count, axis, _ = tf.unstack(read(self.header))
        places = integer_state.read(self.places, Region(0, ids))
        return tf.equal(axis, 0) & (places < count) & tf.equal(self._members_at(places), ids)

    def _members_at(self, places: Tensor) -> Tensor:
        return integer_state.read(self.members, Region(0, places))

    def clear(self, gate: Gate) -> None:
        if self.shard is None or self.shard.is_last_here:
            assign(self.header, gated(gate, tf.zeros([3], tf.int64), read(self.header)))

    def remove_rows(self, ids: Tensor) -> None:
        """Removes distinct ids from the set, at a cost that follows their number.

        The last entries of `members` move into the places that become free.
        """
        count, axis, dense = tf.unstack(read(self.header))
        spare = integer(self.places.shape[0] - 1)
        places, present = integer_state.read(self.places, Region(0, ids)), self.holds(ids)
        left = count - tf.reduce_sum(tf.cast(present, tf.int64))
        gaps = tf.where(present, places, spare)
        integer_state.write(self.members, Region(0, gaps), tf.zeros_like(gaps) + spare)
        beyond = left + tf.cumsum(tf.ones_like(ids), exclusive=True)
        movers = tf.where(beyond < count, self._members_at(tf.minimum(beyond, spare)), spare)
        # There are as many gaps as movers, and the spare entries sort last.
        gaps, movers = tf.sort(tf.where(gaps < left, gaps, spare)), tf.sort(movers)
        integer_state.write(self.members, Region(0, gaps), movers)
        integer_state.write(self.places, Region(0, movers), gaps)
        assign(self.header, tf.stack([left, axis, dense]))

    def copy_from(self, source: RowSet, kept: Tensor | None = None) -> None:
        """Eagerly adds the members of the set of a table before a resize. See `Table.resize`."""
        count, axis, dense = read(source.header).numpy()
        members = source._members_at(tf.range(count, dtype=tf.int64))
        if kept is not None and axis == 0:
            members = tf.where(source.holds(kept))[:, 0]
        self.add(Region(int(axis), members[members < self.shape[axis]]), None)
        if dense:
            self.add(WHOLE, None)

    def is_nonempty(self) -> Tensor:
        count, _, dense = tf.unstack(read(self.header))
        return count + dense > 0

    def visitor(
        self, axis: int | None, gate: Gate, chunk: int | None
    ) -> Callable[[Callable[[Region], Any]], Any]:
        """Returns a function that calls its argument on regions that cover the set.

        That function returns the sum of the results. There is one region, except under XLA, where
        each has the static size `chunk`. With a closed gate the regions are empty. With `axis` None
        the one region is the whole variable, and the caller must gate its own writes.
        """
        if axis is None:
            return lambda visit: visit(WHOLE)
        size = self.shape[axis]
        count, held_axis, dense = tf.unstack(read(self.header))
        dense = (dense > 0) | ((count > 0) & tf.not_equal(held_axis, axis))
        count = gated(gate, tf.where(dense, tf.constant(size, tf.int64), count), 0)

        def ids_at(places: Tensor) -> Tensor:
            return tf.where(dense, places, self._members_at(places))

        if self.shard:
            ((_, ids),) = route(ids_at(tf.range(count)), self.shard.of, self.shard.number)
            region = Region(axis, ids)
            return lambda visit: visit(region)
        return visitor_of(count, ids_at, axis, size, chunk)


def visitor_of(
    count: Tensor, ids_at: Callable[[Tensor], Tensor], axis: int, size: int, chunk: int | None
) -> Callable[[Callable[[Region], Any]], Any]:
    """Like `RowSet.visitor`, for the `count` ids that `ids_at` gives for the places 0, 1, ...

    `size` is the length of the variable along `axis`.
    """
    if not tf_private.in_xla():
        region = Region(axis, ids_at(tf.range(count)))
        return lambda visit: visit(region)

    def chunk_at(start: Number) -> Region:
        places = start + tf.range(chunk or size, dtype=tf.int64)
        return Region(axis, tf.where(places < count, ids_at(places), size), places < count)

    if not chunk:
        return lambda visit: visit(chunk_at(0))
    return lambda visit: tf.while_loop(
        lambda start, _: start < count,
        lambda start, total: (start + chunk, total + visit(chunk_at(start))),
        (tf.zeros([], tf.int64), tf.zeros([], tf.float64)),
    )[1]
